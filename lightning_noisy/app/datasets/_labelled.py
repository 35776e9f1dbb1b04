"""A table or a folder of class folders, as a dataset."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from lightning_noisy._memory import check_memory
from lightning_noisy._spelling import SPLITS, class_key
from lightning_noisy.app.columns import (
    ANSWER_NAMES,
    IN_LISTS,
    MAJORITY,
    Classes,
    Roles,
    TableAnswers,
    asked_class_columns,
    choose_roles,
    find_class_columns,
    find_label_separator,
    parsed,
    picture_folder,
    settle_minus_one,
    unwrap_lists,
    with_one_label_column,
)
from lightning_noisy.app.datasets._answer_tables import find_answers
from lightning_noisy.app.datasets._source import Origin, Rows, Source, check_class_count, check_classes, limit_rows
from lightning_noisy.app.exports import (
    Export,
    are_renamed,
    as_exported,
    export_at,
    export_in_table,
    keep_copies_together,
    with_choices_rejoined,
)
from lightning_noisy.app.formats import Request, Table, kind_of, list_folder, listed, read_table, sample, tables_in
from lightning_noisy.app.models import fit_features, make_features, parse_inputs
from lightning_noisy.audit import ORIGINAL, REASON, record_columns

# For each class of each row, a fit and its audit hold a few numbers.
_BYTES_PER_TAG = 16


def read_labelled_table(path: Path, request: Request) -> Source:
    if export := export_at(path, request):
        return _of_export(export, request)
    asked = [name for name in (request.label, request.true_label, *request.inputs, *request.ignore) if name]
    asked += request.label.split(",") if request.label else []
    return source_of_table(read_table(path, [*asked, *request.checked.values()], request.encoding), request)


def source_of_table(table: Table, request: Request) -> Source:
    names = list(table.columns)
    table = _without_record(table, request)
    rejoined = with_choices_rejoined(table)
    if export := export_in_table(rejoined, request):
        return _of_export(export, request)
    source = _of_plain_table(rejoined, request)
    origin = source.origin
    if origin and rejoined is table and len(origin.table.lines) == len(table.lines):
        origin.stored_in, origin.names = _label_columns(table, source, request), names
        origin.table = replace(origin.table, columns={origin.label: origin.table.columns[origin.label]})
    return source


def _without_record(table: Table, request: Request) -> Table:
    """A cleaned table's original labels and reasons are neither labels nor inputs, unless they are asked for."""
    found = record_columns(table.columns)
    if not any(name.startswith(REASON) for name in found):
        return table
    asked = [request.label or "", *request.truths.values(), *request.inputs, *request.ignore, *request.answers]
    asked = table.find(*(part for name in asked for part in name.split(",")))
    if unused := [name for name in found if name not in asked]:
        table.notes.append(f"Not used: {listed(unused)} (the record of an earlier cleaning).")
    return replace(table.without(unused), original_labels=table.columns[ORIGINAL] if ORIGINAL in unused else [])


def _label_columns(table: Table, source: Source, request: Request) -> list[str]:
    """The labels' column, or that of each class. Several answers about a row leave none."""
    assert source.origin is not None
    if source.origin.label in table.columns:
        return [source.origin.label]
    used = [name for name in table.columns if name not in source.origin.table.columns]
    if source.annotations is None:
        return used
    # Beside the column that says who answered, one holds each row's only answer.
    answers = [name for name in table.find(request.label or "", *ANSWER_NAMES) if name in used]
    return answers if len(used) == 2 and len(answers) == 1 and source.annotations.answers.counts.max() == 1 else []


def _of_export(export: Export, request: Request) -> Source:
    asked = list(request.answers)
    export = export.separated(request.label_separator)
    table, request = export.inputs(request)
    if asked not in ([], ["auto"], ["none"]) and (len(asked) > 1 or not export.table.find(asked[0])):
        return _of_plain_table(table, request)
    if asked == ["none"]:
        export, table = export.by_answer(table)
    elif not export.several:
        found = export.found(replace(table, notes=list(table.notes)))
        is_crowd = len(set(zip(found.rows, found.workers, strict=True))) > len(set(found.rows))
        if is_crowd or (asked and len(set(found.workers)) > 1 and not request.positive):
            return _with_answers(TableAnswers(found, replace(request, label_separator="none")), request)
    table, request = export.with_labels(table, request)
    return _of_plain_table(table, replace(request, answers=["none"]))


