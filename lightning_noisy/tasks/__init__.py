"""What a label is: one class, yes or no, several tags, or a class for each token or pixel.

Subclass ``lightning_noisy.core.Task`` for another kind.
"""

from lightning_noisy.tasks._auditor import AUDITORS, Auditor
from lightning_noisy.tasks._multiclass import MulticlassTask
from lightning_noisy.tasks._pair_auditor import PairAuditor
from lightning_noisy.tasks._positions import PositionTask, task_for
from lightning_noisy.tasks._yes_no import BinaryTask, MultiLabelTask, YesNoTask

__all__ = ["Auditor", "BinaryTask", "MultiLabelTask", "MulticlassTask", "PositionTask"]
