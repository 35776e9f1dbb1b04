"""Finding several annotators' answers in a table: a row for each answer, a column for each annotator, or MTurk's."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from lightning_noisy._spelling import ITEM_NAMES, WORKER_NAMES, class_key, name_key
from lightning_noisy.data._cells import name_words
from lightning_noisy.data._columns import named_columns
from lightning_noisy.data._header import LABEL_NAMES, PATH_NAMES
from lightning_noisy.data._kinds import kind_of
from lightning_noisy.data._source import Request, check_readable
from lightning_noisy.data._table import Table, listed, read_table

_ANNOTATOR_WORDS = {*WORKER_NAMES, "annotation", "ann", "judge", "vote", "reviewer", "turker"}
_RULE_WORDS = {"lf", "rule"}
_ANSWER_NAMES = ("label", "answer", "annotation", "vote", "choice", *LABEL_NAMES)
# A worker or a coder may be what a row is about.
_ONLY_ANNOTATORS = ("annotator", "labeler", "labeller", "rater")


@dataclass
class Found:
    """A table with a row for each item, and for each answer its row there, its annotator and its cell."""

    table: Table
    rows: list[int]
    workers: list[str]
    cells: list[str]
    form: str
    rules: bool = False


def find_answers(table: Table, request: Request, reserved: Sequence[str]) -> Found | None:
    """``reserved`` are the columns of the split and of true or checked labels."""
    asked = list(request.answers)
    if not asked or asked == ["none"]:
        return None
    if asked == ["auto"]:
        found = _mturk(table, request) or _long(table, request, reserved, None)
        return found or _wide(table, _annotator_columns(table, request, reserved))
    if len(asked) == 1 and not table.find(asked[0]) and Path(asked[0]).suffix:
        return _joined(table, Path(asked[0]).expanduser(), request)
    columns = named_columns(table, asked, "--answers")
    return _long(table, request, reserved, columns[0]) if len(columns) == 1 else _wide(table, columns)


def _wide(table: Table, columns: list[str]) -> Found | None:
    if not columns:
        return None
    answers = [(row, name, cell) for name in columns for row, cell in enumerate(table.columns[name]) if cell]
    if not answers:
        raise ValueError(f"The columns {listed(columns)} of {table.path} are empty. Name others with --answers.")
    rest = replace(table, columns={name: cells for name, cells in table.columns.items() if name not in columns})
    rules = all(name_words(name) & _RULE_WORDS for name in columns)
    rows, workers, cells = map(list, zip(*answers, strict=True))
    return Found(rest, rows, workers, cells, f"a column for each ({listed(columns, 4)})", rules)


def _annotator_columns(table: Table, request: Request, reserved: Sequence[str]) -> list[str]:
    """By their names; or, if no column is named as labels are, all that could be, if they share words and agree."""
    if request.label:
        return []
    left_out = {*reserved, *named_columns(table, [*request.inputs, *request.ignore], "--input or --ignore")}
    kinds = {name: kind_of(name, cells) for name, cells in table.columns.items() if name not in left_out}
    values = {
        name: set(map(class_key, distinct)) - {""}
        for name, kind in kinds.items()
        if kind in ("categories", "numbers", "empty") or name_words(name) & _ANNOTATOR_WORDS
        if 2 * len(distinct := set(table.columns[name])) <= len(table.lines) + 2
    }
    named = [name for name in values if name_words(name) & _RULE_WORDS]
    if len(named) < 2:
        named = [name for name in values if name_words(name) & _ANNOTATOR_WORDS]
        others = Counter(value for name in named for value in values[name])
        named = [name for name in named if 2 * sum(others[value] > 1 for value in values[name]) >= len(values[name])]
    if labels := [name for name in table.find(*LABEL_NAMES) if name not in left_out]:
        if len(named) > 1:
            table.notes.append(
                f"{listed(named, 4)} look like annotators. To learn from them and not from {labels[0]}, list them in "
                "--answers."
            )
        return []
    if len(named) > 1:
        return named
    # Columns of 0 and 1, or of yes and no, are as likely to be tags or features.
    words = [name for name in values if kinds[name] == "categories"]
    if len(words) < 2 or set().union(*(values[name] for name in words)) & {"0", "yes", "y", "true", "t"}:
        return []
    return words if len(words) < len(kinds) and _agree(table, words) else []


def _agree(table: Table, columns: list[str]) -> bool:
    """Whether every column agrees with the others beyond chance."""
    keys = {name: [class_key(cell) for cell in table.columns[name][:2000]] for name in columns[:20]}
    surplus, total = Counter[str](), Counter[str]()
    for first, second in combinations(keys, 2):
        pairs = [pair for pair in zip(keys[first], keys[second], strict=True) if all(pair)]
        ours, theirs = Counter(pair[0] for pair in pairs), Counter(pair[1] for pair in pairs)
        chance = sum(count * theirs[value] for value, count in ours.items()) / max(len(pairs), 1)
        for name in (first, second):
            surplus[name] += sum(a == b for a, b in pairs) - round(chance)
            total[name] += len(pairs) * bool(chance)
    return all(total[name] for name in keys) and surplus.total() > 0.1 * total.total()


def _long(table: Table, request: Request, reserved: Sequence[str], worker: str | None) -> Found | None:
    """Unless the annotators' column was named, ``None`` if the rows do not look like answers."""
    is_asked, worker = worker is not None, worker or _first(table, (*WORKER_NAMES, *["rule"] * request.rules))
    if worker is None:
        return None
    label = table.named(request.label, "--label") if request.label else _first(table, _ANSWER_NAMES, reserved)
    if label is None or label == worker:
        if is_asked:
            raise ValueError(f"--answers {worker} names who answered. Name the column of the answers with --label.")
        return None
    free = [name for name in table.columns if name not in (worker, label)]
    is_sure = is_asked or name_key(worker).startswith(_ONLY_ANNOTATORS)
    if item := _item_columns(table, free, table.columns[worker], is_sure):
        form = f"a row for each answer ({listed(item, 3)}; {worker}; {label})"
        return _collapsed(table, item, worker, table.columns[label], [label], form)
    if not is_sure or len(set(table.columns[worker])) < 2:
        return None
    rest = replace(table, columns={name: table.columns[name] for name in free})
    form = f"a row for each answer, and one answer for each item ({worker}; {label})"
    return Found(rest, list(range(len(table.lines))), table.columns[worker], table.columns[label], form)


