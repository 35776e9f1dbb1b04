"""Deciding what each column of a table is for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lightning_noisy._spelling import SPLITS, class_key, minus_one_is_class, name_key
from lightning_noisy.app.columns._codes import unordered_columns
from lightning_noisy.app.columns._leaks import find_leaks
from lightning_noisy.app.columns._other_labels import is_another_label, sampled_keys
from lightning_noisy.app.columns._paths import Locator
from lightning_noisy.app.columns._sample import numbered
from lightning_noisy.app.formats import (
    LABEL_NAMES,
    PATH_NAMES,
    TEXT_NAMES,
    Request,
    Table,
    has_codes,
    is_missing,
    is_number,
    kind_of,
    listed,
    name_words,
    sample,
)

_TRAINABLE = ("numbers", "categories", "text")


@dataclass
class Roles:
    """The columns in use. ``inputs`` gives each one's kind: numbers, categories, text or pictures."""

    label: str
    true_label: str | None = None
    id: str | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    checked: dict[str, str] = field(default_factory=dict)


def choose_roles(table: Table, request: Request, split: str | None) -> Roles:
    """Use the columns that the request names, and infer the others."""
    truth = request.true_label and table.named(request.true_label, "--true-label")
    asked = named_columns(table, request.inputs, "--input")
    ignored = named_columns(table, request.ignore, "--ignore")
    checked = {role: table.named(name, f"--{role}") for role, name in request.checked.items()}
    kinds = {
        name: kind_of(name, cells, request.inspect_values)
        for name, cells in table.columns.items()
        if name not in (split, *checked.values())
    }
    if request.label:
        label = table.named(request.label, "--label")
    else:
        label = _label_column(table, {name: kinds[name] for name in kinds if name not in (truth, *asked, *ignored)})
    if label in checked.values():
        raise ValueError(f"{label} holds the given labels. --verified and --reviewed name a column of checked ones.")
    if both := [name for name in asked if name in (label, truth, split, *checked.values())]:
        raise ValueError(f"--input {both[0]} is the column of the labels or the split, so it cannot be an input.")
    kinds = {name: kind for name, kind in kinds.items() if name not in (label, truth)}
    folder = picture_folder(table, request)
    no_other_input = not any(kind in (*_TRAINABLE, "pictures") for kind in kinds.values())
    for name, kind in kinds.items():
        cells = table.columns[name]
        pathlike = name_key(name) in PATH_NAMES or any(re.search(r"[\\/]", cell) for cell in cells[:5])
        if kind not in ("empty", "pictures") and (pathlike or no_other_input or request.image_folder or name in asked):
            kinds[name] = "pictures" if Locator(folder, cells).share_found > 0.5 else kind
    roles = Roles(label, truth, id_column(table, kinds), checked=checked)
    if asked:
        roles.inputs = {name: _forced_kind(kinds[name], table.columns[name], request) for name in asked}
        reasons = {name: "not in --input" for name in kinds if name not in asked}
    else:
        reasons = _reasons_to_leave_out(table, kinds, label, ignored)
        roles.inputs = {name: kind for name, kind in kinds.items() if name not in reasons}
    _check_inputs(table, roles, reasons)
    doubtful: list[str] = []
    if request.inspect_values and "pictures" not in roles.inputs.values():
        labels = _training_labels(table, label, split)
        roles.inputs |= dict.fromkeys(unordered_columns(table, roles.inputs, labels), "categories")
        if not asked:
            leaks, doubtful = find_leaks(table, roles.inputs, labels)
            reasons |= dict.fromkeys(leaks, "giving the labels away")
            roles.inputs = {name: kind for name, kind in roles.inputs.items() if name not in reasons}
    roles.inputs = dict(sorted(roles.inputs.items(), key=lambda item: name_key(item[0])))
    used = [f"{kind} from {_names_with(roles.inputs, kind)}" for kind in dict.fromkeys(roles.inputs.values())]
    roles.notes.append(f"Labels from {label}; {'; '.join(used)}.")
    if reasons:
        roles.notes.append(f"Not used: {_format_reasons(reasons)}. Choose columns with --input.")
    if doubtful:
        roles.notes.append(
            f"Warning: nearly every label follows from {listed(doubtful)}. If the labels obey a rule, all is well. If "
            "those inputs were made from the labels or with them, they give the labels away: the accuracy will be "
            "near 100% and wrong labels will stay hidden. Then pass --ignore, or take the label out of the texts."
        )
    return roles


def _training_labels(table: Table, label: str, split: str | None) -> np.ndarray:
    """A number for each training row that surely has a label, and -1 for the others."""
    cells = table.original_labels or table.columns[label]
    keys = set(map(class_key, set(cells))) - {""}
    labels = numbered(cells, [""] if minus_one_is_class(keys) else ["", "-1", "-1.0"])
    if split:
        is_training = {cell: SPLITS.get(class_key(cell)) == "train" for cell in set(table.columns[split])}
        labels[[not is_training[cell] for cell in table.columns[split]]] = -1
    return labels


