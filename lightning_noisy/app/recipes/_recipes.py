"""The methods that a run offers, and what each name means for a task. ``--help`` reads it: load no torch."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_noisy.app.datasets import FileDataModule


def spec(class_path: str, **init_args: Any) -> dict[str, Any]:
    """An object as LightningCLI writes it."""
    path = class_path if class_path.startswith(("torch.", "lightning.")) else f"lightning_noisy.{class_path}"
    return {"class_path": path, "init_args": init_args}


@dataclass(frozen=True)
class Recipe:
    """A module of ours and a callback for it."""

    module: str = "NoisyClassifier"
    callback: dict[str, Any] | None = None
    two_networks: bool = False
    keeps_best_epoch: bool = True
    #: Accuracy is kept high, and a loss low.
    monitor: str = "val_accuracy"
    arguments: dict[str, Any] = field(default_factory=dict)
    #: Whether classical models join the network.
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
_UNCORRECTED = replace(METHODS["multi-label"], arguments={"positive_rate": 0.0, "negative_rate": 0.0})
_OFFERED: dict[str, dict[str, Recipe]] = {
    "MulticlassTask": {name: recipe for name, recipe in METHODS.items() if name not in ("binary", "multi-label")},
    "BinaryTask": {name: recipe for name, recipe in METHODS.items() if name != "multi-label"},
    "MultiLabelTask": {
        **dict.fromkeys(("auto", "multi-label"), METHODS["multi-label"]),
        "ce": replace(_UNCORRECTED, keeps_best_epoch=False),
        "early-stopping": _UNCORRECTED,
    },
}
_NEEDS = {
    "binary": "two classes, and this data has {:,}. Use auto.",
    "multi-label": "several labels in a cell. Name what joins them: --label-separator.",
}
_NEEDS_ONE_LABEL = (
    "one label per row, and this data has several. Use auto, or pass --label-separator none to take each whole cell "
    "as a class."
)


def choose_recipe(method: str, data: "FileDataModule") -> Recipe:
    """What a method's name means for this data."""
    if (recipe := _OFFERED[type(data.task).__name__].get(method)) is None:
        needs = _NEEDS[method] if data.task.single_label else _NEEDS_ONE_LABEL
        raise ValueError(f"--method {method} needs {needs.format(len(data.class_names))}")
    if method in ("auto", "binary") and data._request.positive:
        return replace(METHODS["binary"], arguments={"noise": "positive-unlabelled"})
    if method == "auto" and (annotations := data.source.annotations) is not None:
        # The held-out rows have the majority's labels, which would choose an epoch that copies its mistakes.
        return Recipe(callback=spec("CrowdCallback", rules=annotations.rules), keeps_best_epoch=False)
    if not data.is_reviewed or recipe.monitor != "val_accuracy":
        return recipe
    if method == "auto" and data.keep_given_labels:
        # The given labels of the held-out rows would choose an epoch from before the checked ones were learned.
        return replace(recipe, keeps_best_epoch=False)
    return replace(recipe, monitor="val_reviewed_accuracy")


def blended(recipe: Recipe, data: "FileDataModule") -> Recipe:
    """The recipe of ``auto`` with classical models added, if the inputs are features and the labels can weigh them."""
    if len(data.preprocessing["shape"]) > 1 or data._request.positive:
        return recipe
    # Robust training ends at about its best, and a few noisy labels would choose a worse epoch by chance.
    return replace(recipe, blends=True, keeps_best_epoch=recipe.keeps_best_epoch and not data.task.single_label)
