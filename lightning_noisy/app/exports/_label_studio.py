"""Label Studio's exports. JSON has a record for each task; JSON-MIN, CSV and TSV have one for each annotation."""

from dataclasses import replace
from typing import Any

from lightning_noisy.app.columns import PLACES, item_columns, label_candidates, labels_by_cell, labels_in, parsed
from lightning_noisy.app.exports._export import Answer, Export, choose, regions
from lightning_noisy.app.formats import LABEL_NAMES, Request, Table, kind_of, listed, name_words

_FORM = "Label Studio's export"
_BOOKKEEPING = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement", "history")
_SCORES = {"score", "scores", "confidence", "prediction", "predictions", "predicted", "pred"}
_REGIONS = {"labels": "spans", "rectanglelabels": "boxes", "rectangle": "boxes", "polygonlabels": "polygons"}
_REGIONS |= {"polygon": "polygons", "brushlabels": "brush strokes", "keypointlabels": "points"}


def from_label_studio(table: Table, request: Request) -> Export | None:
    data = [name for name in table.columns if name.startswith("data.")]
    if data and (column := next((name for name in ("annotations", "completions") if table.has(name)), None)):
        return _of_tasks(table, column, data, request)
    return _of_annotations(table, request) if len(table.find("annotator", "annotation_id", "lead_time")) > 1 else None


def _of_tasks(table: Table, column: str, data: list[str], request: Request) -> Export | None:
    others = set()
    submitted: list[tuple[int, str, dict[str, list[str]]]] = []
    skipped = 0
    for row, cell in enumerate(table.columns[column]):
        annotations = parsed(cell or "[]")
        if not isinstance(annotations, list) or not all(
            isinstance(entry, dict) and "result" in entry for entry in annotations
        ):
            return None
        for place, annotation in enumerate(sorted(annotations, key=lambda entry: str(entry.get("created_at") or ""))):
            if annotation.get("was_cancelled") or annotation.get("skipped"):
                skipped += 1
                continue
            chosen: dict[str, list[str]] = {}
            for result in annotation["result"] or ():
                if (labels := labels_in(result.get("value", {}))) is None:
                    others.add(_REGIONS.get(kind := str(result.get("type")), kind))
                elif labels:
                    chosen[result.get("from_name") or "label"] = labels
            submitted.append((row, _worker(annotation.get("completed_by")) or f"annotation {place + 1}", chosen))
    questions = list(dict.fromkeys(name for _, _, chosen in submitted for name in chosen))
    if skipped:
        table.notes.append(f"Left out {skipped:,} skipped annotations.")
    export = Export(_FORM, table, [*table.find("id"), *_unscored(data)], prefix="data.")
    # --label may name a column that came with the tasks, and not a question.
    named = table.find(request.label, f"data.{request.label}") if request.label else []
    if named and choose([*questions, ""], request)[1]:
        export.question = named[0]
        export.answers = _answers(table.columns[named[0]])
        return export
    export.question, export.problem = choose(questions, request)
    export.answers = [Answer(row, worker, chosen.get(export.question, [])) for row, worker, chosen in submitted]
    _settle_empty(export, request)
    if others and not questions:
        export.problem = regions(others)
    return export


