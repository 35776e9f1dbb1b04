"""The methods that a run offers. ``--help`` reads them, so nothing here may load torch."""

from dataclasses import dataclass, field
from typing import Any


def spec(class_path: str, **init_args: Any) -> dict[str, Any]:
    """An object as LightningCLI writes it."""
    path = class_path if class_path.startswith(("torch.", "lightning.")) else f"lightning_noisy.{class_path}"
    return {"class_path": path, "init_args": init_args}


@dataclass(frozen=True)
class Recipe:
    """How to train by a method.

    Attributes:
        module: The class of the LightningModule, which gets the further ``arguments``.
        callback: The method's, as :func:`spec` writes it.
        network: Likewise. The kind of label chooses it.
        keeps_best_epoch: Whether the model is that of the best epoch, and not of the last.
        monitor: What the best epoch is chosen by: the lowest ``val_loss``, or the highest of any other score.
        blends: Whether classical models join the network.
    """

    module: str = "NoisyClassifier"
    callback: dict[str, Any] | None = None
    network: dict[str, Any] | None = None
    two_networks: bool = False
    keeps_best_epoch: bool = True
    monitor: str = "val_accuracy"
    arguments: dict[str, Any] = field(default_factory=dict)
    blends: bool = False


def _with_loss(name: str) -> Recipe:
    return Recipe(callback=spec("RobustLossCallback", loss=spec(f"losses.{name}")))


METHODS = {
    "auto": Recipe(callback=spec("RobustTrainingCallback")),
    "ce": Recipe(keeps_best_epoch=False),
    "early-stopping": Recipe(),
    "co-teaching": Recipe("CoTeachingModule", two_networks=True),
    "pes": Recipe(callback=spec("PESCallback")),
    "co-teaching-plus": Recipe("CoTeachingPlusModule", two_networks=True),
    "decoupling": Recipe("DecouplingModule", two_networks=True),
    "jocor": Recipe("JoCoRModule", two_networks=True),
    "self-paced": Recipe(callback=spec("SelfPacedCallback")),
    "mentornet": Recipe("MentorNetModule"),
    "pes-semi": Recipe("PESSemiModule"),
    "dividemix": Recipe("DivideMixModule", two_networks=True),
    "promix": Recipe("ProMixModule", two_networks=True),
    "sop": Recipe(callback=spec("SOPCallback")),
    "elr": Recipe(callback=spec("ELRCallback")),
    "elr-plus": Recipe("ELRPlusModule", two_networks=True),
    "joint-optimization": Recipe(callback=spec("JointOptimizationCallback")),
    "selfie": Recipe(callback=spec("SELFIECallback")),
    "soft-bootstrap": _with_loss("SoftBootstrapLoss"),
    "hard-bootstrap": _with_loss("HardBootstrapLoss"),
    "label-smoothing": _with_loss("LabelSmoothingLoss"),
    "mae": _with_loss("MAELoss"),
    "gce": _with_loss("GCELoss"),
    "sce": _with_loss("SCELoss"),
    "nce-rce": _with_loss("NCERCELoss"),
    "forward": Recipe(callback=spec("LossCorrectionCallback", correction="forward")),
    "backward": Recipe(callback=spec("LossCorrectionCallback", correction="backward")),
    "reweighting": Recipe(callback=spec("LossCorrectionCallback", correction="reweighting")),
    "dual-t": Recipe(callback=spec("DualTCallback")),
    "t-revision": Recipe("TRevisionModule"),
    "ptd": Recipe("PTDModule"),
    "volminnet": Recipe("VolMinNetModule"),
    "binary": Recipe("BinaryNoisyClassifier", monitor="val_loss"),
    "multi-label": Recipe("MultiLabelNoisyClassifier", monitor="val_loss"),
}
#: The methods that are plain cross-entropy.
PLAIN = ("ce", "early-stopping")
