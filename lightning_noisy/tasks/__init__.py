"""What a label is: one class, yes or no, or several tags. Subclass ``lightning_noisy.core.Task`` for another kind."""

from lightning_noisy.tasks._multiclass import MulticlassTask
from lightning_noisy.tasks._pair_auditor import PairAuditor
from lightning_noisy.tasks._yes_no import BinaryTask, MultiLabelTask, YesNoTask

__all__ = ["BinaryTask", "MultiLabelTask", "MulticlassTask", "PairAuditor", "YesNoTask"]
