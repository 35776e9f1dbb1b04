"""With labels per token or pixel, every exported method meets the contract, or refuses before it changes a weight."""

import pytest
import torch
from test_contract import METHODS, subject_of

import lightning_noisy as ln
from lightning_noisy.tasks import PositionTask
from lightning_noisy.testing import CHECKS
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import adam, require_learned

# Those with code of their own for positions face every row, on tokens and on pixels by turns.
OWN_CODE = [
    ln.LabelAuditCallback,
    ln.RobustTrainingCallback,
    ln.RobustLossCallback,
    ln.LossCorrectionCallback,
    ln.SelfPacedCallback,
    ln.CoTeachingModule,
]
AS_ROWS = [ln.NoisyClassifier, ln.CoTeachingPlusModule, ln.DecouplingModule, ln.JoCoRModule]


def subject(method, labels):
    return subject_of(method, labels=labels)


@pytest.mark.slow
@pytest.mark.parametrize("method", OWN_CODE, ids=lambda method: method.__name__)
@pytest.mark.parametrize("row", CHECKS)
def test_contract(method, row):
    CHECKS[row](subject(method, ("tokens", "pixels")[(OWN_CODE.index(method) + list(CHECKS).index(row)) % 2]))


@pytest.mark.slow
@pytest.mark.parametrize("method", AS_ROWS, ids=lambda method: method.__name__)
@pytest.mark.parametrize("row", ["works", "ranks_do_not_matter", "costs_little"])
def test_a_method_that_needs_only_rows_works(method, row):
    CHECKS[row](subject(method, "tokens"))


@pytest.mark.parametrize("method", OWN_CODE + AS_ROWS, ids=lambda method: method.__name__)
def test_a_method_that_takes_positions_learns(method):
    labels = ("tokens", "pixels")[(OWN_CODE + AS_ROWS).index(method) % 2]
    require_learned(subject(method, labels).build(Problem(), adam).run(max_epochs=4), f"On {labels}")


@pytest.mark.parametrize(
    "method", [method for method in METHODS if method not in OWN_CODE + AS_ROWS], ids=lambda method: method.__name__
)
@pytest.mark.parametrize("labels", ["tokens", "pixels"])
def test_any_other_method_refuses_before_it_changes_a_weight(method, labels):
    refusing = subject(method, labels)
    refusing.answers = lambda problem: {"answers": [[0, 1]] * problem.size} if method is ln.CrowdCallback else {}
    fit = refusing.build(Problem(num_classes=2 if method is ln.BinaryNoisyClassifier else 4))
    before = fit.weights
    with pytest.raises((ValueError, TypeError), match="per token or pixel") as caught:
        fit.run(validate=False)
    assert "argmax" not in str(caught.value)
    assert torch.equal(fit.weights, before)


def test_a_module_that_states_its_task_is_refused_in_setup():
    fit = subject(ln.DivideMixModule, "pixels").build(Problem())
    fit.module.label_task = PositionTask()
    with pytest.raises(ValueError, match="DivideMixModule needs one label per example"):
        fit.run()
    assert fit.trainer.train_dataloader is None
