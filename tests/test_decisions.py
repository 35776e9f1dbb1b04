"""Removing a decision of any exported method, through its public hooks, fails a test of its maths or behaviour."""

import inspect
import itertools
import traceback
from pathlib import Path

import pytest
import test_two_networks
import torch
from test_contract import METHODS
from test_decisions_table import DECISIONS, altered, by, ignored, replaced

import lightning_noisy as ln

HOOKS = ("target", "loss", "weight", "penalty", "finish_loss", "compute_loss")
# These compare with stored results or with a baseline, so they say that something changed but not what is right.
NO_EVIDENCE = {"test_pinned", "test_stored_models", "test_compatibility", "test_contract"}


def marks(test, name):
    return [mark for mark in getattr(test, "pytestmark", ()) if mark.name == name]


def cases(test, chosen):
    """The arguments with which pytest itself runs a test, and so sees it pass, that have the chosen values."""
    axes = []
    for names, rows in (mark.args for mark in marks(test, "parametrize")):
        names, single = ([names], True) if isinstance(names, str) else (names, False)
        rows = [row.values if hasattr(row, "marks") else [row] if single else row for row in rows]
        axes.append([list(zip(names, row, strict=True)) for row in rows])
    every = [dict(itertools.chain(*pairs)) for pairs in itertools.product(*axes)]
    if not (found := [case for case in every if all(case[name] == value for name, value in chosen.items())]):
        raise LookupError(f"{test.__name__} has no case with {chosen}.")
    return found


def is_caught(method, removal, test, chosen):
    """Whether an assertion of the test fails under the removal. Any other fault is raised."""
    if test.__module__ in NO_EVIDENCE or marks(test, "skip") or marks(test, "skipif") or marks(test, "xfail"):
        raise ValueError(f"{test.__name__} is no evidence of what {method.__name__} should do.")
    for case in cases(test, chosen):
        with pytest.MonkeyPatch.context() as patch:
            removal(patch, method)
            fixtures = {"monkeypatch": patch} if "monkeypatch" in inspect.signature(test).parameters else {}
            torch.manual_seed(0)
            try:
                test(**case, **fixtures)
            except AssertionError as error:
                # An assertion within the package means that the removal broke it.
                files = (Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__))
                if any(file.is_relative_to(Path(ln.__file__).parent) for file in files):
                    raise
                return True
    return False


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("method", "decision"),
    [
        pytest.param(method, decision, marks=[pytest.mark.slow] * len(marks(test, "slow")))
        for method, decisions in DECISIONS.items()
        for decision, (_, (test, _)) in decisions.items()
    ],
)
def test_removing_a_decision_fails_a_test(method, decision):
    removal, (test, chosen) = DECISIONS[method][decision]
    assert is_caught(method, removal, test, chosen), f"{test.__name__} passes without the decision."


def test_the_table_holds_every_exported_method_that_changes_training():
    assert DECISIONS.keys() == set(METHODS) - {ln.LabelAuditCallback}


@pytest.mark.parametrize("method", METHODS)
def test_the_table_holds_every_hook_that_a_method_overrides(method):
    base = ln.NoisyClassifier if issubclass(method, ln.NoisyClassifier) else ln.ObjectiveCallback
    overridden = {hook for hook in HOOKS if getattr(method, hook, None) is not getattr(base, hook, None)}
    assert overridden <= DECISIONS.get(method, {}).keys()


def fail_within(_):
    raise AssertionError("within")


PICKS = by(test_two_networks.test_co_teaching_trains_each_network_on_the_others_picks)


def test_a_removal_that_the_test_does_not_feel_is_not_caught():
    assert not is_caught(ln.CoTeachingModule, ignored("end_epoch"), *PICKS)


@pytest.mark.parametrize(
    ("removal", "catcher", "fault", "message"),
    [
        (ignored("gone"), PICKS, AttributeError, "gone"),
        (replaced("gone", None), PICKS, AttributeError, "gone"),
        (ignored("choose"), PICKS, TypeError, "NoneType"),
        (altered("choose", fail_within), PICKS, AssertionError, "within"),
        (ignored("choose"), by(test_two_networks.test_a_bad_rate_is_refused, rate=7), LookupError, "no case"),
    ],
)
def test_a_stale_or_broken_entry_fails_loudly(removal, catcher, fault, message):
    with pytest.raises(fault, match=message):
        is_caught(ln.CoTeachingModule, removal, *catcher)
