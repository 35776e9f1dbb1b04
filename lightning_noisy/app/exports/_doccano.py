"""doccano's exports: CSV, JSON, JSON Lines and fastText, in a file for each annotator."""

import csv
import io
import re
from pathlib import Path

from lightning_noisy._spelling import SPLITS, WORKER_NAMES
from lightning_noisy.app.columns import Request, find_label_separator, labels_in, parsed
from lightning_noisy.app.exports._export import Answer, Export, has, regions
from lightning_noisy.app.formats import Table, read_table, read_text

_FORM = "doccano's export"
_CONTENTS = ("text", "data", "filename")
_REGIONS = {"entities": "spans", "relations": "spans", "bbox": "boxes", "segmentation": "polygons"}
# After a tab or a comma, the label is a cell of a table.
_FASTTEXT = re.compile(r'^"?__label__[^\s,;]+ (?![,;])', re.MULTILINE)
_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def from_doccano(table: Table, request: Request, is_sure: bool = False) -> Export | None:
    contents = [name for name in _CONTENTS if has(table, name)]
    labels = [name for name in ("label", "cats", *_REGIONS) if has(table, name)]
    if not (has(table, "id") and contents and labels and (is_sure or has(table, "Comments") or contents == ["data"])):
        return None
    question = table.named(request.label, "--label") if request.label else labels[0]
    data = [name for name in table.columns if name not in ("Comments", question, *labels)]
    cells = table.columns[question]
    own = {cell: labels_in(parsed(cell)) for cell in set(cells)}
    if question in _REGIONS or None in own.values():
        return Export(_FORM, table, data, problem=regions([_REGIONS.get(question, "spans")]))
    is_bare = all(parsed(cell) == cell for cell in own)
    # People give their own tables these names too, and write in them what doccano does not.
    is_foreign = (
        is_bare
        and not request.label_separator
        and ("-1" in own or find_label_separator([c for c in cells if "#" not in c], str(table.path)))
    )
    if not is_sure and (is_foreign or table.find(*WORKER_NAMES) or len(set(table.columns["id"])) < len(cells)):
        return None
    if question == "label" and request.label_separator is None and is_bare:
        # C# is a label, and so is FOOD#PRICE if every cell has two parts.
        parts = {cell: re.split(r"(?<=.)#(?!#|$)", cell) for cell in own if cell}
        own |= parts if len(set(map(len, parts.values()))) > 1 else {}
    answers = [Answer(row, "", given) for row, cell in enumerate(cells) if (given := own[cell])]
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
    answers = [Answer(row, "", own) for row, own in enumerate(labels) if own]
    return Export("fastText's format, as doccano exports it", table, ["text"], answers=answers)


def from_annotators_files(root: Path, request: Request) -> Export | None:
    """Each file is named after its annotator, and has all the items."""
    files = [path for path in sorted(root.iterdir()) if path.suffix in (".csv", ".json", ".jsonl", ".txt")]
    files = [path for path in files if not path.name.startswith((".", "README")) and path.stat().st_size > 3]
    if len({path.stem for path in files}) < len(files) or any(path.stem.lower() in SPLITS for path in files):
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
        # The shards of one table have no item in common.
        if (
            len(exports) == 2
            and not has(export.table, "Comments")
            and not set(_items(exports[0].table)) & set(_items(export.table))
        ):
            return None
    if len(exports) < 2:
        return exports[0] if exports else None
    names = dict.fromkeys(name for export in exports for name in export.table.columns)
    table, answers = Table(root, {name: [] for name in names}, [], unit="record"), []
    for path, export in zip(files, exports, strict=True):
        start, size = len(table.lines), len(export.table.lines)
        answers += [Answer(start + row, path.stem, labels) for row, _, labels in export.answers]
        table.lines += range(start + 1, start + size + 1)
        table.notes += [note for note in export.table.notes if note not in table.notes]
        for name in names:
            table.columns[name] += export.table.columns.get(name, [""] * size)
    problem = next((export.problem for export in exports if export.problem), "")
    form = f"{_FORM}, with a file for each annotator"
    return Export(form, table, exports[0].data, exports[0].question, answers, _items(table), problem)


def _items(table: Table) -> list[tuple[str, ...]]:
    return list(zip(*(table.columns[name] for name in ("id", *_CONTENTS) if has(table, name)), strict=True))