def _of_annotations(table: Table, request: Request) -> Export | None:
    """A row for each annotation. Which columns came with the tasks, and which are answers, has to be inferred."""
    if not table.find("lead_time", "created_at"):
        return None
    ids = table.find("id")
    workers, numbers = table.cells_or_blanks("annotator"), table.cells_or_blanks("annotation_id")
    data = _unscored([name for name in table.columns if name not in table.find(*_BOOKKEEPING)])
    taken = table.find(*request.truths.values(), *request.inputs, *request.ignore)
    free = [name for name in data if name not in (*ids, *taken, *table.find("split"))]
    # Choices among several are written as {"choices": [...]}, which a long text may be taken for.
    nested = {name: cell for name in free if (cell := _first_object(table.columns[name]))}
    drawn = {name: shape for name, cell in nested.items() if (shape := _shape(parsed(cell)))}
    kinds = {name: kind_of(name, table.columns[name]) for name in free if name not in nested}
    found = [name for name in label_candidates(table, kinds) if kinds[name] not in ("ids", "text")]
    found += [name for name, cell in nested.items() if labels_in(parsed(cell))]
    found = found or [name for name in table.find(*LABEL_NAMES) if name in kinds]
    found = found or [name for name in kinds if _paths(table.columns[name])]
    undone = [row for row, number in enumerate(numbers) if not number] if any(numbers) else []
    found = [name for name in found if not any(table.cells(name, undone))]
    data = [name for name in data if name not in nested and not (undone and name in found)]
    # Projects that were joined have the same task under several ids, or the same id for several tasks.
    given = [name for name in data if name not in (*found, *table.find(request.label or ""))]
    contents = [name for name in given if kind_of(name, table.columns[name]) in ("text", "pictures")]
    keys = item_columns(table, given, workers, True) or (ids and [*ids, *contents[:1]])
    items = list(zip(*map(table.columns.__getitem__, keys), strict=True) if keys else range(len(workers)))
    export = Export(_FORM, table, data, items=items)
    varying = [name for name in found if len(set(zip(items, table.columns[name], strict=True))) > len(set(items))]
    usual = [name for name in varying or found if name in table.find(*LABEL_NAMES, "choice", "choices", "sentiment")]
    if request.label:
        export.question = table.named(request.label, "--label")
    elif drawn and not varying and not usual:
        export.problem = regions(drawn.values())
    else:
        export.question, export.problem = choose(usual if len(usual) == 1 else varying or found, request)
        if not export.problem and (rest := [name for name in found if name != export.question]):
            table.notes.append(f"If the annotators chose {listed(rest)} and not {export.question}, pass --label.")
    if export.question in drawn:
        export.problem = regions([drawn[export.question]])
    elif table.has(export.question):
        cells = table.columns[export.question]
        labels_of = labels_by_cell(cells) | _paths(cells)
        # An empty cell is an answer only in an annotation, and in a column that did not come with the tasks.
        is_asked = not any(table.cells(export.question, undone))
        submitted = numbers if any(numbers) else workers
        export.answers = [
            Answer(row, workers[row], labels_of[cell] or [])
            for row, cell in enumerate(cells)
            if labels_of[cell] or (is_asked and submitted[row] and not cell)
        ]
        _settle_empty(export, request)
    if len({(items[answer.row], answer.worker) for answer in export.answers}) < len(export.answers):
        # A task's newest annotation is written first.
        export.answers.sort(key=lambda answer: numbers[answer.row].removesuffix(".0").zfill(20))
    export.data = [name for name in export.data if name != export.question]
    return export


def _answers(cells: list[str]) -> list[Answer]:
    labels_of = labels_by_cell(cells)
    return [Answer(row, "", labels) for row, cell in enumerate(cells) if (labels := labels_of[cell])]


def _settle_empty(export: Export, request: Request) -> None:
    """An annotation that was submitted with nothing ticked says that no choice applies."""
    names = {label for answer in export.answers for label in answer.labels}
    if not names or not (count := sum(not answer.labels for answer in export.answers)):
        return
    if len(names) == 1:
        meaning = f"not {min(names)}"
        export.answers = [answer._replace(labels=answer.labels or [meaning]) for answer in export.answers]
    elif export.several or request.label_separator not in (None, "none"):
        meaning = "none of the classes"
    else:
        meaning = (
            "no label, as no annotation has two choices. If they mean that none applies, pass --label-separator ';'"
        )
        export.answers = [answer for answer in export.answers if answer.labels]
    export.table.notes.append(f"Took {count:,} annotations with nothing chosen for {meaning}.")


def _paths(cells: list[str]) -> dict[str, list[str] | None]:
    """One nested choice is written as a bare list, from the top down. In lists of labels, any may come first."""
    lists = {cell: value for cell in set(cells) if cell[:2] == '["' and isinstance(value := parsed(cell), list)}
    tops = {str(path[0]) for path in lists.values()}
    if any(str(part) in tops for path in lists.values() for part in path[1:]):
        return {}
    return {cell: labels_in({"taxonomy": [path]}) for cell, path in lists.items()}


def with_choices_rejoined(table: Table) -> Table:
    """JSON has one choice as a string and several as an object, which was read as a column ``name.choices``."""
    columns = dict(table.columns)
    for name in [name for name in columns if name.endswith(".choices") and not name.startswith(("data.", "Answer."))]:
        if not any(cell.startswith("[") for cell in columns[name]):
            continue
        question = name.removesuffix(".choices")
        lists = columns.pop(name)
        bare = columns.get(question, [""] * len(lists))
        columns[question] = [
            f'{{"choices": {many}}}' if many[:1] == "[" else many or one for many, one in zip(lists, bare, strict=True)
        ]
    return table if columns.keys() == table.columns.keys() else replace(table, columns=columns)


def _first_object(cells: list[str]) -> str | None:
    return next((cell for cell in cells if cell.startswith(('{"', '[{"')) and parsed(cell) != cell), None)


def _shape(value: Any) -> str | None:
    if not (first := value[0] if isinstance(value, list) else value).keys() & PLACES:
        return None
    return next((_REGIONS[key] for key in first if key in _REGIONS), "regions")


def _worker(user: Any) -> str:
    return str((user.get("email") or user.get("id") if isinstance(user, dict) else user) or "")


def _unscored(names: list[str]) -> list[str]:
    return [name for name in names if not name_words(name) & _SCORES]
