"""The method under test, and one fit of it."""

import copy
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_noisy import (
    BinaryNoisyClassifier,
    CrowdCallback,
    MultiLabelNoisyClassifier,
    NoisyClassifier,
    ObjectiveCallback,
    Step,
)
from lightning_noisy._checks import check_choice
from lightning_noisy._networks import MLP
from lightning_noisy.core import DECISIONS
from lightning_noisy.testing._problems import (
    FEATURES,
    BinaryProblem,
    MultiLabelProblem,
    PixelProblem,
    PositionMLP,
    Problem,
    TokenProblem,
)

_POSITIONS = {"tokens": TokenProblem, "pixels": PixelProblem}
ADAM_RATE = 5e-3
#: On the small problems an untrained network has a kappa within 0.06 of zero, and plain training reaches about 0.7.
LEAST_KAPPA = 0.15


def adam(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, ADAM_RATE)


def sgd(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=1e-3)


def plain_loss(module: NoisyClassifier, step: Step) -> Tensor:
    """The task's own loss of each example, summed over the networks."""
    loss = module.label_task.base_loss()
    return torch.stack([loss(network.logits, network.labels) for network in step.networks or [step]]).sum(0)


class PlainModule(LightningModule):
    """A module written with no knowledge of this library."""

    def __init__(self, model: torch.nn.Module, optimizer: Callable[..., Any], lr_scheduler: Any = None) -> None:
        super().__init__()
        self.model, self.optimizer, self.lr_scheduler = model, optimizer, lr_scheduler

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        logits = self.model(batch[0])
        labels = batch[1]
        if labels.ndim == 2:
            return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1))
        return F.cross_entropy(logits, labels)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.model(batch[0])

    def configure_optimizers(self) -> Any:
        optimizer = self.optimizer(self.parameters())
        return ([optimizer], [self.lr_scheduler(optimizer)]) if self.lr_scheduler else optimizer


@dataclass
class Fit:
    """A module and the method that trains it, which may be the module itself."""

    module: Any
    method: Any
    problem: Problem
    trainer: Any = None

    def run(
        self,
        callbacks: Sequence[Callback] = (),
        *,
        validate: bool = True,
        resume: Any = None,
        compiled: bool = False,
        **flags: Any,
    ) -> "Fit":
        attached = [self.method] if isinstance(self.method, Callback) else []
        defaults = {
            "max_epochs": 8,
            "accelerator": "cpu",
            "devices": 1,
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "enable_checkpointing": False,
            "num_sanity_val_steps": 0,
        }
        options: dict[str, Any] = defaults | flags
        self.trainer = trainer = Trainer(callbacks=[*attached, *callbacks], **options)
        validation = self.problem.loader(trainer, validation=True) if validate else None
        module: Any = torch.compile(self.module, backend="aot_eager") if compiled else self.module
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(is starving|never predicted|cannot finish|num_workers).*")
            trainer.fit(module, self.problem.loader(trainer), validation, ckpt_path=resume)
        return self

    @property
    def accuracy(self) -> float:
        """Against the true labels of fresh examples."""
        return self.problem.accuracy(self.module)

    @property
    def kappa(self) -> float:
        """Accuracy above chance, from 0 to 1."""
        return self.problem.kappa(self.module)

    @property
    def weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.module.parameters()])


