"""Applying an audit to the user's DataFrame or Hugging Face dataset."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import class_key
from lightning_noisy.audit._changes import Changes, changes_of, record_columns, record_names
from lightning_noisy.audit._indexes import as_names, counts_rows
from lightning_noisy.audit._label_column import OTHER, likeness, mapped, of_tag, relabelled

_SAME_ROWS = "Pass the table that was audited, with the same rows in the same order."
# So many rows rule out most columns before the whole of one is read.
_FIRST = 64


class _Frame:
    """What is done to a DataFrame. Columns are lists, with ``None`` for a missing value."""

    def __init__(self, table: Any) -> None:
        if not table.columns.is_unique:
            raise ValueError(f"The table has two columns named {table.columns[table.columns.duplicated()][0]!r}.")
        self.table, self.names, self.index = table, list(table.columns), table.index

    def cells(self, name: Any, rows: Sequence[int] | None = None) -> list[Any]:
        column = self.table[name] if rows is None else self.table[name].iloc[rows]
        return [None if missing else cell for cell, missing in zip(column.tolist(), column.isna(), strict=True)]

    def classes(self, name: Any) -> list[str]:
        return []

    def revised(self, edits: dict[Any, dict[int, Any]], added: dict[str, Any], copies: dict[str, Any]) -> Any:
        """A copy with new values in some cells, ``copies`` of columns as they were, and ``added`` columns."""
        import pandas as pd

        table = self.table.copy()
        for name, new in edits.items():
            column, dtype = table[name], table[name].dtype
            values = np.fromiter(new.values(), object, len(new))
            if isinstance(dtype, pd.CategoricalDtype):
                column = column.cat.add_categories(sorted(set(values) - {None, *dtype.categories}))
            elif isinstance(dtype, np.dtype) and dtype.kind in "iub" and None in new.values():
                column = column.convert_dtypes()
            merged = column.to_numpy(object, copy=True)
            merged[list(new)] = values
            table[name] = pd.Series(merged, table.index, column.dtype)
        for name, values in ({name: self.table[source].copy() for name, source in copies.items()} | added).items():
            table[name] = values
        return table


class _Dataset:
    """The same for a Hugging Face dataset. A ``ClassLabel`` is read and written as its name."""

    def __init__(self, table: Any) -> None:
        self.table, self.names, self.index = table, table.column_names, None

    def cells(self, name: str, rows: Sequence[int] | None = None) -> list[Any]:
        return mapped(self._stored(name, rows).to_pylist(), dict(enumerate(self.classes(name))))

    def revised(self, edits: dict[Any, dict[int, Any]], added: dict[str, Any], copies: dict[str, Any]) -> Any:
        from datasets import concatenate_datasets

        features = self.table.features
        columns = {name: self._stored(name).to_pylist() for name in edits}
        for name, new in edits.items():
            numbers: dict[Any, int] = {value: number for number, value in enumerate(self.classes(name))}
            for row, value in new.items():
                is_blank = value is None and hasattr(features[name], "names")
                columns[name][row] = -1 if is_blank else mapped(value, numbers)
        types = {name: features[name] for name in edits} | {name: features[old] for name, old in copies.items()}
        columns |= {name: self._stored(source) for name, source in copies.items()}
        kind = type(self.table)
        parts = [self.table.with_format(None).remove_columns(list(edits)), kind.from_dict(added)]
        parts += [kind.from_dict(columns, type(features)(types))] if columns else []
        # In memory, since a dataset with shuffled rows would otherwise write a file beside the user's.
        parts = [part.flatten_indices(keep_in_memory=True) if part._indices else part for part in parts]
        whole = concatenate_datasets([part for part in parts if part.column_names], axis=1, split=self.table.split)
        whole = whole.select_columns([*self.names, *copies, *added])
        form = self.table.format
        shown = None if form["columns"] == self.names else form["columns"]
        return whole.with_format(form["type"], shown, form["output_all_columns"], **form["format_kwargs"])

    def _stored(self, name: str, rows: Sequence[int] | None = None) -> Any:
        return self.table.select_columns(name).with_format("arrow")[slice(None) if rows is None else rows][name]

    def classes(self, name: str) -> list[str]:
        feature = self.table.features[name]
        feature = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
        return list(getattr(feature, "names", ()))


def apply_audit(audit: Any, table: Any, label: Any = None, policy: str = "auto") -> Any:
    """See :meth:`Audit.apply`."""
    if not hasattr(audit, "suggested"):
        raise TypeError(
            "Labels per token or pixel cannot be applied to a table, since the audit keeps only a view of each "
            "example. Correct the flagged ones in the report, or read their suggestions from audit.positions(row)."
        )
    changes = changes_of(audit, policy)
    data = _opened(table)
    rows = list(range(len(changes.given))) if audit.file_rows is None else audit.file_rows.tolist()
    if len(table) != len(rows) and (audit.file_rows is None or len(table) <= max(rows)):
        raise ValueError(f"The table has {len(table):,} rows, and the audit {max(rows) + 1:,}. {_SAME_ROWS}")
    _check_order(audit, data, rows)
    count = len(audit.transition_matrix) if changes.given.ndim == 1 else changes.given.shape[1]
    names = list(map(str, audit.class_names or range(count)))
    columns = _label_columns(audit, data, rows, changes, names, label)
    if policy == "auto" and (left := changes.left_alone(audit)):
        warnings.warn(
            f"Changed {len(changes.reasons):,} labels, and left {left:,} that are disputed and may be right. To mend "
            "more, check the rows of audit.sample(100), and audit again with verified=.",
            stacklevel=3,
        )

    def spread(values: Sequence[Any], blank: Any = None) -> list[Any]:
        placed = dict(zip(rows, values, strict=True))
        return [placed.get(place, blank) for place in range(len(table))]

    def written(labels: Any) -> list[Any]:
        classes: Sequence[Any] = audit.class_names or range(count)
        if labels.ndim == 2:
            return spread([[classes[tag] for tag, tick in enumerate(tags) if tick == 1] for tags in labels.tolist()])
        return spread([None if number < 0 else classes[number] for number in labels.tolist()])

    original, reason = record_names(data.names)
    added = {reason: spread([changes.reasons.get(row, "") for row in range(len(rows))], "")}
    if len(columns) == 1:
        (name,) = columns
        cells = data.cells(name)
        edits = relabelled(cells, rows, changes, _names_in(data, name, names))
        return data.revised({name: edits}, added, {original: name})
    added = {original: written(changes.given)} | added
    if not columns:
        return data.revised({}, {label or "label": written(changes.cleaned)} | added, {})
    by_tag = {name: relabelled(data.cells(name), rows, of_tag(changes, tag), "01") for tag, name in enumerate(columns)}
    return data.revised(by_tag, added, {})


def _opened(table: Any) -> _Frame | _Dataset:
    if hasattr(table, "iloc") and table.ndim == 2:
        return _Frame(table)
    if hasattr(table, "flatten_indices") and not isinstance(table, dict):
        return _Dataset(table)
    remedy = 'Pass the split that was audited, such as table["train"].' if hasattr(table, "column_names") else ""
    raise TypeError(f"table must be a pandas DataFrame or a Hugging Face Dataset, got {type(table).__name__}. {remedy}")


def _check_order(audit: Any, data: _Frame | _Dataset, rows: list[int]) -> None:
    """Refuse a table whose index, or a column, has the audit's ids in another order. Its labels may not show that."""
    known = [as_names(keys) for keys in (audit.ids, audit.frame_index) if keys is not None]
    theirs = {} if data.index is None or counts_rows(data.index) else {"index": as_names(data.index[rows])}
    if audit.ids is not None:
        some = set(known[0])
        fitting = (name for name in data.names if set(map(str, data.cells(name, rows[:_FIRST]))) <= some)
        theirs |= {f"column {name!r}": as_names(data.cells(name, rows)) for name in fitting}
    if any(keys in known for keys in theirs.values()):
        return
    for where, keys in theirs.items():
        if any(sorted(keys) == sorted(ids) for ids in known):
            raise ValueError(f"By its {where}, the table has the audited rows in another order. {_SAME_ROWS}")