def _of_plain_table(table: Table, request: Request) -> Source:
    if columns := asked_class_columns(table, request):
        table, request = with_one_label_column(table, columns, request)
    split = _split_column(table, request)
    reserved = [split or "", *table.find(*request.truths.values())]
    if found := find_answers(table, request, reserved):
        return _with_answers(TableAnswers(found, request), request)
    if request.rules:
        raise ValueError(
            f"--rules is given, and {table.path} has no columns named like lf_1 or rule_1. List them in --answers."
        )
    if columns := find_class_columns(table, request, reserved):
        table, request = with_one_label_column(table, columns, request)
    roles = choose_roles(table, request, split)
    contents = [table.columns[name] for name, kind in roles.inputs.items() if kind in ("text", "pictures")]
    if (
        list(request.answers) == ["auto"]
        and contents
        and len(set(zip(*contents, strict=True))) < 0.6 * len(table.lines)
    ):
        roles.notes.append(
            "Most inputs occur on several lines. If those are several annotators' answers, pass --answers with the "
            "column that says who answered."
        )
    separator = request.label_separator
    others = [*filter(None, [roles.true_label]), *roles.checked.values()]
    if separator is None:
        cells = table.columns[roles.label]
        # Beside Label Studio's {"choices": [...]}, any other cell is one label.
        written = [] if any(cell[:2] == '{"' for cell in cells) else [cell for cell in cells if parsed(cell) == cell]
        separator = find_label_separator(written, f"Column {roles.label} of {table.path}")
        separator = separator or (IN_LISTS if unwrap_lists(table, roles.label, others) else None)
    if separator is None and not request.positive and not request.literal:
        inputs = roles.inputs if request.inspect_values else {}
        settle_minus_one(table, roles.label, others, _split_rows(table, split), inputs)
    return _source(table, roles, split, None if separator == "none" else separator, request)


def _with_answers(answers: TableAnswers, request: Request) -> Source:
    table = answers.table
    request = replace(request, label=MAJORITY)
    if all(kind_of(name, cells) == "ids" for name, cells in table.columns.items() if name != MAJORITY):
        raise ValueError(
            f"{table.path} has answers, but no inputs to train on. Run on a table of the items with their texts, "
            f"pictures or features, and add --answers {table.path}. For a consensus alone, use aggregate_labels."
        )
    split = _split_column(table, request)
    roles = choose_roles(table, request, split)
    roles.notes[:0] = answers.notes
    return _source(table, roles, split, None, request, answers)


def read_class_folders(root: Path, request: Request) -> Source:
    if export := export_at(root, request):
        return _of_export(export, request)
    if request.label or request.truths or request.inputs or request.ignore:
        raise ValueError(
            f"{root} is a folder, so it has no columns to name with --label and the like.{tables_in(root)}"
        )
    table = list_folder(root, request.encoding)
    if len(found := set(table.columns["label"]) - {""}) < 2:
        has = f"only {listed(found)}" if found else "none"
        raise ValueError(f"{root} needs a folder for each of two or more classes, and has {has}.{tables_in(root)}")
    table, separator = (table, None) if request.literal else as_exported(table, request)
    inputs = {"text": "text"} if "text" in table.columns else {"path": "pictures"}
    note = f"Labels from the names of the folders; {'text' if 'text' in inputs else 'pictures'} from their files."
    return _source(table, Roles("label", None, "path", inputs, [note]), "split", separator, request)


