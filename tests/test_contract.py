"""Every exported method faces every row of the contract."""

import pytest
import torch

import lightning_noisy as ln
from lightning_noisy.losses import GCELoss
from lightning_noisy.testing import CHECKS, Subject, check_contract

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
QUICK = ("costs_little",)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__name__)
@pytest.mark.parametrize("row", [row if row in QUICK else pytest.param(row, marks=pytest.mark.slow) for row in CHECKS])
def test_contract(method, row):
    CHECKS[row](Subject(method, **OPTIONS.get(method.__name__, {})))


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
        return step.losses < 1 + self.steps / 30


class SelectsPerRank(ln.ObjectiveCallback):
    def weight(self, step):
        return step.losses <= step.losses.median()


class Synchronises(ln.ObjectiveCallback):
    def weight(self, step):
        return step.losses < step.losses.mean().item()


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        (DoesNothing, "works", "for cross-entropy"),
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