def _item_columns(table: Table, free: list[str], workers: list[str], is_sure: bool) -> list[str]:
    """What the rows of one item have in common: an id, or else their inputs. None if no item has a second answer."""
    size, kinds = len(workers), {name: kind_of(name, table.columns[name]) for name in free}
    contents = [
        name for name in free if kinds[name] in ("text", "pictures") and 2 * table.columns[name].count("") < size
    ]

    def distinct(columns: list[str], *more: list[str]) -> int:
        return len(set(zip(*(table.columns[name] for name in columns), *more, strict=True)))

    named = [[name] for own in ITEM_NAMES for name in table.find(own) if name in free]
    for columns in filter(None, [*named, *([name] for name in free if kinds[name] == "ids"), contents, free]):
        items, pairs = distinct(columns), distinct(columns, workers)
        # An item has several annotators, who seldom answer it twice.
        if pairs == items or pairs < (0.5 if is_sure or columns in named else 0.9) * size:
            continue
        if columns in named:
            return columns
        # Another id may be that of a group of items, such as a patient's or a document's.
        inputs = contents or [name for name in free if kinds[name] in ("numbers", "categories")]
        steady = sum(distinct([*columns, name]) <= 1.02 * items for name in inputs)
        if pairs > 1.05 * items and steady >= len(inputs) / (1 if contents else 2):
            return columns
    return []


def _is_input(table: Table, columns: list[str]) -> bool:
    return len(columns) > 1 or kind_of(columns[0], table.columns[columns[0]]) in ("pictures", "text")


def _collapsed(table: Table, item: list[str], worker: str, cells: list[str], used: list[str], form: str) -> Found:
    """Keeps the columns that are the same in nearly all of an item's rows. The others are about the answers."""
    first: dict[tuple[str, ...], int] = {}
    keys = zip(*(table.columns[name] for name in item), strict=True)
    leaders = [first.setdefault(key, row) for row, key in enumerate(keys)]
    if (unnamed := first.get(("",) * len(item))) is not None:
        raise ValueError(f"{table.where(unnamed)}: the answer has no {item[0]}. Fill it in, or delete the line.")
    columns, varying, repeats = {}, [], len(leaders) - len(first)
    for name, own in table.columns.items():
        if name == worker or name in used:
            continue
        # A sheet may fill a cell on only one of an item's rows.
        value = {leader: cell for leader, cell in zip(leaders[::-1], own[::-1], strict=True) if cell}
        differing = [row for row, leader in enumerate(leaders) if own[row] and own[row] != value[leader]]
        if differing and name_key(name) == "split":
            raise ValueError(f"{table.where(differing[0])}: this item is also in another split. Give it one.")
        if 50 * len(differing) > repeats:
            varying.append(name)
            continue
        if differing:
            table.notes.append(
                f"{name} differs within an item, as on line {table.lines[differing[0]]}; kept the first."
            )
        columns[name] = [value.get(row, "") for row in first.values()]
    if not _is_input(table, item) and kind_of(item[0], columns[item[0]]) != "ids":
        columns = {f"{name} id" if name == item[0] else name: own for name, own in columns.items()}
    notes = [
        *table.notes,
        *[f"Not used: {listed(varying)} (not the same for all of an item's answers)."] * bool(varying),
    ]
    items = Table(table.path, columns, [table.lines[row] for row in first.values()], notes, table.separator)
    places = {row: place for place, row in enumerate(first.values())}
    rules = name_key(worker) in _RULE_WORDS
    return Found(items, [places[leader] for leader in leaders], table.columns[worker], cells, form, rules)


