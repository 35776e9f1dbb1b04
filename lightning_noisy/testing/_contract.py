"""The contract's rows. Each raises ``AssertionError`` with what went wrong."""

import math
import sys
import types
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import yaml
from lightning.pytorch.callbacks import Callback, EarlyStopping
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.checkpoint import checkpoint

from lightning_noisy._lightning import lightning_cli
from lightning_noisy.testing._cost import Compilations, costs_little
from lightning_noisy.testing._pool import WORLD, closure_pickler, on_each_rank
from lightning_noisy.testing._problems import FEATURES, Problem
from lightning_noisy.testing._resume import resumes
from lightning_noisy.testing._rewritten import changes_only_what_it_means_to
from lightning_noisy.testing._subject import (
    ADAM_RATE,
    LEAST_KAPPA,
    Fit,
    Subject,
    adam,
    require,
    require_learned,
    require_same_weights,
    sgd,
)
from lightning_noisy.testing._traffic import Traffic

_LEARNING = Problem(size=800, batch_size=64)
_LEARNING_POSITIONS = Problem(size=160, batch_size=12)
_LEARNING_EPOCHS = 30
_SEEDS = 3
# These trials take few steps or short ones. Under Adam, a method's warm-up still teaches the network something.
_SHORTENED = ("accumulation", "clipping", "max_steps", "limit_train_batches", "scheduler")
# These end before most methods have warmed up, so any gain on the untrained network will do.
_STOPPED = ("a stop inside an epoch", "EarlyStopping", "fast_dev_run")
_baselines: dict[tuple[str, int], Fit] = {}


def works(subject: Subject) -> None:
    """Over several seeds it beats cross-entropy on planted noise; an observer finds the planted errors instead.

    Averaged weights, a second network and stopping early each beat cross-entropy unaided. So it must also beat itself
    with its decisions removed, by less, since those may leave little to gain.
    """
    learning = _LEARNING_POSITIONS if subject.per_position else _LEARNING
    problems = [subject.adapt(replace(learning, seed=seed)) for seed in range(_SEEDS)]
    fits = [_learn(subject, problem) for problem in problems]
    if subject.only_observes and hasattr(fits[0].method, "result"):
        for fit in fits:
            _, noisy, clean = fit.problem.draw(learning.size, 1)
            wrong = noisy != clean
            flagged = fit.method.result.flagged
            if subject.per_position:
                views = [fit.method.result.positions(row) for row in range(learning.size)]
                wrong = wrong[noisy >= 0]
                flagged = torch.cat([view.flagged[view.labels >= 0] for view in views])
            f1 = 2 * (wrong & flagged).sum() / (wrong.sum() + flagged.sum())
            require(f1 > 0.85, f"With seed {fit.problem.seed}, the F1 of its flags is {f1:.1%}.")
        return
    plain = [_baseline(subject, problem, _LEARNING_EPOCHS).accuracy for problem in problems]
    _require_lead(fits, plain, "cross-entropy", mean=0.05, worst=0.03)
    undecided = [_learn(subject.without_decisions, problem).accuracy for problem in problems]
    _require_lead(fits, undecided, "itself with its decisions removed", mean=0.01, worst=-0.01)


def _learn(subject: Subject, problem: Problem, epochs: int = _LEARNING_EPOCHS) -> Fit:
    return subject.build(problem, adam, problem.seed).run(max_epochs=epochs)


def _baseline(subject: Subject, problem: Problem, epochs: int) -> Fit:
    """Plain training on the problem, done once for all methods."""
    key = repr(problem), epochs
    if key not in _baselines:
        _baselines[key] = _learn(subject.baseline, problem, epochs)
    return _baselines[key]


def _require_lead(fits: list[Fit], theirs: list[float], rival: str, *, mean: float, worst: float) -> None:
    ours = [fit.accuracy for fit in fits]
    leads = torch.tensor(ours) - torch.tensor(theirs)
    pairs = ", ".join(f"{accuracy:.1%} against {other:.1%}" for accuracy, other in zip(ours, theirs, strict=True))
    needed = f"The lead must be over {mean:.0%} on average and over {worst:.0%} at worst."
    require(leads.mean() > mean and leads.min() > worst, f"Accuracy by seed is {pairs} for {rival}. {needed}")


