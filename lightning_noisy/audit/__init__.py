"""The ranked result of an audit, and its CSV and HTML forms."""

from lightning_noisy.audit._find import find_label_issues
from lightning_noisy.audit._pairs import MultiLabelAudit
from lightning_noisy.audit._result import LabelAudit

__all__ = ["LabelAudit", "MultiLabelAudit", "find_label_issues"]