def picture_folder(table: Table, request: Request) -> Path:
    if request.image_folder is None:
        return table.path if table.path.is_dir() else table.path.parent
    if not (folder := Path(request.image_folder).expanduser()).is_dir():
        raise ValueError(f"--image-folder {folder} is not a folder.")
    return folder


def named_columns(table: Table, names: Sequence[str], flag: str) -> list[str]:
    """The columns that a flag names. A name with commas is a list of names, unless a column is called that."""
    names = [part for name in names for part in ([name] if table.find(name) else name.split(","))]
    return [column for name in names for column in table.all_named(name, flag)]


def chosen_columns(table: Table, request: Request) -> list[str]:
    """Those of ``--input`` and ``--ignore``, which cannot be the labels."""
    return named_columns(table, [*request.inputs, *request.ignore], "--input or --ignore")


def id_column(table: Table, kinds: dict[str, str]) -> str | None:
    """The first column of ids in which none repeats."""
    ids = [name for name, kind in kinds.items() if kind == "ids" and len(set(table.columns[name])) == len(table.lines)]
    return min(ids, key=lambda name: (name_key(name) != "id", "id" not in name_words(name)), default=None)


def label_candidates(table: Table, kinds: dict[str, str]) -> list[str]:
    """The columns whose values repeat as classes do."""

    def repeats(name: str) -> bool:
        cells = table.columns[name]
        whole = kinds[name] != "numbers" or not any(
            is_number(cell) and not class_key(cell).lstrip("-").isdigit() for cell in sample(cells)
        )
        return whole and 2 * len(set(cells) - {""}) <= len(cells) + 1

    return [name for name, kind in kinds.items() if kind not in ("empty", "pictures", "dates") and repeats(name)]


def likely_labels(table: Table, kinds: dict[str, str]) -> list[str]:
    """The columns with the best claim to hold the labels."""
    candidates = label_candidates(table, kinds)
    named = [name for name in table.find(*LABEL_NAMES) if name in candidates or kinds.get(name) in ("text", "ids")]
    containing_label = [name for name in candidates if name_words(name) & {"label", "labels"}]
    classes = [name for name in candidates if kinds[name] not in ("ids", "text")] or candidates
    return [name for name in table.find("label") if name in kinds] or named or containing_label or classes


def _label_column(table: Table, kinds: dict[str, str]) -> str:
    if len(found := likely_labels(table, kinds)) == 1:
        return found[0]
    if len(table.columns) == 1:
        raise ValueError(
            f"{table.path} has one column. It needs inputs and labels, separated by commas, semicolons or tabs."
        )
    raise ValueError(
        f"Cannot tell which column of {table.path} holds the labels. Pass --label with one of: "
        f"{listed(label_candidates(table, kinds) or table.columns, 40)}. If each is an annotator's, list them in "
        "--answers; if each is a class's, in --label."
    )


def _reasons_to_leave_out(table: Table, kinds: dict[str, str], label: str, ignored: list[str]) -> dict[str, str]:
    reasons = dict.fromkeys((name for name in ignored if name in kinds), "in --ignore")
    labels = sampled_keys(table.original_labels or table.columns[label])
    for name, kind in kinds.items():
        if name in reasons or kind == "pictures":
            continue
        if kind not in _TRAINABLE:
            reasons[name] = "one value or none" if kind == "empty" else kind
        elif is_another_label(name, kind, table.columns[name], label, labels):
            reasons[name] = "looks like labels"
    left = {name: kind for name, kind in kinds.items() if name not in reasons}
    if "pictures" in left.values():
        return reasons | {name: "beside the pictures" for name, kind in left.items() if kind != "pictures"}
    if any(left.get(name) == "text" for name in table.find("text")):
        texts = [name for name in table.find(*TEXT_NAMES) if left.get(name) == "text"]
        return reasons | {name: "beside the text" for name in left if name not in texts}
    return reasons


def _forced_kind(kind: str, cells: Sequence[str], request: Request) -> str:
    if kind in (*_TRAINABLE, "pictures"):
        return kind
    if request.inspect_values and has_codes(cells):
        return "categories"
    if all(is_number(cell) or is_missing(cell) for cell in sample(cells)):
        return "numbers"
    return "categories" if 2 * len(set(cells)) <= len(cells) else "text"


def _check_inputs(table: Table, roles: Roles, reasons: dict[str, str]) -> None:
    if not roles.inputs:
        found = f"Left out: {_format_reasons(reasons)}. Name one with --input" if reasons else "Add one"
        raise ValueError(
            f"{table.path} has no column of inputs beside the labels in {roles.label}. {found}; if it names "
            "pictures, give their folder with --image-folder."
        )
    if "pictures" in roles.inputs.values() and len(roles.inputs) > 1:
        raise ValueError(f"Pictures must be the only input. Pass --input with one of: {listed(roles.inputs)}.")


def _names_with(names: dict[str, str], value: str) -> str:
    return listed(name for name in names if names[name] == value)


def _format_reasons(reasons: dict[str, str]) -> str:
    return "; ".join(f"{_names_with(reasons, reason)} ({reason})" for reason in dict.fromkeys(reasons.values()))