def _label_columns(
    audit: Any, data: _Frame | _Dataset, rows: list[int], changes: Changes, names: list[str], label: Any
) -> list[Any]:
    """The column of the labels, or that of each tag. A crowd's table may have none."""
    # A row that a review corrected may have either label in the table.
    labels = changes.given.masked_fill(changes.given != audit.labels, NO_LABEL)

    def fit(name: Any, expected: Any = labels, classes: Sequence[str] = names) -> int:
        classes = _names_in(data, name, classes)
        if expected.ndim == 1:
            some = zip(data.cells(name, rows[:_FIRST]), expected[:_FIRST].tolist(), strict=True)
            pairs = {(class_key(str(cell)), number) for cell, number in some if number != NO_LABEL}
            if len(pairs) > len({number for _, number in pairs}):
                return OTHER
        return likeness(data.cells(name, rows), expected.tolist(), classes)

    is_crowd = hasattr(audit, "consensus")
    if isinstance(label, list) or (labels.ndim == 2 and label is None and set(names) <= set(data.names)):
        columns = label or names
        if labels.ndim != 2 or len(columns) != len(names) or not set(columns) <= set(data.names):
            raise ValueError("label must name one column, or for an audit of tags a column for each, in their order.")
        for tag, name in enumerate(columns):
            if not fit(name, labels[:, tag], ["false", "true"]):
                raise ValueError(f"The column {name!r} does not hold the tag that was audited. {_SAME_ROWS}")
        return columns
    if is_crowd:
        _check_answers(audit, data, rows, names)
        if (label or "label") not in data.names:
            return []
    if label is not None and label not in data.names:
        raise ValueError(f"The table has no column {label!r}. Give label= one of {data.names!r:.200}.")
    records = record_columns(map(str, data.names))
    fits = {name: fit(name) for name in ([label] if label is not None else data.names) if name not in records}
    best = [name for name in fits if fits[name] == max(fits.values()) > 0]
    if is_crowd and (label or "label") not in best:
        raise ValueError(
            f"The column {label or 'label'!r} is not the majority of the answers. Give label= a name for a new column."
        )
    if not best:
        subject = "No column holds" if label is None else f"The column {label!r} does not hold"
        raise ValueError(f"{subject} the labels that were audited. {_SAME_ROWS}")
    if len(best) > 1 and not (best := [name for name in best if name in ("label", "labels")][:1]):
        found = [name for name in fits if fits[name]]
        raise ValueError(f"Several columns hold the labels that were audited. Give label= one of {found!r:.200}.")
    if changes.reasons and (others := [name for name in fits if fits[name] and name != best[0]]):
        warnings.warn(f"Cleaned the column {best[0]!r}. {others!r:.200} still hold the given labels.", stacklevel=4)
    return best


def _check_answers(audit: Any, data: _Frame | _Dataset, rows: list[int], names: list[str]) -> None:
    """Refuse a table with a column for each annotator, if those are not the audited answers."""
    items = np.arange(len(rows)).repeat(audit.num_answers.numpy())
    for worker, name in enumerate(audit.workers.index):
        if isinstance(name, str) and name in data.names:
            theirs = (audit.answer_workers == worker).numpy()
            cells = data.cells(name, [rows[item] for item in items[theirs]])
            if cells and not likeness(cells, audit.answer_labels[theirs].tolist(), _names_in(data, name, names)):
                raise ValueError(f"The column {name!r} does not hold the answers that were audited. {_SAME_ROWS}")


def _names_in(data: _Frame | _Dataset, name: Any, names: Sequence[str]) -> Sequence[str]:
    """The classes as a ``ClassLabel`` column names them, if the audit knows them by number."""
    classes = data.classes(name)
    if not classes or (set(names) <= set(classes) and not all(name.isdecimal() for name in names)):
        return names
    if all(name.isdecimal() and int(name) < len(classes) for name in names):
        return [classes[int(name)] for name in names]
    return classes if len(classes) == len(names) else names
