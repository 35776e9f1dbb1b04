"""A run's encoders, pretrained networks and blend with classical models."""

from lightning_noisy.app.models._blend import MEMBERS, BlendedMLP
from lightning_noisy.app.models._blending import Examples, fit_blend
from lightning_noisy.app.models._features import (
    columns_of,
    divisors,
    encoder_of,
    fit_features,
    make_features,
    of_encoder_inputs,
    parse_inputs,
)
from lightning_noisy.app.models._hub import STRETCHED, pinned_name
from lightning_noisy.app.models._pretrained import PADDING, OnFrozenFeatures, PretrainedNetwork
from lightning_noisy.app.models._words import fit_words, word_inputs