def ranks_do_not_matter(subject: Subject) -> None:
    """Two processes reach the weights of one, with a padded last batch and ranks that select nothing.

    They need at most one collective in a step, beyond DDP's own; with labels per token or pixel, two.
    """
    # Two rows per rank, so that a selection often leaves one rank empty-handed.
    problem = Problem(size=45, batch_size=4, dtype=torch.float64)

    def together() -> tuple[torch.Tensor, int]:
        traffic = Traffic()
        weights = subject.build(problem).run([traffic], devices=WORLD, strategy="ddp").weights
        return weights, max(map(len, traffic.steps[1:]))

    (first, collectives), (second, _) = on_each_rank(together)
    require_same_weights(first, second, 0, "The two ranks disagree")
    require(
        collectives <= 1 + subject.per_position,
        f"A step takes {collectives} collectives. Stack what you gather into one tensor.",
    )
    if getattr(subject.method, "mixes_inputs", False):

        def accuracy(**flags: Any) -> float:
            return subject.build(_LEARNING, adam).run(max_epochs=12, **flags).accuracy

        shared = on_each_rank(partial(accuracy, devices=WORLD, strategy="ddp"))[0]
        alone = accuracy()
        require(shared > alone - 0.05, f"Accuracy is {shared:.1%} on two ranks and {alone:.1%} on one.")
        return
    if subject.only_observes and subject.per_position:
        # The loss stays the user's own, which is a mean over each rank's positions.
        def unwatched() -> torch.Tensor:
            return replace(subject.build(problem), method=None).run(devices=WORLD, strategy="ddp").weights

        require_same_weights(first, on_each_rank(unwatched)[0], 0, "Two ranks with it and without")
        return
    if subject.only_observes:
        # The loss stays the user's own, padding included; so give it none.
        problem = replace(problem, size=44)
        first = on_each_rank(lambda: subject.build(problem).run(devices=WORLD, strategy="ddp").weights)[0]
    require_same_weights(first, subject.build(problem).run().weights, 1e-5, "Two ranks against one")


class _Stop(Callback):
    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        trainer.should_stop = trainer.global_step == 8


class _Worsen(Callback):
    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        module.log("worsening", float(trainer.current_epoch))


class _Recomputed(torch.nn.Sequential):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return checkpoint(super().forward, inputs, use_reentrant=False)


def trainer_flags_work(subject: Subject) -> None:
    """It learns under half precision, accumulation, clipping, early stops, schedulers, recomputation and compiling."""
    problem = Problem()
    whole = subject.build(problem)
    start = whole.weights
    untrained = subject.build(problem).kappa
    reference = whole.run().weights
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    schedule = partial(torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)
    trials: dict[str, dict[str, Any]] = {
        "bf16": {"precision": "bf16-mixed"},
        "true bf16": {"precision": "bf16-true"},
        "scaled fp16": {"plugins": MixedPrecision("16-mixed", "cpu", scaler)},
        "accumulation": {"accumulate_grad_batches": 2},
        "clipping": {"gradient_clip_val": 0.5},
        "max_steps": {"max_epochs": -1, "max_steps": 23},
        "a stop inside an epoch": {"callbacks": [_Stop()], "val_check_interval": 2},
        "EarlyStopping": {"callbacks": [_Worsen(), EarlyStopping("worsening", patience=1)]},
        "activation checkpointing": {},
        "limit_train_batches": {"limit_train_batches": 2},
        "fast_dev_run": {"fast_dev_run": True},
        "no validation": {"validate": False},
        "sanity check": {"num_sanity_val_steps": 2},
        "scheduler": {},
        "compile": {"compiled": True, "callbacks": [compilations := Compilations()]},
    }
    for name, flags in trials.items():
        optimizer = adam if name in _SHORTENED + _STOPPED else sgd
        fit = subject.build(problem, optimizer, lr_scheduler=schedule if name == "scheduler" else None)
        if name == "activation checkpointing":
            for network_name in subject.network_names:
                getattr(fit.module, network_name).body.__class__ = _Recomputed
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EarlyStopping starts counting")
            fit.run(**flags)
        require_learned(fit, f"With {name}", untrained if name in _STOPPED else LEAST_KAPPA)
        if name == "max_steps":
            require(fit.trainer.global_step == 23, f"max_steps=23 took {fit.trainer.global_step} steps.")
        elif name == "a stop inside an epoch":
            require(fit.trainer.global_step == 8, f"A stop after 8 steps took {fit.trainer.global_step}.")
        elif name == "EarlyStopping":
            ended = fit.trainer.current_epoch
            last = whole.method.phase.name
            require(fit.method.phase.name == last, f"EarlyStopping ended the fit at epoch {ended}, before {last!r}.")
            require(last or ended == 2, f"EarlyStopping with a patience of 1 took {ended} epochs.")
        elif name == "scheduler":
            rate = fit.trainer.optimizers[0].param_groups[0]["lr"]
            require(abs(rate - ADAM_RATE / 16) < 1e-9, f"The scheduler left the learning rate at {rate:g}.")
        elif name in ("compile", "sanity check", "activation checkpointing"):
            require_same_weights(fit.weights, reference, 1e-3, f"With {name}")
        elif name in ("scaled fp16", "true bf16"):
            # Rounding may change a selection, but a loss scaled wrongly would move the weights far more or less.
            ratio = float((fit.weights - start).norm() / (reference - start).norm())
            require(0.7 < ratio < 1.4, f"With {name}, the weights moved {ratio:.2f} times as far.")
    torch.compiler.reset()
    require(not compilations.late, f"Graphs were compiled in epochs {compilations.late}, where no phase began.")


