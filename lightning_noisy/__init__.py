"""Train on partly wrong labels with PyTorch Lightning, estimate the noise and find the labels to re-check."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_noisy._lightning._callback import ObjectiveCallback
    from lightning_noisy._lightning._module import NoisyClassifier
    from lightning_noisy._loop import TrainingLoop
    from lightning_noisy.audit import (
        CrowdAudit,
        LabelAudit,
        MultiLabelAudit,
        PositionAudit,
        aggregate_labels,
        find_label_issues,
    )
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
    from lightning_noisy.core import ExampleParameter, ExampleTable, Phase, Run, Step, Tally, saved
    from lightning_noisy.modules._binary import BinaryNoisyClassifier
    from lightning_noisy.modules._co_teaching import CoTeachingModule
    from lightning_noisy.modules._co_teaching_plus import CoTeachingPlusModule
    from lightning_noisy.modules._decoupling import DecouplingModule
    from lightning_noisy.modules._dividemix import DivideMixModule
    from lightning_noisy.modules._elr_plus import ELRPlusModule
    from lightning_noisy.modules._fine_tuning import FineTuningModule
    from lightning_noisy.modules._jocor import JoCoRModule
    from lightning_noisy.modules._low_rank import LowRankHead
    from lightning_noisy.modules._mentornet import MentorNetModule
    from lightning_noisy.modules._multi_label import MultiLabelNoisyClassifier
    from lightning_noisy.modules._pes_semi import PESSemiModule
    from lightning_noisy.modules._promix import ProMixModule
    from lightning_noisy.modules._ptd import PTDModule
    from lightning_noisy.modules._t_revision import TRevisionModule
    from lightning_noisy.modules._volminnet import VolMinNetModule
    from lightning_noisy.parts import BestWeights, NoiseTracker

__version__ = "0.1.0"

# Each name is imported when it is first used, so that importing the package loads nothing heavy.
_NAMES = {
    "_lightning._callback": "ObjectiveCallback",
    "_lightning._module": "NoisyClassifier",
    "_loop": "TrainingLoop",
    "audit": "CrowdAudit LabelAudit MultiLabelAudit PositionAudit aggregate_labels find_label_issues",
    "callbacks._audit": "LabelAuditCallback",
    "callbacks._crowd": "CrowdCallback",
    "callbacks._elr": "ELRCallback",
    "callbacks._joint_optimization": "JointOptimizationCallback",
    "callbacks._loss_correction": "DualTCallback LossCorrectionCallback",
    "callbacks._pes": "PESCallback",
    "callbacks._robust_loss": "RobustLossCallback",
    "callbacks._robust_training": "RobustTrainingCallback",
    "callbacks._self_paced": "SelfPacedCallback",
    "callbacks._selfie": "SELFIECallback",
    "callbacks._sop": "SOPCallback",
    "core": "ExampleParameter ExampleTable Phase Run Step Tally saved",
    "modules._binary": "BinaryNoisyClassifier",
    "modules._co_teaching": "CoTeachingModule",
    "modules._co_teaching_plus": "CoTeachingPlusModule",
    "modules._decoupling": "DecouplingModule",
    "modules._dividemix": "DivideMixModule",
    "modules._elr_plus": "ELRPlusModule",
    "modules._fine_tuning": "FineTuningModule",
    "modules._jocor": "JoCoRModule",
    "modules._low_rank": "LowRankHead",
    "modules._mentornet": "MentorNetModule",
    "modules._multi_label": "MultiLabelNoisyClassifier",
    "modules._pes_semi": "PESSemiModule",
    "modules._promix": "ProMixModule",
    "modules._ptd": "PTDModule",
    "modules._t_revision": "TRevisionModule",
    "modules._volminnet": "VolMinNetModule",
    "parts": "BestWeights NoiseTracker",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
            return globals()[name]
        if name.isalpha() and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
