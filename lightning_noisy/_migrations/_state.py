"""A method's saved state of an earlier format, converted to the present one.

A state is a tree of ``{"values", "parts", "memory"}``. In a converted tree, ``None`` stands for a part that the earlier
format lacked, and that starts afresh.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol, Self

from lightning_noisy.estimation import TopPredictions
from lightning_noisy.posterior import Evidence

STATE_FORMAT = 6

State = dict[str, Any]


class Layout(Protocol):
    """What a part saves in the present format."""

    #: The names of its class and of that class's bases.
    classes: list[str]
    #: The default of each declared value, by its key.
    defaults: dict[str, Any]
    #: The types of the containers through which its owner holds it, outermost first.
    containers: tuple[type, ...]
    #: Whether all the methods of a fit share one such part.
    one_per_fit: bool

    def parts(self, stored_keys: Collection[str]) -> Mapping[str, Self]:
        """The layout of each part that it holds, given the keys of those in the checkpoint."""


class _Change(NamedTuple):
    """The keys of one class that a format added, and those that it dropped."""

    added: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


# By the format that made them, and by class. All that was dropped is worked out again from the stored predictions.
_CHANGES = {
    3: {
        "CheckedTracker": _Change(added=("checked",)),
        "FeatureProbe": _Change(added=("taught",)),
        "LabelPosterior": _Change(added=("teaching",)),
    },
    4: {
        "RobustTrainingCallback": _Change(dropped=("caution", "elr_weight", "balance")),
        "LabelPosterior": _Change(
            added=(
                *("strength", "weighed_down", "unseen_agreement", "unlearned", "decided", "confusion"),
                *("best", "past_best", "withheld_share", "revised_after"),
            ),
            dropped=("weights", "bias", "doubted", "num_tags", "withheld"),
        ),
        "FeatureProbe": _Change(added=("shaped",)),
        "FitPosterior": _Change(added=("margins", "checked")),
        "NoiseRate": _Change(added=("estimated",)),
        "CrowdPosterior": _Change(dropped=("table", "shares", "calibration")),
    },
    5: {
        "LabelAuditCallback": _Change(added=("result",)),
        "CrowdCallback": _Change(added=("result",)),
    },
    6: {
        "FeatureProbe": _Change(added=("duplicates", "outliers", "examples", "prints")),
    },
}

# By class, what format 1 called a key, where that is not the key itself or the key after an underscore.
_IN_OWNER = "(its owner held its contents)"
_ABSENT = "(absent)"
_FORMAT_1_NAMES = {
    "RobustTrainingCallback": {"posterior": _IN_OWNER},
    "LabelAuditCallback": {"result": _ABSENT},
    "LabelPosterior": {"teaching": _ABSENT},
    "NoiseTracker": {"predictions": "belief", "probe": _ABSENT},
    "WholeAudit": {"predictions": "belief"},
    "DivideMixModule": {"mixmatch": _IN_OWNER},
    "PESSemiModule": {"mixmatch": _IN_OWNER},
    "ELRPlusModule": {"generator": _IN_OWNER},
    "MixMatch": {"generator": _IN_OWNER, "first_epoch": "mixmatch_began"},
}
_FORMAT_1_DROPPED = {
    "RobustTrainingCallback": (
        *("likelihoods", "pull", "pulls", "caution", "at_risk"),
        *("alarm", "memorised", "when_learned", "_sums"),
    ),
    "FlipClassifier": ("checked", "_strays"),
}
# Begins the key of a part that was given none.
_UNDECLARED = "self."


def convert_state(state: Mapping[str, Any], layout: Layout) -> Mapping[str, Any]:
    """The state of a method in the present format. A later format is refused."""
    version = state.get("format_version", 0)
    if version not in range(1, STATE_FORMAT + 1):
        raise ValueError(
            f"The saved state of {layout.classes[0]} has format version {version}, and this release reads up to "
            f"{STATE_FORMAT}. Upgrade lightning_noisy."
        )
    if version == STATE_FORMAT:
        return state
    return _from_format_1(state, layout) if version == 1 else _from_format(version, state, layout)


def _from_format(version: int, state: Mapping[str, Any], layout: Layout) -> State:
    values, parts = dict(state["values"]), dict(state["parts"])
    held = layout.parts(parts.keys())
    for key, inner in held.items():
        if key in parts:
            parts[key] = _from_format(version, parts[key], inner)
        elif version < 5 and _was_overlooked(inner):
            parts[key] = None
    if version < 4 and "CheckedTracker" in layout.classes and (shown := values.pop("before", None)):
        # Robust training kept the estimate that it showed apart from the one that it trained by.
        values["noise"] = shown
    for later in range(version + 1, STATE_FORMAT + 1):
        for name in layout.classes:
            change = _CHANGES[later].get(name, _Change())
            for key in change.dropped:
                values.pop(key, None)
                parts.pop(key, None)
            for key in change.added:
                if key in layout.defaults:
                    values.setdefault(key, layout.defaults[key])
                if key in held:
                    parts.setdefault(key, None)
    _add_noise_model(values, layout)
    return {"values": values, "parts": parts, "memory": state["memory"]}


def _was_overlooked(layout: Layout) -> bool:
    """Before format 5, a part was saved only if it was an attribute or in a flat list."""
    return layout.containers not in ((), (list,))


def _from_format_1(state: Mapping[str, Any], layout: Layout) -> State:
    """Format 1 kept values in ``memory``, once they were set, and parts under the names of their attributes."""
    memory, parts = dict(state["memory"]), dict(state["parts"])
    taken = _take_from_format_1(memory, parts, layout)
    return {"values": taken["values"], "parts": taken["parts"] | parts, "memory": memory}


def _take_from_format_1(memory: State, parts: State, layout: Layout) -> State:
    """Remove from ``memory`` and ``parts`` all that belongs to this layout, and return it."""
    old_names: dict[str, str] = {}
    for name in layout.classes:
        old_names |= _FORMAT_1_NAMES.get(name, {})
        for key in _FORMAT_1_DROPPED.get(name, ()):
            memory.pop(key, None)
            parts.pop(key, None)
    if "NoiseTracker" in layout.classes and "readings" in memory:
        memory |= _from_readings(memory.pop("readings"))
    values = {key: memory.pop(old_names.get(key, key), default) for key, default in layout.defaults.items()}
    held = layout.parts({name.removeprefix("_") for name in parts})
    taken: State = {}
    # The parts that a subclass added choose first, since their names are exact.
    for key in sorted(held, key=lambda key: not key.startswith(_UNDECLARED)):
        stored = [name for name in (key.removeprefix(_UNDECLARED), f"_{key}") if name in parts]
        if old_names.get(key) == _IN_OWNER:
            taken[key] = _take_from_format_1(memory, parts, held[key])
        elif old_names.get(key) == _ABSENT:
            taken[key] = None
        elif stored:
            taken[key] = _from_format_1(parts.pop(stored[0]), held[key])
        elif layout.one_per_fit or _was_overlooked(held[key]):
            # Of the trackers that became the shared one, only the audit's kept margins.
            taken[key] = None
    _add_noise_model(values, layout)
    return {"values": values, "parts": taken, "memory": {}}


def _add_noise_model(values: State, layout: Layout) -> None:
    """Format 1 held a tracker's predictions without the noise model that is fitted to them."""
    if "NoiseTracker" in layout.classes and values.get("noise") is None and values.get("predictions") is not None:
        evidence = Evidence(TopPredictions(*values["predictions"]), None, values["num_classes"])
        values["noise"] = vars(evidence.fit(values["seen"])) | {"support": None}


def _from_readings(readings: list[Any]) -> State:
    """Each epoch's reading began: the disputed share, that among the anchors, and the predictions' lead."""
    return {
        "disputed": tuple(disputed for disputed, *_ in readings),
        "looked": len(readings),
        "protests": tuple(lead * (1 - disputed) for disputed, _, lead, *_ in readings),
    }
