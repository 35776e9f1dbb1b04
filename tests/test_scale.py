"""What each method keeps per example, and what happens when that is too much."""

import pytest
import torch
from helpers import close, dataset, loader, trainer
from scripts import play
from test_faults import floats
from torch import nn

import lightning_noisy as ln
from lightning_noisy.core._checkpoint import save_method
from lightning_noisy.posterior import _evidence
from lightning_noisy.testing import CHECKS, Subject
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import adam

DENSE = [ln.ELRCallback, ln.JointOptimizationCallback, ln.ELRPlusModule]


@pytest.mark.parametrize("method", [ln.LabelAuditCallback, ln.RobustTrainingCallback])
def test_ten_million_examples_of_a_thousand_classes_would_take_under_a_gibibyte(method):
    def size(count):
        fit = Subject(method).build(Problem(size=count, num_classes=1000, batch_size=64)).run(max_epochs=2)
        state = save_method(fit.method)
        # The saved audit's T fills up with the first examples, and then stays at 33 entries for each class.
        matrix = (state["values"].get("result") or {"fields": {}})["fields"].pop("transition_matrix", {})
        assert sum(values.nbytes for values in floats(matrix)) <= 1000 * (4 + 33 * 8)
        return sum(values.nbytes for values in floats(state))

    assert 30 < (size(228) - size(128)) / 100 < 2**30 / 10_000_000


@pytest.mark.parametrize("method", [ln.LabelAuditCallback, ln.RobustTrainingCallback])
@pytest.mark.slow
def test_state_grows_with_the_classes_and_not_with_their_square(method):
    def size(classes):
        labels, callback = torch.randint(classes, (200,)), method()
        play(callback, [torch.randn(200, classes).softmax(1)] * 2, labels)
        return sum(values.nbytes for values in floats(save_method(callback)))

    assert size(10_000) < 10 * size(1000) < 5e6


@pytest.mark.parametrize("method", DENSE)
def test_the_compact_form_is_exact_when_it_holds_every_class(method):
    dense, compact = (Subject(method, {"top_classes": top}).build(Problem()).run().weights for top in (None, 9))
    close(compact, dense)


@pytest.mark.slow
@pytest.mark.parametrize("method", DENSE)
@pytest.mark.parametrize("row", ["works", "resumes"])
def test_the_compact_form_meets_the_contract(method, row):
    CHECKS[row](Subject(method, {"top_classes": 2}))


def test_a_table_that_cannot_fit_is_refused_before_any_update():
    rows = [(*row, index) for index, row in enumerate(dataset())]
    runner = trainer(ln.ELRCallback(ids=2, num_examples=10**10))
    with pytest.raises(MemoryError, match=r"ELRCallback needs 37,252.9 GiB.*top_classes"):
        runner.fit(ln.NoisyClassifier(nn.Linear(6, 1000), 1000), loader(rows))
    assert runner.global_step == 0


@pytest.mark.slow
def test_a_sample_gives_the_estimate_of_the_whole(monkeypatch):
    def estimate():
        fit = Subject(ln.LabelAuditCallback).build(Problem(size=6000, batch_size=256), adam)
        return fit.run(max_epochs=3).method.tracker.estimate

    whole = estimate()
    monkeypatch.setattr(_evidence, "_MOST_ROWS", 2000)
    sampled = estimate()
    assert 0 < abs(sampled.rate - whole.rate) < 0.04
    torch.testing.assert_close(sampled.label_counts, whole.label_counts, rtol=0.15, atol=0)
