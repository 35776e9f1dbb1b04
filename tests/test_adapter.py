"""What the package assumes of Lightning, and subclasses that override Lightning's hooks."""

import ast
import inspect
import re
import subprocess
from dataclasses import replace
from functools import reduce, wraps
from pathlib import Path

import lightning
import pytest
import torch
from helpers import UserModule, loader, trainer
from lightning.fabric import Fabric
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from lightning.pytorch import Callback, LightningModule, strategies
from lightning.pytorch.core.mixins import hparams_mixin
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities import CombinedLoader
from stored_fits import CASES, SaveWithinEpoch, results_of

import lightning_noisy as ln
from lightning_noisy._lightning import _internals
from lightning_noisy.app.process._processes import take_over_ranks

INTERNALS = Path(_internals.__file__)
# Each name that the package reads or replaces: what has it, and the Lightning code that must still use it.
NAMES = {
    "_tensor_parallel_size": (strategies.ModelParallelStrategy, strategies.ModelParallelStrategy.setup_environment),
    "_compiler_ctx": (UserModule, LightningModule.__init__),
    "_trainer": (UserModule, LightningModule.trainer.fget),
    "_orig_mod": (lambda: torch.compile(torch.nn.Tanh()), None),
    "_given_hyperparameters": (lambda: hparams_mixin, hparams_mixin.HyperparametersMixin.save_hyperparameters),
    "_dataloader": (lambda: Fabric(accelerator="cpu").setup_dataloaders(loader()), None),
    "get_extra_results": (lambda: _MultiProcessingLauncher, _MultiProcessingLauncher._collect_rank_zero_results),
    "process_dataloader": (lambda: trainer().strategy, "lightning.pytorch.trainer.connectors.data_connector"),
    "epoch_progress.current.processed": (lambda: trainer().fit_loop, _FitLoop.done.fget),
    "_accelerator_connector": (trainer, _SignalConnector.register_signal_handlers),
    "_signal_connector": (trainer, None),
    "_active_loop": (trainer, None),
    "_combined_loader": (lambda: trainer().test_loop, "lightning.pytorch.loops.prediction_loop"),
    "_mode": (lambda: CombinedLoader([]), "lightning.pytorch.loops.evaluation_loop"),
    "_child_processes": (lambda: _ChildProcessObserver(0, []), _ChildProcessObserver._terminate_all),
    "_sigterm_notifier_fn": (lambda: trainer()._signal_connector, _SignalConnector.register_signal_handlers),
    "_slurm_sigusr_handler_fn": (lambda: trainer()._signal_connector, _SignalConnector.register_signal_handlers),
    "received_sigterm": (lambda: trainer()._signal_connector, _SignalConnector._sigterm_notifier_fn),
    "_broadcast_sigterm_tensor": (lambda: trainer().fit_loop.epoch_loop, _TrainingEpochLoop.advance),
}


def private_names(path):
    """The names with a leading underscore that a file imports, spells in a string or looks up on another object."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "lightning":
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Attribute):
            names = [node.attr]
        else:
            names = [node.value] if isinstance(node, ast.Constant) else []
        yield from (name for name in names if isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name))


def defined_in(package):
    text = "".join(path.read_text(encoding="utf-8") for path in Path(package.__file__).parent.rglob("*.py"))
    assigned = re.findall(r"^ *((?:[\w.]+, )*[\w.]+)(?::.*)? = ", text, re.MULTILINE)
    return {*re.findall(r"(?:def|class) (_\w+)", text), *re.findall(r"\b_\w+", " ".join(assigned))}


def overriding(method, lightning_class, names):
    """A subclass whose hooks do what Lightning's own do, and so never reach the method's through ``super()``."""

    def override(name):
        return wraps(hook := getattr(lightning_class, name))(lambda *args, **kwargs: hook(*args, **kwargs))

    return type(method.__name__, (method,), {name: override(name) for name in names})


@pytest.mark.parametrize("name", NAMES)
def test_lightning_still_has_and_uses_the_name(name):
    owner, user = NAMES[name]
    reduce(getattr, name.split("."), owner())
    if user is not None:
        source = inspect.getsource(pytest.importorskip(user) if isinstance(user, str) else user)
        assert name in source, f"Lightning no longer uses {name} there: mend {INTERNALS.name}."


def test_the_ranks_are_taken_from_lightnings_watcher(monkeypatch):
    with subprocess.Popen(["sleep", "0"]) as rank:
        watcher = _ChildProcessObserver(0, [rank])
        monkeypatch.setattr("threading.enumerate", lambda: [watcher])
        assert (take_over_ranks(), take_over_ranks()) == ([rank], [])


def test_the_sharded_strategies_keep_their_names():
    for name in ("ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy"):
        assert _internals.is_sharded(object.__new__(getattr(strategies, name)))
    assert not _internals.is_sharded(strategies.DDPStrategy())


def test_every_private_name_of_lightnings_is_pinned_and_in_one_file():
    theirs = (
        defined_in(lightning)
        - defined_in(ln)
        - set(dir(torch.nn.Tanh()))
        - set(dir(loader()))
        - set(dir(UserModule().configure_optimizers()))
    )
    used = {
        path.name: found for path in INTERNALS.parents[1].rglob("*.py") if (found := theirs & set(private_names(path)))
    }
    assert used.keys() == {INTERNALS.name}
    assert {"_compiler_ctx", "_signal_connector"} < used[INTERNALS.name] <= NAMES.keys()


@pytest.mark.parametrize("name", {case.method: name for name, case in reversed(CASES.items())}.values())
@pytest.mark.slow
def test_overriding_every_hook_changes_neither_a_fit_nor_its_resumption(name, tmp_path):
    case = CASES[name]
    if issubclass(case.method, Callback):
        base, names = Callback, [name for name, hook in vars(Callback).items() if inspect.isfunction(hook)]
    else:
        base, names = LightningModule, [name for name in dir(LightningModule) if name.startswith("on_")]
        names += ["setup", "teardown", "backward", "optimizer_step", "optimizer_zero_grad", "configure_callbacks"]
    child = replace(case, method=overriding(case.method, base, [name for name in names if name[0] != "_"]))
    results = []
    for each in (case, child):
        whole = each.run(SaveWithinEpoch(tmp_path / "middle.ckpt", case.stop))
        results.append((results_of(whole), results_of(each.run(resume=tmp_path / "middle.ckpt"))))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_subclass_with_its_own_validation_step_still_ends_on_the_best_epoch():
    class Mine(ln.TRevisionModule):
        def validation_step(self, batch, batch_idx):
            self.log("val_accuracy", -1.0)

    theirs, ours = (
        results_of(replace(CASES["t-revision"], method=method).run()) for method in (ln.TRevisionModule, Mine)
    )
    assert ours.pop("log/val_accuracy") == -1
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, atol=0, rtol=0)
    assert not torch.equal(ours["slack"], results_of(CASES["t-revision"].run(validate=False))["slack"])


def test_replacing_the_step_or_leaving_out_a_network_is_reported():
    class OwnStep(ln.CoTeachingModule):
        def training_step(self, batch, batch_idx):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    class OwnOptimiser(ln.CoTeachingModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.model.parameters(), 0.1)

    for method, message in ((OwnStep, r"does not call super\(\)"), (OwnOptimiser, "No optimiser trains peer.weight")):
        with pytest.warns(UserWarning, match=message):
            trainer().fit(method(torch.nn.Linear(6, 3), None, 3), loader())