def fits_in(subject: Subject) -> None:
    """It round-trips through YAML, can be subclassed, and leaves no hook behind."""
    problem = subject.adapt(Problem())
    child = type("Child", (subject.method,), {"__module__": "_contract_subject"})
    home = types.ModuleType(child.__module__)
    vars(home)["Child"] = child
    fit = replace(subject, method=child).build(problem).run()
    require_same_weights(fit.weights, subject.build(problem).run().weights, 0, "A subclass that changes nothing")
    for layer in fit.module.modules():
        require(
            not (layer._forward_hooks or layer._forward_pre_hooks),
            f"A hook is left on {type(layer).__name__}.",
        )
    require(all(p.requires_grad for p in fit.module.model.parameters()), "A parameter is left frozen.")
    require("process_dataloader" not in vars(fit.trainer.strategy), "The strategy is left patched.")
    require(all(c is fit.method for c in fit.trainer.callbacks), "A callback is left on the Trainer.")
    require(not fit.trainer.optimizers[0]._optimizer_step_pre_hooks, "A hook is left on the optimiser.")

    sizes = {"in_features": FEATURES, "num_classes": problem.num_classes, "hidden": subject.hidden}
    arguments = subject.answers(problem) | (
        subject.arguments if subject.yaml_arguments is None else subject.yaml_arguments
    )
    path = "{0.__module__}.{0.__name__}".format(type(subject.network(problem)))
    networks = {name: {"class_path": path, "init_args": dict(sizes)} for name in subject.network_names}
    optimizer = {
        "class_path": "torch.optim.SGD",
        "init_args": {"lr": 0.02, "momentum": 0.9, "weight_decay": 1e-3},
    }
    common = {**networks, "num_classes": problem.num_classes, "optimizer": optimizer}
    config: dict[str, Any] = {"seed_everything": False, "trainer": {"logger": False, "accelerator": "cpu"}}
    if subject.is_module:
        config["model"] = {"class_path": "_contract_subject.Child", "init_args": common | arguments}
    else:
        config["model"] = {"class_path": "lightning_noisy.NoisyClassifier", "init_args": common}
        config["trainer"]["callbacks"] = [{"class_path": "_contract_subject.Child", "init_args": arguments}]
    with mock.patch.dict(sys.modules, {home.__name__: home}):
        parsed = lightning_cli(config, run=False)
        again = lightning_cli(yaml.safe_load(parsed.parser.dump(parsed.config)), run=False)
    fresh = subject.build(problem)
    if subject.is_module:
        again.model.load_state_dict(fresh.module.state_dict())
        rebuilt = Fit(again.model, again.model, problem)
    else:
        callback = next(c for c in again.trainer.callbacks if isinstance(c, child))  # type: ignore[attr-defined]
        rebuilt = Fit(fresh.module, callback, problem)
    torch.manual_seed(1)
    ours = rebuilt.run().weights
    fresh = subject.build(problem)
    torch.manual_seed(1)
    require_same_weights(ours, fresh.run().weights, 1e-6, "Built from YAML")


def survives_awkward_data(subject: Subject) -> None:
    """It learns with a last batch of one, an absent class, two classes, a thousand, imbalance, and no noise."""
    clean = Problem(size=400, noise_rate=0, batch_size=32)
    accuracy = subject.build(clean, adam).run(max_epochs=16).accuracy
    require(accuracy > 0.9, f"With no noise, accuracy is {accuracy:.1%}.")
    problems = {
        "a last batch of one": Problem(size=65),
        "an absent class": Problem(shares=[1, 0, 1, 1]),
        "two classes": Problem(num_classes=2, noise_rate=0.2),
        "20:1 imbalance": Problem(size=130, noise_rate=0.2, shares=[20, 20, 1, 1]),
        # Four common classes, which so few rows can teach, and a long tail.
        "a thousand classes": Problem(num_classes=1000, shares=[750] * 4 + [1] * 996),
    }
    for name, problem in problems.items():
        problem = subject.adapt(problem)
        # Some leave nothing to learn, such as a binary problem with one class absent.
        is_learnable = _baseline(subject, problem, 8).kappa > 2 * LEAST_KAPPA
        require_learned(_learn(subject, problem, 8), f"With {name}", LEAST_KAPPA if is_learnable else -math.inf)


CHECKS: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (
        works,
        resumes,
        ranks_do_not_matter,
        trainer_flags_work,
        costs_little,
        fits_in,
        survives_awkward_data,
        changes_only_what_it_means_to,
    )
}


def check_contract(method: type | Subject, **arguments: Any) -> None:
    """Run every row of the contract on a callback or module class, built with ``arguments``.

    For labels per token or pixel, pass ``Subject(method, arguments, labels="tokens")`` or ``"pixels"``.

    It starts two processes, so in a script call it under ``if __name__ == "__main__":``. That needs the
    ``testing`` extra.
    """
    closure_pickler()  # If it is missing, say so before the first rows take their time.
    subject = method if isinstance(method, Subject) else Subject(method, arguments)
    for check in CHECKS.values():
        check(subject)
