"""Tables with a row for each answer."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_noisy._spelling import ITEM_NAMES, WORKER_NAMES, name_key
from lightning_noisy.app.columns._answers import Found
from lightning_noisy.app.formats import LABEL_NAMES, Request, Table, kind_of, listed

RULE_WORDS = {"lf", "rule"}
ANSWER_NAMES = ("label", "answer", "annotation", "vote", "choice", *LABEL_NAMES)
# Only these always mean an annotator. A column called worker or coder may describe the subject of its row.
_ONLY_ANNOTATORS = ("annotator", "labeler", "labeller", "rater")


def in_rows(table: Table, request: Request, reserved: Sequence[str], worker: str | None) -> Found | None:
    """``worker`` is the annotators' column, if the user named it. ``None`` if the rows do not look like answers."""
    is_asked = worker is not None
    worker = worker or table.first_of((*WORKER_NAMES, "rule") if request.rules else WORKER_NAMES)
    if worker is None:
        return None
    label = table.named(request.label, "--label") if request.label else table.first_of(ANSWER_NAMES, reserved)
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
    rest = table.without([worker, label])
    form = f"a row for each answer, and one answer for each item ({worker}; {label})"
    return Found(rest, list(range(len(table.lines))), table.columns[worker], table.columns[label], form)


def item_columns(table: Table, free: list[str], workers: list[str], is_sure: bool) -> list[str]:
    """The columns that identify an item: an id, or else its inputs. Empty if no item has a second answer."""
    size = len(workers)
    kinds = {name: kind_of(name, table.columns[name]) for name in free}
    contents = [
        name for name in free if kinds[name] in ("text", "pictures") and 2 * table.columns[name].count("") < size
    ]

    def distinct(columns: list[str], *more: list[str]) -> int:
        return len(set(zip(*(table.columns[name] for name in columns), *more, strict=True)))

    named = [[name] for usual in ITEM_NAMES for name in table.find(usual) if name in free]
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
    """Merge each item's rows into one. A column that varies within items describes the answers, and is left out."""
    first: dict[tuple[str, ...], int] = {}
    keys = zip(*(table.columns[name] for name in item), strict=True)
    firsts = [first.setdefault(key, row) for row, key in enumerate(keys)]
    if (unnamed := first.get(("",) * len(item))) is not None:
        raise ValueError(f"{table.where(unnamed)}: the answer has no {item[0]}. Fill it in, or delete the line.")
    columns = {}
    varying = []
    repeats = len(firsts) - len(first)
    for name, values in table.columns.items():
        if name == worker or name in used:
            continue
        # A sheet may fill a cell on only one of an item's rows.
        filled = {first_row: cell for first_row, cell in zip(firsts[::-1], values[::-1], strict=True) if cell}
        differing = [row for row, first_row in enumerate(firsts) if values[row] not in ("", filled.get(first_row))]
        if differing and name_key(name) == "split":
            raise ValueError(f"{table.where(differing[0])}: this item is also in another split. Give it one.")
        if len(differing) > max(repeats / 50, 2):
            varying.append(name)
            continue
        if differing:
            table.notes.append(
                f"{name} differs within an item, as on line {table.lines[differing[0]]}; kept the first."
            )
        columns[name] = [filled.get(row, "") for row in first.values()]
    if not _is_input(table, item) and kind_of(item[0], columns[item[0]]) != "ids":
        columns = {f"{name} id" if name == item[0] else name: values for name, values in columns.items()}
    notes = list(table.notes)
    if varying:
        notes.append(f"Not used: {listed(varying)} (not the same for all of an item's answers).")
    items = replace(table, columns=columns, lines=[table.lines[row] for row in first.values()], notes=notes)
    places = {row: place for place, row in enumerate(first.values())}
    rules = name_key(worker) in RULE_WORDS
    return Found(items, [places[first_row] for first_row in firsts], table.columns[worker], cells, form, rules)
