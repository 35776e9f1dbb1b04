"""State is saved under declared keys, and loaded strictly."""

import copy
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from helpers import UserModule, loader, trainer, weights
from stored_fits import CASES, STORED
from torch import nn

import lightning_noisy as ln
from lightning_noisy.core import Part, load_method, save_method, walk


class Counter(Part):
    steps: int = ln.saved("steps", 0)

    def end_step(self, run):
        self.steps += 1


class Before(ln.ObjectiveCallback):
    total: float = ln.saved("total", 0.0)

    def __init__(self):
        super().__init__()
        self.counter, self.table = Counter().saved_as("counter"), ln.ExampleTable().saved_as("table")

    def observe(self, step):
        self.total += 0.5
        self.table.write(step, step.label_losses)


class Renamed(ln.ObjectiveCallback):
    running_sum: float = ln.saved("total", 0.0)

    def __init__(self):
        super().__init__()
        self.clock, self.losses = Counter().saved_as("counter"), ln.ExampleTable().saved_as("table")


def state_of(callback):
    trainer(callback).fit(UserModule(), loader())
    return callback.state_dict()


def entries(state, path=()):
    """The path to each declared value and each part."""
    yield from ((*path, kind, key) for kind in ("values", "parts") for key in state[kind])
    for key, inner in state["parts"].items():
        yield from entries(inner, (*path, "parts", key))


def test_renaming_an_attribute_keeps_its_state():
    before, renamed = Before(), Renamed()
    renamed.load_state_dict(state_of(before))
    assert (renamed.running_sum, renamed.clock.steps) == (5, 10)
    assert torch.equal(renamed.losses.values, before.table.values)


def test_a_new_fit_starts_from_the_defaults():
    callback = Before()
    state_of(callback)
    state_of(callback)
    assert (callback.total, callback.counter.steps, Before().total) == (5, 10, 0)


def test_renaming_a_part_that_has_no_key_is_refused_and_nothing_is_loaded():
    old, new = Before(), Before()
    old.trust, new.confidence = ln.ExampleTable(), ln.ExampleTable()
    with pytest.raises(ValueError, match=r"'self.confidence' is missing; 'self.trust' is unexpected"):
        new.load_state_dict(state_of(old))
    assert new.total == 0


def test_a_shared_default_or_key_is_refused():
    with pytest.raises(TypeError, match="shared by every instance"):
        ln.saved("history", [])
    callback = Before()
    callback.other = Counter().saved_as("counter")
    with pytest.raises(ValueError, match="share a key"):
        callback.state_dict()


@dataclass
class Pair:
    name: str
    part: Part


class Holding(ln.ObjectiveCallback):
    def __init__(self, wrap):
        super().__init__()
        self.held = wrap(counter := Counter())
        self.steps = lambda: counter.steps


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda part: [part], "0"),
        (lambda part: (part,), "0"),
        (lambda part: {"first": part}, "first"),
        (lambda part: [None, 3, part, "text"], "2"),
        (lambda part: {"a": [(0.5, {7: part})], "b": []}, "a.0.1.7"),
        (lambda part: {("head", 1): deque([part])}, "head,1.0"),
        (lambda part: SimpleNamespace(pair=Pair("name", part)), "pair.part"),
        (lambda part: [part, {part}, {part: 1}], "0"),
    ],
)
def test_parts_in_containers_are_called_saved_and_loaded(wrap, key):
    state, loaded = state_of(Holding(wrap)), Holding(wrap)
    assert list(state["parts"]) == [f"self.held.{key}"]
    loaded.load_state_dict(state)
    assert loaded.steps() == 10


def test_a_part_that_is_held_twice_is_called_once():
    callback = Holding(lambda part: {"by_name": part, "all": [part]})
    callback.held["everything"] = callback.held
    state_of(callback)
    assert callback.steps() == 10


@pytest.mark.parametrize("wrap", [lambda part: {part}, lambda part: [{part: 1}], lambda part: {object(): [part]}])
def test_a_part_with_no_lasting_name_is_refused_before_training(wrap):
    runner = trainer(Holding(wrap))
    with pytest.raises(TypeError, match=r"Holding.held holds a Counter that a checkpoint could not name"):
        runner.fit(UserModule(), loader())
    assert runner.global_step == 0


