"""doccano's exports: CSV, JSON, JSON Lines and fastText, in a file for each annotator."""

import csv
import io
import re
from pathlib import Path

from lightning_noisy._spelling import SPLITS, WORKER_NAMES
from lightning_noisy.app.columns import find_label_separator, labels_by_cell, parsed
from lightning_noisy.app.exports._export import Answer, Export, regions
from lightning_noisy.app.formats import Request, Table, read_table, read_text, stacked

_FORM = "doccano's export"
_CONTENTS = ("text", "data", "filename")
_REGIONS = {"entities": "spans", "relations": "spans", "bbox": "boxes", "segmentation": "polygons"}
# A label that is followed by a tab or a comma is a table's cell, and not fastText's.
_FASTTEXT = re.compile(r'^"?__label__[^\s,;]+ (?![,;])', re.MULTILINE)
_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def from_doccano(table: Table, request: Request, is_sure: bool = False) -> Export | None:
    contents = [name for name in _CONTENTS if table.has(name)]
    labels = [name for name in ("label", "cats", *_REGIONS) if table.has(name)]
    if not (table.has("id") and contents and labels and (is_sure or table.has("Comments") or contents == ["data"])):
        return None
    question = table.named(request.label, "--label") if request.label else labels[0]
    data = [name for name in table.columns if name not in ("Comments", question, *labels)]
    cells = table.columns[question]
    labels_of = labels_by_cell(cells)
    if question in _REGIONS or None in labels_of.values():
        return Export(_FORM, table, data, problem=regions([_REGIONS.get(question, "spans")]))
    is_bare = all(parsed(cell) == cell for cell in labels_of)
    # Other tables may have these columns too. doccano never writes -1, and joins labels only with #.
    is_foreign = (
        is_bare
        and not request.label_separator
        and ("-1" in labels_of or find_label_separator([c for c in cells if "#" not in c], str(table.path)))
    )
    if not is_sure and (is_foreign or table.find(*WORKER_NAMES) or len(set(table.columns["id"])) < len(cells)):
        return None
    if question == "label" and request.label_separator is None and is_bare:
        # C# is a label, and so is FOOD#PRICE if every cell has two parts.
        parts = {cell: re.split(r"(?<=.)#(?!#|$)", cell) for cell in labels_of if cell}
        labels_of |= parts if len(set(map(len, parts.values()))) > 1 else {}
    answers = [Answer(row, "", given) for row, cell in enumerate(cells) if (given := labels_of[cell])]
    return Export(_FORM, table, data, question, answers)


def from_fasttext(path: Path, request: Request) -> Export | None:
    text, notes = read_text(path, request.encoding)
    if not _FASTTEXT.search(text[:100_000]):
        return None
    rows = list(enumerate(re.split(r"\r\n|\n|\r", text), 1))
    # doccano writes each line as a cell of CSV, which may span lines.
    if re.search(r'^"__label__', text, re.MULTILINE):
        reader = csv.reader(io.StringIO(text, newline=""), strict=True)
        try:
            rows = [(reader.line_num, ",".join(cells)) for cells in reader]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}. The file may be truncated.") from None
    rows = [(number, line.partition(" __comment__")[0]) for number, line in rows if line.strip()]
    notes.append("A label ends at its first space. If the classes' names have spaces, export JSONL instead.")
    table = Table(path, {"text": [_LABEL.sub("", line).strip() for _, line in rows]}, [n for n, _ in rows], notes)
    labels = ([*dict.fromkeys(_LABEL.findall(line))] for _, line in rows)
    answers = [Answer(row, "", given) for row, given in enumerate(labels) if given]
    return Export("fastText's format, as doccano exports it", table, ["text"], answers=answers)


def from_annotators_files(root: Path, request: Request) -> Export | None:
    """Each file is named after its annotator, and has all the items."""
    files = [path for path in sorted(root.iterdir()) if path.suffix in (".csv", ".json", ".jsonl", ".txt")]
    files = [path for path in files if not path.name.startswith((".", "README")) and path.stat().st_size > 3]
    if len({path.stem for path in files}) < len(files):
        return None
    # A user may be called test. Such files are splits unless doccano wrote them, and they have items in common.
    may_be_splits = any(path.stem.lower() in SPLITS for path in files)
    if may_be_splits and not all(map(_has_comments, files)):
        return None
    exports = []
    for path in files:
        if path.suffix == ".txt":
            export = from_fasttext(path, request)
        else:
            export = from_doccano(read_table(path, ["id", "label"], request.encoding), request, len(files) > 1)
        if export is None:
            return None
        exports.append(export)
        # Files with no item in common are the shards of one table, and not annotators'.
        if (
            len(exports) == 2
            and not export.table.has("Comments")
            and not set(_items(exports[0].table)) & set(_items(export.table))
        ):
            return None
    if may_be_splits and not (exports[1:] and set.intersection(*(set(_items(export.table)) for export in exports))):
        return None
    if len(exports) < 2:
        return exports[0] if exports else None
    table = stacked(root, [export.table for export in exports], "record")
    answers: list[Answer] = []
    start = 0
    for path, export in zip(files, exports, strict=True):
        answers += [Answer(start + row, path.stem, labels) for row, _, labels in export.answers]
        start += len(export.table.lines)
    problem = next((export.problem for export in exports if export.problem), "")
    form = f"{_FORM}, with a file for each annotator"
    return Export(form, table, exports[0].data, exports[0].question, answers, _items(table), problem)


def _has_comments(path: Path) -> bool:
    with path.open("rb") as file:
        return b"Comments" in file.read(1 << 20)


def _items(table: Table) -> list[tuple[str, ...]]:
    return list(zip(*(table.columns[name] for name in ("id", *_CONTENTS) if table.has(name)), strict=True))
