"""Roboflow's exports: a ``_classes.csv`` in the folder of each split, or class folders."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from lightning_noisy._spelling import SPLITS, class_key
from lightning_noisy.app.columns import are_ticks, asked_class_columns, ticked
from lightning_noisy.app.exports._export import Answer, Export, regions
from lightning_noisy.app.formats import Request, Table, listed, read_table, sample, stacked

FORM = "Roboflow's export"
_FILE = "_classes.csv"
_RENAMED = re.compile(r"([^/]+)\.rf\.[0-9a-zA-Z]+\.\w+$")


def are_renamed(cells: list[str]) -> bool:
    """Whether the pictures are named as Roboflow names them: ``<original>.rf.<hash>.jpg``."""
    return 2 * sum(bool(_RENAMED.search(cell[-300:])) for cell in cells[:50]) > len(cells[:50])


def from_roboflow(table: Table, request: Request) -> Export | None:
    if table.path.name == _FILE and table.find("Pixel Value"):
        return Export(FORM, table, [], problem=regions(["masks"]))
    if not table.has("filename") or not (table.path.name == _FILE or are_renamed(table.columns["filename"])):
        return None
    if table.has("xmin", "ymin"):
        return Export(FORM, table, ["filename"], problem=regions(["boxes"]))
    others = [name for name in table.columns if name != "filename"]
    if table.path.name != _FILE and (len(others) < 2 or not all(are_ticks(table.columns[name]) for name in others)):
        return None
    export = _of_classes(table, request)
    if table.path.parent.name == "train" and (table.path.parent.parent / "valid" / _FILE).exists():
        table.notes.append(f"To use its valid and test folders too, give {table.path.parent.parent}.")
    return export


def from_split_folders(root: Path, request: Request) -> Export | None:
    files = [path for path in sorted(root.glob(f"*/{_FILE}")) if path.parent.name.lower() in SPLITS]
    if (root / _FILE).exists():
        return from_roboflow(read_table(root / _FILE, ["filename"], request.encoding), request)
    if not files:
        has_boxes = any(root.glob("train/_annotations.*")) or any(root.glob("train/labels/*.rf.*.txt"))
        return Export(FORM, Table(root, {}, []), [], problem=regions(["boxes or polygons"])) if has_boxes else None
    tables = [read_table(path, ["filename"], request.encoding) for path in files]
    if not all(table.has("filename") for table in tables):
        return from_roboflow(tables[0], request)
    parts = []
    for table in tables:
        ticked(replace(table, notes=[]), _classes(table))  # So that a bad cell is named by its own file and line.
        split = table.path.parent.name
        paths = [f"{split}/{name}" for name in table.columns["filename"]]
        parts.append(table.with_column("filename", paths).with_column("split", [split] * len(paths)))
    # A split lacks the columns of the classes that do not occur in it.
    return _of_classes(stacked(root, parts, "picture", blank="0"), request)


def _of_classes(table: Table, request: Request) -> Export:
    taken = [*request.truths.values(), *(part for name in request.ignore for part in name.split(","))]
    left_out = table.find(*taken)
    if request.label and not asked_class_columns(table, request):
        name = table.named(request.label, "--label")
        answers = [Answer(row, "", [cell]) for row, cell in enumerate(table.columns[name]) if cell]
        return Export(FORM, table, ["filename"], name, answers)
    classes = asked_class_columns(table, request) or [name for name in _classes(table) if name not in left_out]
    answers = [Answer(row, "", labels) for row, labels in enumerate(ticked(table, classes)) if labels is not None]
    return Export(FORM, table, ["filename"], listed(classes), answers)


def _classes(table: Table) -> list[str]:
    """The columns that are mostly 0 and 1. Someone may have added a column of remarks, or mistyped one cell."""
    return [
        name
        for name, cells in table.columns.items()
        if 2 * sum(are_ticks([c]) for c in sample(cells)) > len(sample(cells))
    ]


def keep_copies_together(table: Table, column: str, label: str, split: str | None) -> str | None:
    """Augmented copies of a picture must not be on both sides of a hold-out. Returns the column of the split."""
    splits = list(table.columns[split]) if split else ["train"] * len(table.lines)
    meanings = [SPLITS.get(class_key(cell)) for cell in splits]
    copies: dict[str, list[int]] = {}
    for row, cell in enumerate(table.columns[column]):
        if meanings[row] == "train" and (match := _RENAMED.search(cell)):
            copies.setdefault(match[1], []).append(row)
    if not (extra := sum(map(len, copies.values())) - len(copies)):
        return split
    note = (
        f"{extra:,} training pictures are named as Roboflow's augmented copies of others. Copies vouch for each "
        "other's labels, so the audit finds more in a version exported without augmentation."
    )
    if "validation" not in meanings:
        seen = Counter[str]()
        for _, rows in sorted(copies.items()):
            seen[cell := table.columns[label][rows[0]]] += 1
            for row in rows if cell and seen[cell] % 10 == 3 else ():
                splits[row] = "val"
        table.columns[split := split or "split"] = splits
        note += (
            " To keep them from leaking into validation, a tenth of the originals are held out with all their copies."
        )
    table.notes.append(note)
    return split
