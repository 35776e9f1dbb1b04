"""The audit of a trained network, which may have memorised the rows, from what it gave at several depths."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_noisy.audit._find import audit_inputs, finish
from lightning_noisy.audit._inputs import read_inputs
from lightning_noisy.audit._label_audit import LabelAudit
from lightning_noisy.audit._weigh import weigh
from lightning_noisy.estimation import Sketch, find_copies
from lightning_noisy.posterior import find_strays, prior_of_layers, stand_ins


def audit_trained(
    labels: Tensor,
    probs: Tensor,
    layers: Sequence[Tensor],
    verified: Any = None,
    reviewed: Any = None,
    *,
    class_names: Sequence[Any] | None = None,
    ids: Sequence[Any] | None = None,
) -> LabelAudit:
    """``layers`` are ``[n, d]`` activations, from the first to the last. There may be none."""
    inputs = read_inputs(labels, probs, None, verified, reviewed, class_names, ids)
    labels, seen, count = inputs.labels.long(), inputs.seen, inputs.num_classes
    if not (layers := [layer for layer in layers if layer.isfinite().all() and (layer != layer[0]).any()]):
        return audit_inputs(inputs)
    # The first layer may read only some of the inputs, so copies must agree in the last too.
    ends = [layer / layer.var(0).sum().sqrt() for layer in (layers[0], layers[-1])]
    duplicates = find_copies(Sketch.of(torch.cat(ends, 1) if len(layers) > 1 else layers[0]), count)
    rows, places = stand_ins(duplicates, labels)[seen].unique(return_inverse=True)
    found = prior_of_layers(layers, probs.float(), labels, rows)
    prior = torch.full(probs.shape, 1 / count, dtype=torch.float32)
    prior[seen] = found.probs[places]
    features = layers[found.best_layer]
    # A model's accuracy on rows that it has memorised says nothing of its accuracy on others.
    inputs = replace(inputs, probs=None if found.memorised else probs, features=features)
    outliers = find_strays(Sketch.of(features), labels, duplicates)
    evidence, noise = weigh(labels, prior, None, None, count, None, duplicates)
    noise = replace(noise, support=found.certain_rate)
    return finish(inputs, evidence, noise, duplicates, outliers)
