"""Train on partly wrong labels with PyTorch Lightning, estimate the noise and find the labels to re-check."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_noisy._lightning import NoisyClassifier, ObjectiveCallback, audit_model
    from lightning_noisy._loop import TrainingLoop
    from lightning_noisy.audit import (
        Audit,
        CrowdAudit,
        LabelAudit,
        MultiLabelAudit,
        PositionAudit,
        aggregate_labels,
        compare_models,
        find_label_issues,
    )
    from lightning_noisy.callbacks import (
        CrowdCallback,
        DualTCallback,
        ELRCallback,
        JointOptimizationCallback,
        LabelAuditCallback,
        LossCorrectionCallback,
        PESCallback,
        RobustLossCallback,
        RobustTrainingCallback,
        SELFIECallback,
        SelfPacedCallback,
        SOPCallback,
    )
    from lightning_noisy.core import ExampleParameter, ExampleTable, Phase, Run, Step, Tally, saved
    from lightning_noisy.modules import (
        BinaryNoisyClassifier,
        CoTeachingModule,
        CoTeachingPlusModule,
        DecouplingModule,
        DivideMixModule,
        ELRPlusModule,
        FineTuningModule,
        JoCoRModule,
        LowRankHead,
        MentorNetModule,
        MultiLabelNoisyClassifier,
        PESSemiModule,
        ProMixModule,
        PTDModule,
        TRevisionModule,
        VolMinNetModule,
    )
    from lightning_noisy.parts import BestWeights, NoiseTracker

__version__ = "0.1.0"

# Each name is imported when it is first used, so that importing the package loads nothing heavy.
_NAMES = {
    "_lightning": ("NoisyClassifier ObjectiveCallback audit_model"),
    "_loop": ("TrainingLoop"),
    "audit": (
        "Audit CrowdAudit LabelAudit MultiLabelAudit PositionAudit aggregate_labels compare_models find_label_issues"
    ),
    "callbacks": (
        "CrowdCallback DualTCallback ELRCallback JointOptimizationCallback LabelAuditCallback "
        "LossCorrectionCallback PESCallback RobustLossCallback RobustTrainingCallback SELFIECallback "
        "SelfPacedCallback SOPCallback"
    ),
    "core": ("ExampleParameter ExampleTable Phase Run Step Tally saved"),
    "modules": (
        "BinaryNoisyClassifier CoTeachingModule CoTeachingPlusModule DecouplingModule DivideMixModule "
        "ELRPlusModule FineTuningModule JoCoRModule LowRankHead MentorNetModule MultiLabelNoisyClassifier "
        "PESSemiModule ProMixModule PTDModule TRevisionModule VolMinNetModule"
    ),
    "parts": ("BestWeights NoiseTracker"),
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