def _mturk(table: Table, request: Request) -> Found | None:
    item, worker = _first(table, ["hitid"]), _first(table, ["workerid"])
    fields = [name for name in table.columns if name.lower().startswith("answer.")]
    if item is None or worker is None or not fields:
        return None
    if request.label:
        cells = table.columns[(table.find(f"Answer.{request.label}") or [table.named(request.label, "--label")])[0]]
    else:
        cells = _mturk_answers(table, fields)
    status = table.columns.get(_first(table, ["assignmentstatus"]) or "", [""] * len(cells))
    cells = [
        "" if own.lower() == "rejected" else _from_json(cell, table, row)
        for row, (cell, own) in enumerate(zip(cells, status, strict=True))
    ]
    rejected = sum(own.lower() == "rejected" for own in status)
    notes = [*table.notes, *[f"Left out {rejected:,} rejected assignments."] * bool(rejected)]
    inputs = {name[6:]: own for name, own in table.columns.items() if name.lower().startswith("input.")}
    kept = {name: own for name, own in table.columns.items() if name in (item, worker) or name_key(name) == "split"}
    return _collapsed(replace(table, columns=inputs | kept, notes=notes), [item], worker, cells, [], "MTurk's results")


def _mturk_answers(table: Table, fields: list[str]) -> list[str]:
    """The one field that is a choice; or, for radio buttons, the field that is true."""
    ticks = [name for name in fields if {cell.lower() for cell in set(table.columns[name])} <= {"true", "false", ""}]
    ticked = [[name for name in ticks if table.columns[name][row].lower() == "true"] for row in range(len(table.lines))]
    choices = [name for name in fields if name not in ticks and 2 * len(set(table.columns[name])) <= len(table.lines)]
    choices = [name for name in choices if 2 * table.columns[name].count("") < len(table.lines)] or choices
    if len(fields) == 1 or len(choices) == 1:
        return table.columns[(choices or fields)[0]]
    if len(ticks) > 1 and not choices and max(map(len, ticked)) == 1:
        return [own[0].removesuffix(".on").rsplit(".", 1)[-1] if own else "" for own in ticked]
    raise ValueError(
        f"{table.path} has several answers for each assignment. Pass --label with one of: {listed(fields)}."
    )


def _from_json(cell: str, table: Table, row: int) -> str:
    """Crowd forms may write an answer as ``[{"sentiment": {"label": "Positive"}}]``."""
    if not cell.startswith(("[{", '{"')):
        return cell

    def leaves(value: Any, key: str) -> list[str]:
        if isinstance(value, dict):
            return [leaf for name, own in value.items() for leaf in leaves(own, key if name == "on" else name)]
        if isinstance(value, list):
            return [leaf for own in value for leaf in leaves(own, key)]
        return [key] if value is True else [] if value in (False, None, "") else [str(value)]

    try:
        (answer,) = leaves(json.loads(cell), "") or [""]
    except ValueError:
        raise ValueError(
            f"{table.where(row)}: the answer {cell:.80} is not one choice. Put that in a column."
        ) from None
    return answer


def _joined(table: Table, path: Path, request: Request) -> Found:
    """A file of answers in any of the forms, whose items are named as in a column of the table."""
    check_readable(path)
    own = read_table(path, [*ITEM_NAMES, *WORKER_NAMES], request.encoding)
    worker, label = _first(own, (*WORKER_NAMES, "rule")), _first(own, [request.label or "", *_ANSWER_NAMES])
    found = _mturk(own, request)
    unique = [name for name, cells in table.columns.items() if len(set(cells)) == len(cells)]
    theirs = (own if found is None else found.table).columns
    shared = [(name, other) for other in theirs for name in table.find(other) if name in unique and other != label]
    item, ids = _first(own, (*ITEM_NAMES, "id")), _first(table, ("id", *ITEM_NAMES, *PATH_NAMES))
    if not shared and (item is None or ids not in unique):
        raise ValueError(
            f"Cannot tell which row of {table.path} each answer in {path} is about. Give both a column called id, "
            "which does not repeat in the first."
        )
    name, other = shared[0] if shared else (ids or "", item or "")
    if found is None and worker is not None and label is not None:
        form = f"a row for each answer ({other}; {worker}; {label})"
        found = Found(own, list(range(len(own.lines))), own.columns[worker], own.columns[label], form, worker == "rule")
    found = found or _wide(own, [column for column in own.columns if column != other and not table.find(column)])
    if found is None:
        raise ValueError(f"{path} has no answers. It needs the columns worker and label, or one for each annotator.")
    places, keys = {cell: row for row, cell in enumerate(table.columns[name])}, theirs[other]
    if unknown := [row for row in found.rows if keys[row] not in places]:
        raise ValueError(
            f"{found.table.where(unknown[0])}: {other} {keys[unknown[0]]!r} is not in the column {name} of "
            f"{table.path}, like that of {len(unknown):,} answers in all. Correct them, or delete those lines."
        )
    table.notes += found.table.notes
    return replace(
        found, table=table, rows=[places[keys[row]] for row in found.rows], form=f"{path.name}, {found.form}"
    )


def _first(table: Table, names: Sequence[str], but: Sequence[str] = ()) -> str | None:
    return next((column for name in names if name for column in table.find(name) if column not in but), None)