def _source(
    table: Table,
    roles: Roles,
    split: str | None,
    separator: str | None,
    request: Request,
    answers: TableAnswers | None = None,
) -> Source:
    for name, kind in roles.inputs.items():
        if kind == "pictures" and not request.literal and are_renamed(table.columns[name]):
            split = keep_copies_together(table, name, roles.label, split)
    label, truth = roles.label, roles.true_label
    groups = _split_rows(table, split)
    where = str(table.path) if table.path.is_dir() else f"Column {label!r}"
    if request.positive:
        table.columns[label] = [cell or f"not {request.positive}" for cell in table.columns[label]]
    written = answers.cells(groups["train"]) if answers else table.cells(label, groups["train"])
    classes = Classes(written, separator, request.inspect_values)
    check_class_count(classes.names, where)
    if separator:
        size, used = len(table.lines), min(len(table.lines), request.limit or len(table.lines))
        what = f"The {len(classes.names):,} classes of {size:,} rows with several labels each"
        check_memory(len(classes.names) * (2 * size + _BYTES_PER_TAG * used), what, "Keep fewer, or pass --limit.")
    everything = classes.encode(table.cells(label, groups["train"]), where)
    kept = limit_rows(everything, request.limit)
    check_classes(classes.names, everything[kept], where)
    train = [groups["train"][row] for row in kept.tolist()]
    annotations = None if answers is None else answers.numbered(train, classes)
    if answers and annotations and annotations.rules and not answers.rules:
        roles.notes.append("Each gives only one class, so they were taken for labelling rules.")
    truths = {row: table.columns[truth or label][row] or table.columns[label][row] for row in groups["test"]}
    test = [row for row, cell in truths.items() if cell]
    validation = [row for row in groups["validation"] if table.columns[label][row]]
    validation_labels = classes.encode(table.cells(label, validation), where)
    test_labels = classes.encode([truths[row] for row in test], f"Column {truth!r}" if truth else where)
    true_labels = classes.encode(table.cells(truth, train), f"Column {truth!r}") if truth else None

    inputs = parse_inputs(table, roles.inputs, train + validation + test, request)
    features = fit_features(inputs, len(train), request)
    values = make_features(inputs, features, request)
    end = len(train) + len(validation)
    parts = values[: len(train)], values[len(train) : end], values[end:]
    ids = inputs.picture_column or roles.id
    several = [f"Cells hold several labels, separated by {separator!r}."] * bool(separator)
    return Source(
        Rows(parts[0], everything[kept] if annotations is None else annotations.answers.majority.clone()),
        classes.names,
        kept.new_tensor(train),
        lines=[table.lines[row] for row in train],
        ids=[str(table.columns[ids][row]) for row in train] if ids else None,
        true_labels=true_labels,
        validation=Rows(parts[1], validation_labels) if validation else None,
        test=Rows(parts[2], test_labels) if test else None,
        features=features,
        digest=inputs.digest(end),
        show=inputs.show,
        content=inputs.content,
        checked={
            role: classes.encode(table.cells(name, train), f"Column {name!r}") for role, name in roles.checked.items()
        },
        annotations=annotations,
        origin=Origin(table, label, separator, inputs.picture_column or "", picture_folder(table, request)),
        notes=[*roles.notes, *several, *table.notes, *classes.notes],
    )


def _split_column(table: Table, request: Request) -> str | None:
    """The column called split, or one that holds the names of splits: nothing else, or mostly several of them."""
    if found := table.find("split"):
        return found[0]
    for name, cells in table.columns.items():
        names = Counter(SPLITS.get(cell.lower()) for cell in sample(cells))
        others = names.pop(None, 0)
        is_split = (len(names) > 1 and others < names.total()) or all(cell.lower() in SPLITS for cell in cells)
        if is_split and name not in table.find(request.label or "label"):
            return name
    return None


def _split_rows(table: Table, column: str | None) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {"train": [], "validation": [], "test": []}
    cells = table.columns[column] if column else ["train"] * len(table.lines)
    meanings = {cell: SPLITS.get(class_key(cell)) for cell in set(cells)}
    for row, cell in enumerate(cells):
        if (name := meanings[cell]) is None:
            raise ValueError(
                f"{table.where(row)}: the split is {cell!r}. Use train, val or test; "
                "if this is the last line, the file may be truncated."
            )
        groups[name].append(row)
    return groups
