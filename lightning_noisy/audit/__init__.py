"""The ranked result of an audit, and its CSV and HTML forms."""

from lightning_noisy.audit._aggregate import aggregate_labels
from lightning_noisy.audit._crowd_audit import CrowdAudit
from lightning_noisy.audit._find import find_label_issues
from lightning_noisy.audit._pairs import MultiLabelAudit
from lightning_noisy.audit._positions import PositionAudit, PositionView
from lightning_noisy.audit._result import LabelAudit

__all__ = [
    "CrowdAudit",
    "LabelAudit",
    "MultiLabelAudit",
    "PositionAudit",
    "PositionView",
    "aggregate_labels",
    "find_label_issues",
]
