"""Methods that attach to any Trainer, a file each. Import them from the package."""

from lightning_noisy.callbacks._audit import LabelAuditCallback
from lightning_noisy.callbacks._crowd import CrowdCallback
from lightning_noisy.callbacks._elr import ELRCallback
from lightning_noisy.callbacks._joint_optimization import JointOptimizationCallback
from lightning_noisy.callbacks._loss_correction import DualTCallback, LossCorrectionCallback
from lightning_noisy.callbacks._pes import PESCallback
from lightning_noisy.callbacks._robust_loss import RobustLossCallback
from lightning_noisy.callbacks._robust_training import RobustTrainingCallback
from lightning_noisy.callbacks._self_paced import SelfPacedCallback
from lightning_noisy.callbacks._selfie import SELFIECallback
from lightning_noisy.callbacks._sop import SOPCallback
