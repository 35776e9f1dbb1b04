"""One :class:`Audit`, with a view for each kind of label; its files; and the readers of what users pass to one."""

from lightning_noisy.audit._aggregate import aggregate_labels
from lightning_noisy.audit._answers_input import GivenAnswers, read_answers
from lightning_noisy.audit._audit import Audit, class_cells, highest, sample_turns
from lightning_noisy.audit._changes import ORIGINAL, REASON, Changes, changes_of, record_columns, record_names
from lightning_noisy.audit._checked_input import number_checks, number_position_checks, read_checks
from lightning_noisy.audit._compare import compare_models
from lightning_noisy.audit._crowd_audit import (
    TAKEN_FOR_RULES,
    UNRELATED,
    CrowdAudit,
    Roster,
    audit_crowd,
    checked_crowd_audit,
    vetted,
)
from lightning_noisy.audit._find import find_label_issues
from lightning_noisy.audit._headline import bound_headline, count_disputed, interval_headline
from lightning_noisy.audit._indexes import as_names
from lightning_noisy.audit._label_audit import LabelAudit, audit_from_predictions
from lightning_noisy.audit._label_column import mapped, of_tag, relabelled
from lightning_noisy.audit._multi_label_audit import MultiLabelAudit, audit_pairs
from lightning_noisy.audit._position_audit import PositionAudit, audit_positions, level_with_fitted
from lightning_noisy.audit._position_pass import PositionBatch, audit_position_batches
from lightning_noisy.audit._saved import load_audit, save_audit
from lightning_noisy.audit._snapshots import PositionView, Snapshots
from lightning_noisy.audit._trained import audit_trained
from lightning_noisy.audit._visits import class_type, most_positions, score_visit
from lightning_noisy.audit._weigh import weigh
from lightning_noisy.audit._with_checks import at_rate, joint_of, with_accuracy, with_checks
from lightning_noisy.audit.report import COLUMNS, SPOT_CHECK, percent

__all__ = [
    "Audit",
    "CrowdAudit",
    "LabelAudit",
    "MultiLabelAudit",
    "PositionAudit",
    "PositionView",
    "aggregate_labels",
    "compare_models",
    "find_label_issues",
]
