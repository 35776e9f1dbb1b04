"""Every exported method faces every row of the contract."""

import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_noisy as ln
from lightning_noisy.losses import GCELoss
from lightning_noisy.testing import CHECKS, Subject, check_contract
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._resume import _SeedEachEpoch
from lightning_noisy.testing._subject import require_learned, require_same_weights

GCE = {
    "arguments": {"loss": GCELoss()},
    "yaml_arguments": {"loss": {"class_path": "lightning_noisy.losses.GCELoss"}},
}
OPTIONS = {"NoisyClassifier": GCE, "RobustLossCallback": GCE}
METHODS = [
    value
    for value in (getattr(ln, name) for name in ln.__all__)
    if isinstance(value, type)
    and issubclass(value, ln.NoisyClassifier | ln.ObjectiveCallback)
    and value is not ln.ObjectiveCallback
]
# The quick tier runs the whole contract on a callback with state, a module with two networks, and robust training.
REPRESENTATIVE = (ln.ELRCallback, ln.CoTeachingModule, ln.RobustTrainingCallback)


def subject_of(method, **options):
    return Subject(method, **OPTIONS.get(method.__name__, {}), **options)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__name__)
def test_a_method_learns_and_resumes_to_the_same_weights(method):
    unbroken = subject_of(method).build(Problem())
    saver = ModelCheckpoint(".", "stopped", every_n_epochs=5, save_on_train_epoch_end=True)
    unbroken.run([_SeedEachEpoch(), saver], enable_checkpointing=True)
    require_learned(unbroken, "In one fit")
    resumed = subject_of(method).build(Problem(), seed=1).run([_SeedEachEpoch()], resume="stopped.ckpt")
    require_same_weights(resumed.weights, unbroken.weights, 1e-6, "Resumed after five epochs of eight")


@pytest.mark.parametrize(
    "method",
    [pytest.param(method, marks=() if method in REPRESENTATIVE else pytest.mark.slow) for method in METHODS],
    ids=lambda method: method.__name__,
)
@pytest.mark.parametrize("row", CHECKS)
def test_contract(method, row):
    if (method, row) == (ln.ProMixModule, "survives_awkward_data"):
        # A known limit, met at the row's last problem. The paper trusts equally many examples of each label, so under a
        # long tail the common classes keep one each, and what the warm-up taught is lost.
        with pytest.raises(AssertionError, match="With a thousand classes, too little was learned"):
            CHECKS[row](subject_of(method))
        pytest.xfail("ProMix does not learn a thousand classes with a long tail.")
    CHECKS[row](subject_of(method))


def test_without_cloudpickle_the_contract_gives_the_remedy_before_it_trains(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(ImportError, match=r"pip install 'lightning-noisy\[testing\]'"):
        check_contract(DoesNothing)


@pytest.mark.slow
def test_a_users_own_selection_rule_meets_the_contract():
    class BelowTheMean(ln.CoTeachingModule):
        def select(self, losses, labels, rate):
            finite = losses.isfinite()
            return losses <= torch.where(finite, losses, 0).sum() / finite.sum() / (0.5 + rate)

    check_contract(BelowTheMean)


class DoesNothing(ln.ObjectiveCallback):
    def weight(self, step):
        return torch.ones_like(step.losses)


class OnlyAveragesWeights(ln.RobustTrainingCallback):
    def target(self, step):
        return None

    def penalty(self, step):
        return None


class OnlyStopsEarly(ln.TRevisionModule):
    def compute_loss(self, step):
        return step.losses


class FailsOnOneSeed(ln.ELRCallback):
    def penalty(self, step):
        return super().penalty(step) if torch.initial_seed() != 1 else None


class Forgetful(ln.ObjectiveCallback):
    steps = 0

    def observe(self, step):
        self.steps += 1

    def weight(self, step):
        return step.losses < 1.5 + self.steps / 100


class SelectsPerRank(ln.ObjectiveCallback):
    def weight(self, step):
        return step.losses <= step.losses.median()


class Synchronises(ln.ObjectiveCallback):
    def weight(self, step):
        return step.losses < step.losses.mean().item()


class TrainsOnOneClass(ln.ObjectiveCallback):
    """Its weights move, and stay finite."""

    def target(self, step):
        return torch.zeros_like(step.labels)


class DropsEverythingWithTwoClasses(ln.ObjectiveCallback):
    def weight(self, step):
        return step.valid & (step.logits.shape[1] > 2)


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        pytest.param(DoesNothing, "works", "for cross-entropy", marks=pytest.mark.slow),
        (TrainsOnOneClass, "resumes", "too little was learned"),
        (TrainsOnOneClass, "trainer_flags_work", "With bf16, too little was learned"),
        (DropsEverythingWithTwoClasses, "survives_awkward_data", "With two classes, too little was learned"),
        pytest.param(OnlyAveragesWeights, "works", "The lead must be over", marks=pytest.mark.slow),
        pytest.param(OnlyStopsEarly, "works", "with its decisions removed", marks=pytest.mark.slow),
        pytest.param(FailsOnOneSeed, "works", "for cross-entropy", marks=pytest.mark.slow),
        (Forgetful, "resumes", "Resumed from"),
        pytest.param(SelectsPerRank, "ranks_do_not_matter", "Two ranks against one", marks=pytest.mark.slow),
        (Synchronises, "costs_little", r"waits for the device \(test_contract.py, line"),
    ],
)
def test_the_contract_catches_a_faulty_method(method, row, message):
    with pytest.raises(AssertionError, match=message):
        CHECKS[row](Subject(method))
