"""A method's state as tensors and builtins: saving it, loading it strictly, and reading earlier formats."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_noisy.core._method import Method
from lightning_noisy.core._part import UNDECLARED, Part

FORMAT_VERSION = 4

# By class, what version 1 called a key, where that is not the key itself or the key after an underscore.
# An empty name marks a part whose contents its owner held, and _NEW one that version 1 lacked. None marks an entry
# that is no longer kept: the recipe works such things out again from the stored predictions.
_NEW = "+"
_VERSION_1: dict[str, dict[str, str | None]] = {
    "RobustTrainingCallback": {"posterior": ""}
    | dict.fromkeys(
        ("likelihoods", "pull", "pulls", "caution", "at_risk", "alarm", "memorised", "when_learned", "_sums")
    ),
    "LabelPosterior": {"teaching": _NEW},
    "NoiseTracker": {"predictions": "belief", "probe": _NEW},
    "WholeAudit": {"predictions": "belief"},
    "DivideMixModule": {"mixmatch": ""},
    "PESSemiModule": {"mixmatch": ""},
    "ELRPlusModule": {"generator": ""},
    "MixMatch": {"generator": "", "first_epoch": "mixmatch_began"},
    "FlipClassifier": {"checked": None, "_strays": None},
}
# For each later version and class: the keys that it lacked, which start from their defaults, and those that the next
# version dropped. The latter were all worked out from the stored predictions.
_CHANGES: dict[int, dict[str, tuple[str, str]]] = {
    2: {"CheckedTracker": ("checked", ""), "FeatureProbe": ("taught", ""), "LabelPosterior": ("teaching", "")},
    3: {
        "RobustTrainingCallback": ("", "caution elr_weight balance"),
        "LabelPosterior": (
            "strength weighed_down unseen_agreement unlearned decided confusion best past_best withheld_share "
            "revised_after",
            "weights bias doubted num_tags withheld",
        ),
        "FeatureProbe": ("shaped", ""),
        "FitPosterior": ("margins checked", ""),
        "NoiseRate": ("estimated", ""),
        "CrowdPosterior": ("", "table shares calibration"),
    },
}


def save_method(method: Method) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "progress": dict(method._progress), **_save(method)}


def load_method(method: Method, state: Mapping[str, Any], strict: bool = True) -> None:
    """Keys that the method lacks, or that the state lacks, are an error; or a warning if not ``strict``."""
    name, version = type(method).__name__, state.get("format_version", 0)
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"The saved state of {name} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lightning_noisy."
        )
    method._use_positions(bool(state["progress"].get("per_position")))
    tree = _from_version_1(method, state) if version == 1 else _from_version(version, method, state)
    if differences := list(_differences(method, tree, "")):
        message = (
            f"The saved state does not fit this {name}: {'; '.join(differences)}. Build it with the class and the "
            "arguments that it was saved with, or start a new fit from the weights alone."
        )
        if strict:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    _load(method, tree)
    method._progress.update(state["progress"])


def _save(part: Part) -> dict[str, Any]:
    values = {key: getattr(part, name) for key, name in part._saved_attributes().items()}
    parts = {key: _save(inner) for key, inner in part._parts().items()}
    return {"values": values, "parts": parts, "memory": dict(part.memory)}


def _fresh(part: Part) -> dict[str, Any]:
    for own in part._walk():
        own._reset()
    return _save(part)


def _differences(part: Part, state: Mapping[str, Any], path: str) -> Iterator[str]:
    part.restore_parts(state["parts"].keys())
    for own, stored in ((part._saved_attributes(), state["values"]), (part._parts(), state["parts"])):
        yield from (f"{path + key!r} is missing" for key in own if key not in stored)
        yield from (f"{path + key!r} is unexpected" for key in stored if key not in own)
    for key, inner in part._parts().items():
        if key in state["parts"]:
            yield from _differences(inner, state["parts"][key], f"{path}{key}/")


def _load(part: Part, state: Mapping[str, Any]) -> None:
    part._reset()
    part.memory.update(state["memory"])
    for key, name in part._saved_attributes().items():
        if key in state["values"]:
            setattr(part, name, state["values"][key])
    for key, inner in part._parts().items():
        if key in state["parts"]:
            _load(inner, state["parts"][key])


def _from_version(version: int, part: Part, state: Mapping[str, Any]) -> dict[str, Any]:
    part.restore_parts(state["parts"].keys())
    values, attributes, own = dict(state["values"]), part._saved_attributes(), part._parts()
    parts = {key: _from_version(version, own[key], it) if key in own else it for key, it in state["parts"].items()}
    names = [base.__name__ for base in type(part).__mro__]
    if version < 4 and "CheckedTracker" in names and (shown := values.pop("before", None)):
        # Robust training kept the estimate that it showed apart from the one that it trained by.
        values["noise"] = shown
    for added, dropped in (_CHANGES[n].get(name, ("", "")) for n in range(version, FORMAT_VERSION) for name in names):
        values, parts = ({key: it[key] for key in it if key not in dropped.split()} for it in (values, parts))
        values = {key: getattr(type(part), attributes[key]) for key in added.split() if key in attributes} | values
        parts |= {key: _fresh(own[key]) for key in added.split() if key in own and key not in parts}
    return {"values": values, "parts": parts, "memory": state["memory"]}


def _from_version_1(part: Part, state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 kept values in ``memory``, once they were set, and parts under the names of their attributes."""
    memory, parts = dict(state["memory"]), dict(state["parts"])
    taken = _take_from_version_1(part, memory, parts)
    return {"values": taken["values"], "parts": taken["parts"] | parts, "memory": memory}


def _take_from_version_1(part: Part, memory: dict[str, Any], parts: dict[str, Any]) -> dict[str, Any]:
    names = {key: old for base in type(part).__mro__ for key, old in _VERSION_1.get(base.__name__, {}).items()}
    for dropped in (key for key, old in names.items() if old is None):
        memory.pop(dropped, parts.pop(dropped, None))
    if "readings" in memory and "NoiseTracker" in (base.__name__ for base in type(part).__mro__):
        # Each epoch's began with the disputed share, that among the anchors, and the predictions' lead over the labels.
        readings = memory.pop("readings")
        memory |= {"disputed": tuple(own[0] for own in readings), "looked": len(readings)}
        memory |= {"protests": tuple(own[2] * (1 - own[0]) for own in readings)}
    values = {
        key: memory.pop(names.get(key) or key, getattr(type(part), name))
        for key, name in part._saved_attributes().items()
    }
    part.restore_parts({name.removeprefix("_") for name in parts})
    taken = {}
    # A subclass's own parts choose first, since their names are exact.
    for key, inner in sorted(part._parts().items(), key=lambda item: not item[0].startswith(UNDECLARED)):
        candidates = (key.removeprefix(UNDECLARED), f"_{key}")
        if names.get(key) == "":
            taken[key] = _take_from_version_1(inner, memory, parts)
        elif names.get(key) == _NEW:
            taken[key] = _fresh(inner)
        elif name := next((name for name in candidates if name in parts), None):
            taken[key] = _from_version_1(inner, parts.pop(name))
        elif part._one_per_fit:
            # Only the audit kept margins.
            taken[key] = _fresh(inner)
    return {"values": values, "parts": taken, "memory": {}}
