"""What labelling tools mean by their class folders."""

import hashlib
from collections.abc import Callable, Hashable, Iterable

from lightning_noisy._spelling import name_key
from lightning_noisy.app.columns import IN_LISTS, as_cell
from lightning_noisy.app.exports._roboflow import FORM, are_renamed
from lightning_noisy.app.formats import Request, Table, listed

_NO_LABEL = ("nolabel", "unlabeled", "unlabelled")


def as_exported(table: Table, request: Request) -> tuple[Table, str | None]:
    """The table of a folder's files, and the separator of its labels if a picture can have several."""
    paths, labels = table.columns["path"], table.columns["label"]
    classes = set(labels) - {""}
    blank = {name for name in classes if name_key(name) in _NO_LABEL}
    # Beside a single other folder, it is the negative class.
    blank = blank if len(classes - blank) > 1 else set()
    is_cvat = "no_label" in blank
    if is_cvat or are_renamed(paths):
        table.notes.insert(0, "Recognised CVAT's export." if is_cvat else f"Recognised {FORM}.")
    if blank:
        table.notes.append(f"Took the folder {listed(blank)} for no label. If it is a class, rename it.")
        labels = table.columns["label"] = ["" if cell in blank else cell for cell in labels]
    if "text" in table.columns or request.label_separator == "none" or not (copies := _copies(table)):
        return table, None
    found = f"{len(copies):,} pictures, such as {paths[copies[0][0]]}, are in several class folders"
    if not is_cvat and not request.label_separator:
        table.notes.append(f"{found}. If each has several labels, as CVAT writes them, pass --label-separator ','.")
        return table, None
    table.notes.append(f"{found}, and so have several labels. To keep the copies apart, pass --label-separator none.")
    merged = {rows[0]: table.cells("label", rows) for rows in copies}
    cells = [as_cell(merged.get(row, [label]), True) if label else "" for row, label in enumerate(labels)]
    later = {row for rows in copies for row in rows[1:]}
    return table.with_column("label", cells).take([row for row in range(len(paths)) if row not in later]), IN_LISTS


def _copies(table: Table) -> list[list[int]]:
    """The rows of each file that is in several class folders, under one name."""
    paths, labels, splits = (table.columns[name] for name in ("path", "label", "split"))

    def alike(rows: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
        groups: dict[Hashable, list[int]] = {}
        for row in rows:
            groups.setdefault(key(row), []).append(row)
        return [group for group in groups.values() if len({labels[row] for row in group}) > 1]

    def split_and_name(row: int) -> Hashable:
        return splits[row], paths[row].rpartition("/")[2]

    def size(row: int) -> int:
        return path.stat().st_size if (path := table.path / paths[row]).is_file() else 0

    def content(row: int) -> Hashable:
        try:
            return hashlib.sha256((table.path / paths[row]).read_bytes()).digest()
        except OSError:
            return row  # Reported with the other unreadable pictures.

    groups = alike((row for row, label in enumerate(labels) if label), split_and_name)
    groups = [group for rows in groups for group in alike(rows, size) if size(group[0])]
    return [group for rows in groups for group in alike(rows, content)]
