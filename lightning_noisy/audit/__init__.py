"""The ranked result of an audit, and its CSV and HTML forms."""

from lightning_noisy.audit._aggregate import aggregate_labels
from lightning_noisy.audit._answers_input import Roster, read_answers
from lightning_noisy.audit._build import audit_from_predictions, highest
from lightning_noisy.audit._checked_input import number_checks, number_position_checks, read_checks
from lightning_noisy.audit._crowd_audit import (
    TAKEN_FOR_RULES,
    UNRELATED,
    CrowdAudit,
    audit_crowd,
    checked_crowd_audit,
    vetted,
    write_workers,
)
from lightning_noisy.audit._find import find_label_issues, weigh
from lightning_noisy.audit._in_file import level_with_fitted
from lightning_noisy.audit._pairs import MultiLabelAudit, audit_pairs
from lightning_noisy.audit._positions import PositionAudit, PositionView, Snapshots, audit_positions
from lightning_noisy.audit._result import LabelAudit
from lightning_noisy.audit._review import COLUMNS, SPOT_CHECK
from lightning_noisy.audit._summary import how_bad, how_sure, percent, what_next
from lightning_noisy.audit._with_checks import with_accuracy, with_checks

__all__ = [
    "CrowdAudit",
    "LabelAudit",
    "MultiLabelAudit",
    "PositionAudit",
    "PositionView",
    "aggregate_labels",
    "find_label_issues",
]
