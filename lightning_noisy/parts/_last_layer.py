"""A network's features of every example, and fitting its last linear layer to them."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core import FeatureHook, Run, call_network, linear_layers
from lightning_noisy.estimation import fit_logistic, folds_of


def read_features(run: Run, network: nn.Module) -> tuple[Tensor, Tensor, nn.Linear]:
    """From one pass, on the CPU of every rank: the features, the labels, and the layer that makes logits of them."""
    hook = FeatureHook()

    def forward(*inputs: Any, **named: Any) -> Tensor:
        logits = call_network(network, named or inputs[0])
        run.task.check_first_step(run, logits, logits.new_full(logits.shape[:1], NO_LABEL, dtype=torch.long), NO_LABEL)
        last = hook.last
        if last is None or last.layer.bias is None or not torch.equal(last.output.to(logits), logits):
            raise ValueError(
                f"{type(network).__name__} does not end in a linear layer with a bias that gives one row of finite "
                "logits for each example, as GPT-2's classifier does not. Use PretrainedNetwork(name, num_classes), "
                "which puts such a layer on any Hugging Face or timm model, or RobustTrainingCallback."
            )
        return last.input

    with hook.attached(linear_layers(network)):
        features, labels = run.predict(forward)
        assert hook.last is not None
        return features.float().cpu(), labels.cpu(), cast(nn.Linear, hook.last.layer)


@torch.no_grad()
def fit_last_layer(run: Run, layer: nn.Linear, features: Tensor, targets: Tensor) -> None:
    """By logistic regression on ``[n, C]`` probabilities."""
    # One scale for all: some features of an encoder never vary, until the first step of training moves them.
    mean = features.mean(0)
    scale = (features - mean).square().mean().sqrt().clamp_min(1e-12)
    weights = fit_logistic((features - mean) / scale, targets[:, None], folds_of(len(features)))[0]
    layer.weight.copy_(weights[:-1].T / scale)
    layer.bias.copy_(weights[-1] - mean / scale @ weights[:-1])
    for parameter in layer.parameters():
        run.ranks.broadcast_(parameter.data)
