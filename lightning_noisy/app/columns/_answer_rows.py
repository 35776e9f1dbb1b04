"""Tables with a row for each answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_noisy._spelling import ITEM_NAMES, WORKER_NAMES, name_key
from lightning_noisy.app.formats import LABEL_NAMES, Request, Table, kind_of, listed

RULE_WORDS = {"lf", "rule"}
ANSWER_NAMES = ("label", "answer", "annotation", "vote", "choice", *LABEL_NAMES)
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


def in_rows(table: Table, request: Request, reserved: Sequence[str], worker: str | None) -> Found | None:
    """Unless the annotators' column was named, ``None`` if the rows do not look like answers."""
    is_asked, worker = worker is not None, worker or first_of(table, (*WORKER_NAMES, *["rule"] * request.rules))
    if worker is None:
        return None
    label = table.named(request.label, "--label") if request.label else first_of(table, ANSWER_NAMES, reserved)
    if label is None or label == worker:
        if is_asked:
            raise ValueError(f"--answers {worker} names who answered. Name the column of the answers with --label.")
        return None
    free = [name for name in table.columns if name not in (worker, label)]
    is_sure = is_asked or name_key(worker).startswith(_ONLY_ANNOTATORS)
    if item := item_columns(table, free, table.columns[worker], is_sure):
        form = f"a row for each answer ({listed(item, 3)}; {worker}; {label})"
        return collapsed(table, item, worker, table.columns[label], [label], form)
    if not is_sure or len(set(table.columns[worker])) < 2:
        return None
    rest = replace(table, columns={name: table.columns[name] for name in free})
    form = f"a row for each answer, and one answer for each item ({worker}; {label})"
    return Found(rest, list(range(len(table.lines))), table.columns[worker], table.columns[label], form)


def item_columns(table: Table, free: list[str], workers: list[str], is_sure: bool) -> list[str]:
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
            # Ids may start again in each batch.
            both = [*dict.fromkeys(columns + contents)]
            return both if 1.25 * items < distinct(both) < distinct(both, workers) / 1.05 else columns
        # Another id may be that of a group of items, such as a patient's or a document's.
        inputs = contents or [name for name in free if kinds[name] in ("numbers", "categories")]
        steady = sum(distinct([*columns, name]) <= 1.02 * items + 2 for name in inputs)
        if pairs > 1.05 * items and steady >= len(inputs) / (1 if contents else 2):
            return columns
    return []


def _is_input(table: Table, columns: list[str]) -> bool:
    return len(columns) > 1 or kind_of(columns[0], table.columns[columns[0]]) in ("pictures", "text")


def collapsed(table: Table, item: list[str], worker: str, cells: list[str], used: list[str], form: str) -> Found:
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
        if len(differing) > max(repeats / 50, 2):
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
    items = replace(table, columns=columns, lines=[table.lines[row] for row in first.values()], notes=notes)
    places = {row: place for place, row in enumerate(first.values())}
    rules = name_key(worker) in RULE_WORDS
    return Found(items, [places[leader] for leader in leaders], table.columns[worker], cells, form, rules)


def first_of(table: Table, names: Sequence[str], but: Sequence[str] = ()) -> str | None:
    return next((column for name in names if name for column in table.find(name) if column not in but), None)
