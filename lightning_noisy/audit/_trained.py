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
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior import (
    joined,
    layer_weights,
    looks_memorised,
    probe_any_size,
    rows_to_fit,
)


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
    count, rows = inputs.num_classes, inputs.seen.nonzero()[:, 0]
    layers = [layer for layer in layers if layer[rows].isfinite().all()]
    if not layers or not rows_to_fit(len(rows), count):
        return audit_inputs(replace(inputs, features=layers[0] if layers else None))
    given = inputs.labels[rows].long()
    network = TopPredictions.from_dense(probs[rows].float(), given)
    probes = [probe_any_size([layer[rows]], rows, given, count) for layer in layers]
    memorised = looks_memorised(network)
    weights = layer_weights(probes, count, memorised)
    prior = torch.full(probs.shape, 1 / count)
    prior[rows] = joined(probes, weights, None if memorised else probs[rows].float(), count)
    evidence, noise = weigh(inputs.labels, prior, None, None, count, None)
    return finish(replace(inputs, probs=None if memorised else probs), evidence, noise)