@dataclass
class Subject:
    """A method to check.

    Attributes:
        method: A subclass of ``ObjectiveCallback`` or ``NoisyClassifier``.
        arguments: For its constructor, apart from the networks, ``num_classes`` and the optimiser.
        yaml_arguments: The same as YAML would give them, if ``arguments`` holds objects.
        hidden: The width of the networks that it is tried on.
        labels: Whether the problems have a label for each of their ``"examples"``, ``"tokens"`` or ``"pixels"``.
    """

    method: type
    arguments: dict[str, Any] = field(default_factory=dict)
    yaml_arguments: dict[str, Any] | None = None
    hidden: int = 64
    labels: str = "examples"

    def __post_init__(self) -> None:
        check_choice(self.labels, "labels", ("examples", *_POSITIONS))

    @property
    def per_position(self) -> bool:
        return self.labels in _POSITIONS

    @property
    def is_module(self) -> bool:
        return issubclass(self.method, NoisyClassifier)

    @property
    def only_observes(self) -> bool:
        """Whether it is a callback that makes none of the four decisions."""
        inherited = (getattr(self.method, hook) is getattr(ObjectiveCallback, hook) for hook in DECISIONS)
        return not self.is_module and all(inherited)

    @property
    def network_names(self) -> list[str]:
        constructors = (vars(base).get("__init__") for base in self.method.__mro__[:-1])
        has_peer = any("peer" in inspect.signature(init).parameters for init in constructors if init)
        return ["model", "peer"] if has_peer else ["model"]

    @property
    def baseline(self) -> "Subject":
        """Plain cross-entropy on the same kind of problem."""
        if issubclass(self.method, MultiLabelNoisyClassifier):
            return Subject(MultiLabelNoisyClassifier, {"positive_rate": 0.0, "negative_rate": 0.0})
        return Subject(NoisyClassifier, labels=self.labels)

    @property
    def without_decisions(self) -> "Subject":
        """The method with all else that it does, but training on the plain loss of every given label."""
        hooks = {name: getattr(ObjectiveCallback, name) for name in DECISIONS}
        if self.is_module:
            hooks = {"training_logits": NoisyClassifier.training_logits, "compute_loss": plain_loss}
        hooks["finish_loss"] = ObjectiveCallback.finish_loss
        return replace(self, method=type(self.method.__name__, (self.method,), hooks))

    def adapt(self, problem: Problem) -> Problem:
        """The problem, as the kind that the method was made for."""
        if self.per_position:
            return _POSITIONS[self.labels](**vars(problem))
        if issubclass(self.method, MultiLabelNoisyClassifier):
            return MultiLabelProblem(**vars(problem))
        return BinaryProblem(**vars(problem)) if issubclass(self.method, BinaryNoisyClassifier) else problem

    def build(self, problem: Problem, optimizer: Callable[..., Any] = sgd, seed: int = 0, **options: Any) -> Fit:
        problem = self.adapt(problem)
        torch.manual_seed(seed)
        networks = {name: self.network(problem) for name in self.network_names}
        arguments = self.answers(problem) | copy.deepcopy(self.arguments)
        if self.is_module:
            module = self.method(
                **networks, num_classes=problem.num_classes, optimizer=optimizer, **options, **arguments
            )
            return Fit(module.to(problem.dtype), module, problem)
        module = PlainModule(networks["model"], optimizer, **options)
        return Fit(module.to(problem.dtype), self.method(**arguments), problem)

    def answers(self, problem: Problem) -> dict[str, Any]:
        """The argument of a method that learns from several annotators."""
        return {"answers": problem.answers()} if issubclass(self.method, CrowdCallback) else {}

    def network(self, problem: Problem) -> MLP:
        return (PositionMLP if self.per_position else MLP)(FEATURES, problem.num_classes, self.hidden)


def require(condition: Any, message: str) -> None:
    """Like ``assert``, but also under ``python -O``."""
    if not condition:
        raise AssertionError(message)


def require_learned(fit: Fit, what: str, least: float = LEAST_KAPPA) -> None:
    require(fit.weights.isfinite().all(), f"{what}, the weights are not finite.")
    kappa = fit.kappa
    require(kappa > least, f"{what}, too little was learned: Cohen's kappa is {kappa:.2f}, and must pass {least:.2f}.")


def require_same_weights(first: Tensor, second: Tensor, tolerance: float, what: str) -> None:
    gap = float((first - second).abs().max())
    require(gap <= tolerance, f"{what}: the weights differ by up to {gap:.2g}.")
