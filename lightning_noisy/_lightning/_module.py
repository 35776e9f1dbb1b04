"""The base of every module: a network, an optimiser and a per-example loss."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.utilities.parsing import lightning_hasattr
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_noisy._checks import NO_LABEL, check_choice, check_count
from lightning_noisy._lightning._adapter import attach, find_adapter, update_task
from lightning_noisy._lightning._evaluation import Evaluation
from lightning_noisy._lightning._hooks import keep_hooks, kept
from lightning_noisy._lightning._hyperparameters import save_plain_arguments
from lightning_noisy._lightning._internals import is_fitting
from lightning_noisy._lightning._script import leave_out_properties, predictor
from lightning_noisy._lightning._spawn import Returnable
from lightning_noisy.core import (
    IdSource,
    Run,
    Scores,
    Step,
    Summary,
    TakesInputsWhole,
    Task,
    Unpack,
    batch_inputs,
    bookkeeping,
    call_network,
    load_method,
    plain_precision,
    save_method,
    split_batch,
)
from lightning_noisy.losses import LossFunction, full_precision
from lightning_noisy.tasks import MulticlassTask

OptimizerCallable = Callable[[Iterable], Optimizer]
SchedulerCallable = Callable[[Optimizer], LRScheduler]

_STATE_KEY = "lightning_noisy"
_TASK_KEY = "lightning_noisy_task"


class _TrainingLoss(Summary):
    def __init__(self) -> None:
        super().__init__(_sum_and_count)

    def end_epoch(self, run: Run) -> None:
        if (sums := self.take()) is not None:
            run.log("train_loss", sums[0] / sums[1])


def _sum_and_count(losses: Tensor) -> Tensor:
    return torch.stack([losses, torch.ones_like(losses)]).sum(1)


class NoisyClassifier(Returnable, TakesInputsWhole, LightningModule):
    """A classifier that trains on the one objective; alone, that is plain cross-entropy.

    Subclass it and override :meth:`compute_loss`. It logs ``train_loss``, ``val_loss``, ``val_accuracy``,
    ``test_loss`` and ``test_accuracy`` once per epoch. With labels per token or pixel each of them is a row of the
    step, and ``val_mean_iou`` and ``test_mean_iou`` are logged too.

    Args:
        model: From inputs to logits, or to something with ``.logits``.
        num_classes: The width of the logits.
        loss: From ``(logits, target)`` to one loss per example. Default: cross-entropy.
        optimizer: From parameters to an optimiser. Default: Adam at 1e-3.
        lr_scheduler: From the optimiser to a scheduler. ``ReduceLROnPlateau`` follows ``val_loss``, or
            ``val_accuracy`` in its ``max`` mode.
        lr_interval: Step the scheduler every ``"epoch"`` or every ``"step"``.
        unpack: From an unusual batch to ``(inputs, labels)``.
        ids: Where a stream's batches hold each example's number; see :class:`ObjectiveCallback`.
        num_examples: How many such numbers there are. Default: the dataset's length.
    """

    loss: LossFunction | None
    #: Whether ``compute_loss`` trains on mixtures of examples, which rules out callbacks that decide about single ones.
    mixes_inputs = False
    #: Whether ``self.lr``, where Lightning's finder puts its suggestion, replaces the optimiser's rate.
    takes_found_rate = False
    #: The least ``num_classes``. A subclass whose task reads a single output sets it to 1.
    min_outputs = 2
    _rate_in_use: Any = None

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        loss: nn.Module | LossFunction | None = None,
        optimizer: OptimizerCallable = Adam,
        lr_scheduler: SchedulerCallable | None = None,
        lr_interval: str = "epoch",
        unpack: Unpack | None = None,
        ids: IdSource | None = None,
        num_examples: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {model!r:.80}.")
        if not callable(optimizer):
            raise TypeError(
                f"optimizer must be a function from parameters to an optimiser, got a {type(optimizer).__name__}. "
                "For example: optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
            )
        self.model = model
        self.num_classes = check_count(num_classes, "num_classes", self.min_outputs)
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.lr_interval = check_choice(lr_interval, "lr_interval", ("epoch", "step"))
        # Not a submodule: a loss's buffers would make checkpoints unloadable without the same loss.
        vars(self)["loss"] = loss
        #: What a label is. A subclass may set another of ``lightning_noisy.tasks``.
        self.label_task: Task = MulticlassTask()
        options = bookkeeping(self).options
        options.unpack = unpack
        options.ids = ids
        options.num_examples = num_examples
        self._training_loss = _TrainingLoss().saved_as("training_loss")
        self._evaluation: Evaluation | None = None
        save_plain_arguments(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_hooks(cls, NoisyClassifier)
        leave_out_properties(cls)

    def networks(self) -> list[nn.Module]:
        """The networks that every step runs."""
        return [self.model]

    def forward(self, inputs: Any) -> Tensor:
        """Clean-class logits; with two networks, their mean."""
        logits = self._each_network(inputs)
        return logits[0] if len(logits) == 1 else torch.stack(logits).mean(0)

    def __prepare_scriptable__(self) -> nn.Module:
        """What ``torch.jit.script`` compiles: the networks, without all that only training needs."""
        return predictor(self) if type(self).forward is NoisyClassifier.forward else self

    def training_logits(self, inputs: Any) -> list[Tensor]:
        """Each network's logits for the batch as it came, from which the step is built."""
        return self._each_network(inputs)

    def run_network(self, network: nn.Module, inputs: Any) -> Tensor:
        """One more forward pass, in the Trainer's precision, from :meth:`compute_loss`, where autocast is off."""
        precision = self.trainer.precision_plugin
        with precision.forward_context():
            return full_precision(self.label_task.read_logits(call_network(network, precision.convert_input(inputs))))

    def compute_loss(self, step: Step) -> Tensor:
        """Return ``step.objective(...)``, a sum of several, or one loss per example for it to reduce."""
        return step.objective()

    def noisy_log_probs(self, logits: Tensor) -> Tensor:
        """What validation labels, which are as noisy as the training labels, are scored against."""
        return logits.log_softmax(1)

    def validation_scores(self, logits: Tensor, labels: Tensor, inputs: Any) -> Scores:
        """By name, each example's part of a metric's numerator and of its denominator."""
        return self.label_task.scores(logits, labels, self.noisy_log_probs)

    def parameter_groups(self) -> Iterable[Any]:
        """What ``optimizer`` is given."""
        return list(self.parameters())

    def claims(self) -> set[str]:
        return set() if self.loss is None or isinstance(self.loss, nn.CrossEntropyLoss) else {"loss"}

    @property
    def shardable(self) -> bool:
        return all(getattr(type(self), name) is getattr(NoisyClassifier, name) for name in ("networks", "plan"))

    @property
    def changes_training(self) -> bool:
        return bool(self.claims()) or type(self).compute_loss is not NoisyClassifier.compute_loss

    @kept
    def setup(self, stage: str) -> None:
        attach(self.trainer, stage)
        if isinstance(self.loss, nn.Module):
            self.loss.to(self.trainer.strategy.root_device)
        # The finder needs an attribute to write to. A subclass that has one, or its own optimiser, is left alone.
        if (
            any(isinstance(callback, LearningRateFinder) for callback in getattr(self.trainer, "callbacks", ()))
            and type(self).configure_optimizers is NoisyClassifier.configure_optimizers
            and not any(lightning_hasattr(self, name) for name in ("lr", "learning_rate"))
        ):
            vars(self).update(lr=None, takes_found_rate=True)

    @kept
    def on_fit_start(self) -> None:
        # LearningRateFinder has just set its rate in every parameter group, including a learned T's, and has not
        # updated the scheduler. Building the optimisers again mends both.
        if self.takes_found_rate and self.lr != self._rate_in_use and not self.trainer.global_step:
            self.trainer.strategy.setup_optimizers(self.trainer)

    def configure_optimizers(self) -> Any:
        groups = list(self.parameter_groups())
        with_rate = {id(group) for group in groups if isinstance(group, dict) and "lr" in group}
        optimizer = self.optimizer(groups)
        if self.takes_found_rate and self.lr is not None:
            self._rate_in_use = self.lr
            for group in optimizer.param_groups:
                if id(group) not in with_rate:
                    group["lr"] = self.lr
        if self.lr_scheduler is None:
            return optimizer
        scheduler = self.lr_scheduler(optimizer)
        config: dict[str, Any] = {"scheduler": scheduler, "interval": self.lr_interval}
        if isinstance(scheduler, ReduceLROnPlateau):
            config["monitor"] = "val_loss" if scheduler.mode == "min" else "val_accuracy"
        return {"optimizer": optimizer, "lr_scheduler": config}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = self._split(batch)
        # Lightning's tuner sets all callbacks aside while it tries learning rates, and they are tried on the base loss.
        tuning = find_adapter(self.trainer) is None
        return self._training_objective((self._each_network if tuning else self.training_logits)(inputs), labels)

    @torch.compiler.disable
    def _training_objective(self, logits: list[Tensor], labels: Tensor) -> Tensor:
        base = self.label_task.base_loss(self.loss)
        if (adapter := find_adapter(self.trainer)) is None:
            steps = (self.label_task.make_step(full_precision(output), labels) for output in logits)
            return torch.stack([step.objective(base(step.logits, step.labels)) for step in steps]).sum()
        engine = adapter.engine
        with engine.without_autocast():
            step = engine.make_step(logits, base, getattr(self.loss, "ignore_index", NO_LABEL))
            loss = self.compute_loss(step)
            if loss.ndim:
                loss = step.objective(loss)
            elif engine.composition.first_decider and "reduction" not in step.reducer.used:
                raise RuntimeError(
                    f"{type(self).__name__}.compute_loss reduces its own loss, which would leave out "
                    f"{engine.composition.first_decider}. Return one loss per example, built on step.losses."
                )
            for decision in ("target", "loss"):
                if engine.composition.deciders[decision] and decision not in step.reducer.used:
                    engine.run.warn(
                        f"{type(self).__name__}.compute_loss ignores the {decision} that "
                        f"{type(engine.composition.deciders[decision][0]).__name__} sets. Build it on step.losses."
                    )
            loss = engine.finish_loss(step, loss)
        self._training_loss.add(loss.detach()[None])
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        inputs, labels = self._split(batch)
        self._add_scores(self._each_network(inputs), labels, inputs, dataloader_idx, "validation")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        inputs, labels = self._split(batch)
        self._add_scores(self._each_network(inputs), labels, inputs, dataloader_idx, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        unpack = bookkeeping(self).options.unpack
        return self(batch_inputs(batch) if unpack is None else unpack(batch)[0])

    @kept
    def on_validation_epoch_start(self) -> None:
        self._evaluation = None

    @kept
    def on_test_epoch_start(self) -> None:
        self._evaluation = None

    @kept
    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        # A method that chooses weights by validation accuracy needs it also if a subclass replaced validation_step.
        adapter = find_adapter(self.trainer)
        if adapter is None or not adapter.engine.composition.needs_accuracy:
            return
        if self._evaluation is None or not self._evaluation.logged:
            with self.trainer.precision_plugin.forward_context():
                NoisyClassifier.validation_step(self, batch, batch_idx, dataloader_idx)
            assert self._evaluation is not None
            self._evaluation.logged = False

    @kept
    def on_validation_epoch_end(self) -> None:
        means = self._log_scores("val")
        adapter = find_adapter(self.trainer)
        accuracy = means.get("val_accuracy", means.get("val_accuracy/dataloader_idx_0"))
        if adapter is not None and accuracy is not None and not self.trainer.sanity_checking:
            adapter.engine.end_validation(accuracy)

    @kept
    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    @kept
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_STATE_KEY] = save_method(self)
        checkpoint[_TASK_KEY] = type(self.label_task).__name__

    @kept
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Outside a fit the class or the arguments may differ on purpose, so a difference is only a warning.
        if _STATE_KEY in checkpoint:
            load_method(self, checkpoint[_STATE_KEY], strict=is_fitting(self) and self.strict_loading)
        current = type(self.label_task).__name__
        # The default task becomes PositionTask by itself at the first batch, so that difference is harmless.
        if (stored := checkpoint.get(_TASK_KEY, current)) != current and (stored, current) != (
            "PositionTask",
            "MulticlassTask",
        ):
            warnings.warn(
                f"The checkpoint's labels were read by {checkpoint[_TASK_KEY]}, and this module has {current}. Set its "
                "label_task again, or do that in a subclass's constructor.",
                stacklevel=2,
            )

    def _each_network(self, inputs: Any) -> list[Tensor]:
        return [self.label_task.read_logits(call_network(network, inputs)) for network in self.networks()]

    def _split(self, batch: Any) -> tuple[Any, Tensor]:
        adapter = find_adapter(self.trainer)
        options = bookkeeping(self).options if adapter is None else adapter.run.options
        inputs, labels = split_batch(batch, options.unpack)
        return inputs, update_task(self, labels).read_labels(labels, "The batch's labels")

    @torch.compiler.disable
    def _add_scores(self, logits: list[Tensor], labels: Tensor, inputs: Any, loader: int, stage: str) -> None:
        trainer = self.trainer
        noisy = stage == "validation"
        if self._evaluation is None or trainer.sanity_checking:
            self.label_task.check_labels(labels, self.num_classes, f"The {stage} labels")
        if self._evaluation is None:
            self._evaluation = Evaluation(trainer, trainer.val_dataloaders if noisy else trainer.test_dataloaders)

        def score(logits: Tensor) -> Scores:
            return self.validation_scores(logits, labels, inputs) if noisy else self.label_task.scores(logits, labels)

        with plain_precision(self.device, torch.promote_types(torch.get_default_dtype(), torch.float32)):
            each = full_precision(torch.stack(logits))
            scores = score(each.mean(0))
            if len(logits) > 1:
                for name, of_network in zip(("model", "peer"), each, strict=True):
                    scores[f"accuracy_{name}"] = score(of_network)["accuracy"]
        self._evaluation.add(loader, scores)

    def _log_scores(self, prefix: str) -> dict[str, float]:
        if (evaluation := self._evaluation) is None:
            return {}
        means = evaluation.means(prefix)
        self._evaluation = None
        for name, value in means.items() if evaluation.logged else ():
            self.log(name, value, sync_dist=True, prog_bar=name == "val_accuracy", add_dataloader_idx=False)
        return means
