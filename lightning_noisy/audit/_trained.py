"""The audit of a trained network, which may have memorised the rows, from what it gave at several depths."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_noisy.audit._find import audit_inputs
from lightning_noisy.audit._inputs import read_inputs
from lightning_noisy.audit._label_audit import LabelAudit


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
    return audit_inputs(replace(inputs, features=layers[0] if layers else None))