def test_parts_that_hold_each_other_are_refused():
    callback = Before()
    callback.counter.owners = {"callback": callback}
    with pytest.raises(ValueError, match="Before and Counter hold each other"):
        callback.state_dict()


def test_parts_that_format_4_overlooked_start_afresh():
    state, callback = state_of(Before()), Before()
    callback.by_name = {"new": Counter(), "alias": callback.counter}
    with pytest.raises(ValueError, match="'self.by_name.new' is missing"):
        callback.load_state_dict(state)
    callback.load_state_dict(state | {"format_version": 4})
    assert (callback.by_name["new"].steps, callback.counter.steps) == (0, 10)


@pytest.mark.parametrize("name", CASES)
def test_built_in_methods_declare_every_key_and_miss_none(name):
    case = CASES[name]
    method, checkpoint = case.build().method, torch.load(min(STORED.glob(f"*/active/{name}.ckpt")), weights_only=True)
    load_method(method, checkpoint.get("lightning_noisy") or checkpoint["callbacks"][method.state_key])
    state = save_method(method)
    assert not any(part.memory for part in walk(method) if not isinstance(part, ln.Tally))
    for *path, key in entries(state):
        assert not key.startswith("self.")
        damaged = holder = copy.deepcopy(state)
        for step in path:
            holder = holder[step]
        holder[f"{key}2"] = holder.pop(key)
        with pytest.raises(ValueError, match=f"{key}' is missing.*{key}2' is unexpected"):
            load_method(case.build().method, damaged)


def test_a_fit_refuses_the_state_of_other_arguments_and_loading_for_use_warns():
    runner = trainer()
    runner.fit(ln.CoTeachingModule(nn.Linear(6, 3), None, 3, noise_rate="auto"), loader())
    runner.save_checkpoint("auto.ckpt")
    with pytest.raises(ValueError, match="tracker' is unexpected.*arguments that it was saved with"):
        trainer(max_epochs=3).fit(
            ln.CoTeachingModule(nn.Linear(6, 3), None, 3, noise_rate=0.2), loader(), ckpt_path="auto.ckpt"
        )
    with pytest.warns(UserWarning, match="tracker' is unexpected"):
        loaded = ln.CoTeachingModule.load_from_checkpoint("auto.ckpt", model=nn.Linear(6, 3), noise_rate=0.2)
    assert torch.equal(weights(loaded), weights(runner.lightning_module))


def test_a_users_subclass_reads_its_version_1_state():
    class Mine(ln.ELRCallback):
        def __init__(self):
            super().__init__()
            self.trust = ln.ExampleTable()

    state = torch.load(STORED / "1/active/elr.ckpt", weights_only=True)["callbacks"]["ELRCallback"]
    with pytest.raises(ValueError, match="'self.trust' is missing"):
        Mine().load_state_dict(state)
    state["memory"]["threshold"] = 0.25
    state["parts"]["trust"] = {"memory": {"rows": torch.arange(97.0)}, "parts": {}}
    mine = Mine()
    mine.load_state_dict(state)
    assert mine.memory == {"threshold": 0.25}
    assert mine.trust.values.tolist() == list(range(96))
    assert torch.equal(mine.targets.values, state["parts"]["targets"]["memory"]["rows"][:-1])


def test_a_value_given_in_the_constructor_is_where_every_fit_starts():
    callback = Before()
    callback.total = 100.0
    assert state_of(callback)["values"] == state_of(callback)["values"] == {"total": 105}


@pytest.mark.parametrize("make", [ln.RobustTrainingCallback, lambda: ln.JointOptimizationCallback(epochs=[1, 1, 1])])
@pytest.mark.filterwarnings("ignore:.*cannot finish")
def test_copies_of_weights_that_were_renamed_are_refused(make):
    class Renaming(UserModule):
        def __init__(self):
            super().__init__()
            self.last = self.head
            del self.head

        def forward(self, x):
            return self.last(self.body(x))

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {k.replace("head", "last"): v for k, v in checkpoint["state_dict"].items()}

    runner = trainer(make(), max_epochs=1)
    runner.fit(UserModule(), loader())
    runner.save_checkpoint("a.ckpt")
    with pytest.raises(ValueError, match="'head.weight', which Renaming no longer has"):
        trainer(make(), max_epochs=3).fit(Renaming(), loader(), ckpt_path="a.ckpt")
