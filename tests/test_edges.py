"""Fits that stop, validate or start again at awkward moments."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, loader, trainer, weights
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from test_faults import STAGED, TWO
from torch import nn

import lightning_noisy as ln
from lightning_noisy.parts import WeightAverage
from lightning_noisy.testing import Subject
from lightning_noisy.testing._pool import on_each_rank
from lightning_noisy.testing._problems import Problem


class Averaging(ln.ObjectiveCallback):
    """With no recency, the plain mean of its samples."""

    def __init__(self):
        super().__init__()
        self.average = WeightAverage(0.0).saved_as("average")


class Validated(UserModule):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class Trace(Callback):
    """The weights before and after each step, and at each validation."""

    def __init__(self, stop_at=None):
        self.before, self.after, self.validated, self.stop_at = [], [], [], stop_at

    def on_train_batch_start(self, trainer, module, *_):
        self.before.append(weights(module))

    def on_train_batch_end(self, trainer, module, *_):
        self.after.append(weights(module))
        trainer.should_stop |= trainer.global_step == self.stop_at

    def on_validation_end(self, trainer, module):
        self.validated.append(weights(module))

    def mean(self, *steps):
        return torch.stack([self.after[step - 1] for step in steps]).mean(0)


def long_epoch():
    """32 steps, of which every fourth is sampled."""
    return loader(dataset(64), 2)


@pytest.mark.parametrize("how", ["max_steps", "should_stop"])
def test_a_stop_within_an_epoch_counts_the_last_steps(how):
    module, trace = UserModule(), Trace(10 if how == "should_stop" else None)
    trainer(Averaging(), trace, max_steps=10 if how == "max_steps" else -1).fit(module, long_epoch())
    close(weights(module), trace.mean(4, 8, 10))


def test_validation_within_an_epoch_sees_the_last_steps_and_changes_nothing():
    module, trace = Validated(), Trace()
    trainer(Averaging(), trace, max_epochs=1, val_check_interval=6).fit(module, long_epoch(), loader())
    close(trace.validated[0], trace.mean(4, 6))
    close(trace.validated[1], trace.mean(4, 8, 12))
    close(weights(module), trace.mean(*range(4, 33, 4)))
    assert all(map(torch.equal, trace.before[1:], trace.after))


class Buffers(UserModule):
    def __init__(self):
        super().__init__()
        self.body.append(nn.BatchNorm1d(8))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("steps", torch.zeros(()))
        self.means = []

    def on_train_batch_end(self, *_):
        self.steps += 1
        self.means.append(self.body[2].running_mean.clone())


def test_of_the_buffers_only_normalisation_statistics_are_averaged():
    trainer(Averaging()).fit(module := Buffers(), loader())
    assert (module.mask.tolist(), module.steps) == ([0, -torch.inf], 10)
    close(module.body[2].running_mean, torch.stack(module.means).mean(0))


def test_a_checkpoint_that_averaged_other_buffers_is_mended():
    (first := trainer(Averaging(), max_epochs=1)).fit(Buffers(), loader())
    first.save_checkpoint("old.ckpt")
    old, spoiled = torch.load("old.ckpt"), {"mask": torch.tensor([0, torch.nan]), "steps": torch.tensor(3.0)}
    old["callbacks"]["Averaging"]["parts"]["average"]["values"]["weights"] |= spoiled
    old["state_dict"] |= spoiled
    torch.save(old, "old.ckpt")
    trainer(Averaging()).fit(module := Buffers(), loader(), ckpt_path="old.ckpt")
    assert (module.mask.tolist(), module.steps) == ([0, -torch.inf], 10)


def fit_twice(module, change, *callbacks, **flags):
    """The trace of a second epoch in a fit of its own, and the weights that this fit was given."""
    fitter = trainer(*callbacks, trace := Trace(), max_epochs=1, **flags)
    fitter.fit(module, loader(), loader())
    change(module)
    given, fitter.fit_loop.max_epochs = weights(module), 2
    fitter.fit(module, loader(), loader())
    return trace, given


@pytest.mark.parametrize(
    "change",
    [lambda module: module.load_state_dict(UserModule(seed=1).state_dict()), lambda m: m.head.bias.data.neg_()],
)
def test_a_second_fit_starts_from_the_weights_that_it_is_given(change):
    trace, given = fit_twice(module := Validated(), change, Averaging())
    assert torch.equal(trace.before[5], given)
    close(weights(module), trace.mean(6, 7, 8, 9, 10))


def test_a_second_fit_of_untouched_weights_goes_on_from_the_trained_ones():
    trace, _ = fit_twice(module := Validated(), lambda module: None, Averaging())
    assert torch.equal(trace.before[5], trace.after[4])
    close(weights(module), trace.mean(*range(1, 11)))


def test_a_second_fit_does_not_end_on_the_best_of_weights_that_were_replaced():
    def change(module):
        module.model.reset_parameters()
        module.best.score = 2.0

    trace, given = fit_twice(module := ln.VolMinNetModule(nn.Linear(6, 3), 3), change)
    assert torch.equal(trace.before[5], given)
    assert torch.equal(weights(module), trace.after[-1])


@pytest.mark.slow
def test_ranks_with_their_own_batch_norm_statistics_agree_that_nothing_was_changed():
    def fit():
        module = Validated()
        module.body.append(nn.BatchNorm1d(8))
        trace, _ = fit_twice(module, lambda module: None, Averaging(), **TWO)
        return torch.equal(trace.before[3], trace.after[2])

    assert on_each_rank(fit) == [True, True]


class Scripted(UserModule):
    """Its validation loss in each epoch is given."""

    def __init__(self, losses):
        super().__init__()
        self.losses = losses

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.losses[self.current_epoch]))


@pytest.mark.parametrize("flags", [{}, {"val_check_interval": 3}])
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_early_stopping_counts_from_the_last_phase(mode, sign, flags):
    stopper = EarlyStopping("val_loss", patience=2, mode=mode, divergence_threshold=8 * sign)
    fitter = trainer(stopper, ln.PESCallback(epochs=[3, 1]), max_epochs=9, **flags)
    with pytest.warns(UserWarning, match="EarlyStopping starts counting at epoch 4") as caught:
        fitter.fit(Scripted([sign * loss for loss in (1, 2, 9, 3, 5, 4, 6, 6, 6)]), loader(), loader())
    assert sum("EarlyStopping" in str(warning.message) for warning in caught) == 1
    assert (stopper.stopped_epoch, stopper.best_score, stopper.divergence_threshold) == (7, 4 * sign, 8 * sign)


@pytest.mark.filterwarnings("ignore:EarlyStopping starts")
@pytest.mark.parametrize("stop", [2, 4, 6])
def test_early_stopping_ends_a_resumed_fit_at_the_same_epoch(stop):
    def fit(epochs, **options):
        stopper = EarlyStopping("val_loss", patience=2)
        fitter = trainer(stopper, ln.PESCallback(epochs=[3, 1]), max_epochs=epochs)
        fitter.fit(Scripted([1, 2, 9, 3, 5, 4, 6, 6, 6]), loader(), loader(), **options)
        fitter.save_checkpoint("last.ckpt")
        return stopper.stopped_epoch

    assert (fit(stop), fit(9, ckpt_path="last.ckpt")) == (0, 7)


@pytest.mark.filterwarnings("ignore:EarlyStopping starts")
@pytest.mark.parametrize(("method", "losses"), [(ln.PESCallback, [1, torch.nan]), (ln.ELRCallback, [1, 2])])
def test_early_stopping_is_not_held_for_a_nan_or_without_phases(method, losses):
    stopper = EarlyStopping("val_loss", patience=1, divergence_threshold=8)
    trainer(stopper, method(), max_epochs=30).fit(Scripted(losses), loader(), loader())
    assert (stopper.stopped_epoch, stopper.divergence_threshold) == (1, 8)


@pytest.mark.parametrize(("losses", "best"), [([1, 3, 2, 2], 0), ([2, 3, 2, 1], 3)])
def test_a_best_checkpoint_from_before_the_last_phase_is_reported(losses, best):
    saver = ModelCheckpoint(".", "{epoch}", monitor="val_loss")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitter = trainer(saver, ln.PESCallback(epochs=[1, 1]), max_epochs=4, enable_checkpointing=True)
        fitter.fit(Scripted(losses), loader(), loader())
    assert saver.best_model_path.endswith(f"epoch={best}.ckpt")
    assert sum("is from before the last phase" in str(warning.message) for warning in caught) == (best == 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", STAGED, ids=lambda method: method.__name__)
def test_a_checkpoint_of_any_phase_scores_what_it_was_ranked_by(method):
    fit = Subject(method).build(problem := Problem())
    if not isinstance(fit.module, ln.NoisyClassifier):
        fit.module = ln.NoisyClassifier(fit.module.model, 4)
    saver = ModelCheckpoint(".", monitor="val_loss", save_top_k=-1)
    fit.run([saver], enable_checkpointing=True)
    assert len(saver.best_k_models) == 8
    for path, score in dict(saver.best_k_models).items():
        (scores,) = fit.trainer.validate(fit.module, problem.loader(fit.trainer, True), path, verbose=False)
        close(scores["val_loss"], score)


@pytest.mark.parametrize(("batch_size", "epochs"), [(1, 3), (2, 5), (8, 8)])
def test_a_redrawn_block_gets_a_hundred_steps_and_at_most_the_first_blocks_epochs(batch_size, epochs):
    pes = ln.PESCallback()
    pes.begin_training = lambda run: lengths.extend(phase.epochs for phase in pes.plan(run))
    pes.begin_step, lengths = lambda run: setattr(run.trainer, "should_stop", True), []
    trainer(pes, max_epochs=64).fit(UserModule(), loader(batch_size=batch_size))
    assert lengths[:2] == [8, epochs]


def audited_fit():
    audit, module, saver = ln.LabelAuditCallback(), Validated(), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    fitter = trainer(audit, saver, max_epochs=4, enable_checkpointing=True)
    fitter.fit(module, loader(), loader())
    return fitter, module, audit


def stored_scores(path):
    audit = ln.LabelAuditCallback()
    audit.load_state_dict(torch.load(path)["callbacks"][audit.state_key])
    return audit.result.scores


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_evaluating_an_earlier_checkpoint_leaves_the_fits_audit(call, monkeypatch):
    # With a probe, the first epoch's audit would stand.
    monkeypatch.setattr("lightning_noisy.parts._probing.rows_to_fit", lambda *_: 0)
    fitter, module, audit = audited_fit()
    final, early = copy.deepcopy(audit.result.scores), torch.load("epoch=0.ckpt")
    getattr(fitter, call)(module, loader(), ckpt_path="epoch=0.ckpt")
    assert torch.equal(module.head.weight, early["state_dict"]["head.weight"])
    assert torch.equal(audit.result.scores, final)
    audit.load_state_dict(early["callbacks"][audit.state_key])
    assert torch.equal(audit.result.scores, stored_scores("epoch=0.ckpt"))
    assert not torch.equal(audit.result.scores, final)


@pytest.mark.filterwarnings("ignore:Be aware")
def test_a_callback_with_no_fit_behind_it_takes_each_checkpoints_audit():
    _, module, fitted = audited_fit()
    audit = ln.LabelAuditCallback()
    for path in ("epoch=2.ckpt", "epoch=0.ckpt"):
        trainer(audit).validate(module, loader(), ckpt_path=path)
        assert torch.equal(audit.result.scores, stored_scores(path))
    trainer(audit, max_epochs=4).fit(module, loader(), ckpt_path="epoch=1.ckpt")
    trainer(audit).validate(module, loader(), ckpt_path="epoch=0.ckpt")
    close(audit.result.scores, fitted.result.scores)


class Relabels(ln.ObjectiveCallback):
    def __init__(self, epochs):
        super().__init__()
        self.epochs = epochs

    def target(self, step):
        return step.labels % 2 if step.epoch in self.epochs else None


class RelabellingModule(ln.NoisyClassifier):
    def compute_loss(self, step):
        return step.base_loss(step.logits, step.labels % 2)


@pytest.mark.parametrize(
    ("kind", "epochs", "blamed"),
    [
        (ln.NoisyClassifier, range(8), "Relabels"),
        (ln.NoisyClassifier, range(4), None),
        (RelabellingModule, None, "RelabellingModule"),
    ],
)
def test_a_class_that_a_method_has_trained_away_is_reported(kind, epochs, blamed, recwarn):
    module = kind(torch.nn.Linear(6, 3), 3, optimizer=lambda own: torch.optim.SGD(own, 0.5))
    trainer(*([Relabels(epochs)] if epochs else []), max_epochs=8).fit(module, loader(dataset(120), 40))
    said = [str(own.message).split(". ")[0] for own in recwarn if "hardly ever gave" in str(own.message)]
    assert said == [f"In its last epoch with {blamed}, the model hardly ever gave class 2"] * bool(blamed)
