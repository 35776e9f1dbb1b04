"""Reading ``answers``: a long table of task, worker and label, or a table with a column for each annotator."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._spelling import (
    ITEM_NAMES,
    NO_ANSWER,
    SILENCE,
    WHOLE_NUMBER,
    WORKER_NAMES,
    are_codes,
    class_key,
    code_key,
    group_spellings,
    name_key,
    place_finder,
)
from lightning_noisy.audit._classes import in_class_order, normalise_label, number_classes
from lightning_noisy.audit._crowd_audit import Roster
from lightning_noisy.audit._indexes import counts_rows, index_of
from lightning_noisy.posterior import Answers

# Each function imports pandas itself, since most fits never need it.
if TYPE_CHECKING:
    import pandas as pd

_LONG = {"task": ITEM_NAMES, "worker": (*WORKER_NAMES, "rule"), "label": ("label", "answer", "vote")}
_FORMS = (
    "a DataFrame with the columns task, worker and label, or a [rows, workers] table with NaN or "
    f"{NO_LABEL} for no answer"
)


@dataclass(frozen=True, eq=False)
class GivenAnswers:
    """Before the dataset and its classes are known.

    Attributes:
        row: For each answer.
        worker: For each answer, a place in ``workers``.
        label: For each answer, a place in ``labels``.
        length: How many rows there are, if the table says.
        names: Of the rows.
        placed: Whether the rows are positions in a dataset. If not, they are the tasks in sorted order.
    """

    row: np.ndarray
    worker: np.ndarray
    label: np.ndarray
    workers: list[Any]
    labels: list[int | str]
    length: int | None = None
    names: Sequence[Any] | None = None
    placed: bool = True

    @property
    def extent(self) -> int:
        return self.length or int(self.row.max()) + 1

    def check_fits(self, size: int, what: str) -> None:
        """Refuse answers that are not about these ``size`` rows."""
        if not self.placed:
            assert self.names is not None
            raise ValueError(
                f"The answers have tasks such as {self.names[0]!r}, which are not positions in {what}. Pass items=, "
                "the task of each row, in order."
            )
        if self.length not in (None, size):
            raise ValueError(
                f"The answers are for {self.length:,} rows, and there are {size:,} in {what}. Give the table, or "
                "items=, a row for each, also for those with no answer."
            )
        if (last := int(self.row.max())) >= size:
            raise ValueError(
                f"The answers have task {last}, and the rows of {what} are 0 to {size - 1}. Count tasks "
                "from 0, and leave out those of other splits; or pass items=, the task of each row."
            )

    def of_rows(self, rows: np.ndarray) -> GivenAnswers:
        """For a dataset that has these of the rows, in this order."""
        indices = np.argsort(self.row, kind="stable")
        starts, stops = (np.searchsorted(self.row[indices], rows, side) for side in ("left", "right"))
        row = np.repeat(np.arange(len(rows)), stops - starts)
        kept = indices[np.arange(len(row)) + (stops - (stops - starts).cumsum())[row]]
        if not len(kept):
            raise ValueError("None of the training rows has an answer. Check that the answers are about this dataset.")
        names = rows.tolist() if self.names is None else [self.names[place] for place in rows]
        return replace(self, row=row, worker=self.worker[kept], label=self.label[kept], length=len(rows), names=names)

    def number(self, size: int, width: int | None, class_names: Sequence[Any] | None) -> tuple[Answers, Roster]:
        """``width`` is the number of classes, if a network or its predictions set it."""
        spelt = [] if class_names is None else list(class_names)
        find = place_finder(list(map(str, spelt)))
        places = [find(label) if isinstance(label, str) else None for label in self.labels]
        labels = [label if place is None else spelt[place] for label, place in zip(self.labels, places, strict=True)]
        fits = all(isinstance(label, int) and 0 <= label < (width or 0) for label in labels)
        if width and not spelt and not fits and len(labels) != width:
            raise ValueError(
                f"The answers have {len(labels):,} different labels ({sorted(labels, key=str)!r:.80}), and the "
                f"model has {width:,} classes. List those in order in class_names=, and mark no answer by NaN."
            )
        if len(labels) == 1 and not (width or spelt):
            raise ValueError(f"Every answer is {labels[0]!r}. If there are other classes, list them in class_names=.")
        numbers, count, names = number_classes(np.array(labels, object), width, class_names)
        answers = Answers.of(self.row, self.worker, numbers.numpy()[self.label], size, len(self.workers), count)
        return answers, Roster(self.workers, names, self.names)


def read_answers(value: Any, rules: bool, items: Any = None, class_names: Sequence[Any] | None = None) -> GivenAnswers:
    if not isinstance(rules, bool | np.bool_):
        raise TypeError(f"rules must be True or False, got {rules!r:.60}.")
    table = _as_frame(value)
    long = _long_columns(table)
    task: Any
    task, workers, label = _from_wide(table) if long is None else (table[name] for name in long)
    classes = {class_key(str(name)) for name in (() if class_names is None else class_names)}
    label, labels = _merge(label, "label", (SILENCE if rules else NO_ANSWER) - classes)
    if -1 in labels and 0 in labels and class_names is None:
        raise ValueError(
            f"The answers hold -1. If it means no answer, write {NO_LABEL}, or pass rules=True for labelling rules. If "
            "it is a class, list it in class_names=."
        )
    if not (given := label >= 0).all():
        task, workers, label = task[given], workers[given], label[given]
    if not len(label):
        raise ValueError(f"answers holds no answer. Give {_FORMS}.")
    if long is None:
        _check_columns(table, workers, label, class_names)
        return _placed(GivenAnswers(task, workers, label, table.columns.tolist(), labels, len(table)), table, items)
    worker, names = _merge(workers, "worker")
    if (missing := (worker < 0) | task.isna().to_numpy()).any():
        raise ValueError(
            f"{int(missing.sum()):,} answers have no task or no worker, such as that at {task.index[missing][0]!r}. "
            "Fill them in, if need be with one name for all unknown workers."
        )
    row, length, tasks, placed = _rows(task, items)
    return _without_repeats(GivenAnswers(row, worker, label, names, labels, length, tasks, placed))


def index_of_rows(value: Any, given: GivenAnswers, items: Any, *matrices: Any) -> pd.Index | None:
    """The pandas index that the rows have by the answers or ``items``, if they have one."""
    import pandas as pd

    theirs = [index for index in map(index_of, matrices) if index is not None and not counts_rows(index)]
    if items is not None:
        names = _item_index(items)
        return names if any(index.isin(names).all() for index in theirs) else index_of(items)
    if isinstance(value, pd.DataFrame) and _long_columns(value) is None:
        return value.index
    if given.length is None and theirs and np.isin(given.row, theirs[0]).all():
        warnings.warn(
            "The tasks were taken for positions in probs or features. If they are entries of its index, pass that "
            "index as items=.",
            stacklevel=3,
        )
    return None


def _placed(given: GivenAnswers, table: pd.DataFrame, items: Any) -> GivenAnswers:
    """A wide table's rows are the dataset's, unless its index names them."""
    import pandas as pd

    index = table.index
    is_named = index.inferred_type == "string" and index.is_unique
    # pivot gives the columns a name, and sorts the rows by their tasks, also where those are numbers.
    is_pivoted = table.columns.name is not None
    if items is not None and (is_named or (is_pivoted and index.is_unique and index.isin(_item_index(items)).all())):
        row, length, names, _ = _rows(index.to_series(), items)
        return replace(given, row=row[given.row], length=length, names=names)
    if items is not None and len(items) != len(table):
        raise ValueError(f"items has {len(items):,} names, and the table of answers {len(table):,} rows.")
    if items is None and index.equals(pd.RangeIndex(len(table))):
        return given
    placed = not (is_named and index.is_monotonic_increasing and is_pivoted)
    return replace(given, names=(index if items is None else _item_index(items)).tolist(), placed=placed)


def _as_frame(value: Any) -> pd.DataFrame:
    import pandas as pd

    if isinstance(value, pd.DataFrame):
        return value
    if isinstance(value, Mapping):
        return pd.DataFrame(dict(value))
    if isinstance(value, str | os.PathLike) or value is None:
        raise TypeError(f"answers must be {_FORMS}; got {value!r:.60}. Read a file with pandas.read_csv.")
    if isinstance(value, Tensor):
        value = (value.double() if value.is_floating_point() else value).detach().cpu().numpy()
    if (
        isinstance(value, np.ma.MaskedArray)
        or np.ndim(value := np.asarray(value, getattr(value, "dtype", object))) == 2
    ):
        return pd.DataFrame(value)
    raise ValueError(f"answers must be {_FORMS}; got shape {value.shape}. Give rows of equal length.")


def _long_columns(table: pd.DataFrame) -> list[Any] | None:
    if table.columns.has_duplicates:
        raise ValueError(f"answers has two columns named {table.columns[table.columns.duplicated()][0]!r}. Rename one.")
    keys = {name_key(str(column)): column for column in table.columns}
    found = {role: next((keys[name] for name in names if name in keys), None) for role, names in _LONG.items()}
    if None not in found.values():
        return list(found.values())
    if found["task"] is not None or sum(column is not None for column in found.values()) > 1:
        lacking = " and ".join(role for role, column in found.items() if column is None)
        raise ValueError(
            f"answers has columns such as {table.columns.tolist()[:6]}, but no {lacking}. Rename them to task, worker "
            "and label; or, with a column for each annotator, leave out all other columns."
        )
    return None


def _from_wide(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, Any]:
    import pandas as pd

    if table.empty:
        raise ValueError(f"answers holds no answer. Give {_FORMS}.")
    values = table.to_numpy(None if all(isinstance(kind, np.dtype) for kind in table.dtypes) else object)
    given = pd.notna(values)
    if values.dtype.kind in "if":
        given &= values != NO_LABEL
    row, worker = given.nonzero()
    return row, worker, values[given]


def _merge(values: Any, what: str, blanks: Collection[str] = ()) -> tuple[np.ndarray, list[Any]]:
    """Number the different values, with -1 for none. Spellings of one name count as the commonest."""
    import pandas as pd

    try:
        codes, distinct = pd.factorize(values)
    except TypeError:
        raise TypeError(
            f"Each {what} must be one string or whole number. Give every answer a row of its own."
        ) from None
    # A label of another type, such as bytes or a date, goes by its text.
    distinct = list(map(normalise_label, distinct.tolist())) if what == "label" else distinct.tolist()
    counts = Counter[Any]()
    for value, count in zip(distinct, np.bincount(codes + 1, minlength=1)[1:].tolist(), strict=True):
        counts[value] += count
    has_codes = are_codes(value for value in distinct if isinstance(value, str))
    key_of = _worker_key if what != "label" else _code_key if has_codes else _label_key
    groups = {}
    for key, spellings in group_spellings(counts, key_of).items():
        if str(key) not in blanks:
            groups[key] = spellings
        elif key != -1:
            for spelling in spellings:
                warnings.warn(
                    f"Took {spelling!r} for no answer. If it is a class, list it in class_names=.", stacklevel=4
                )
    if merged := [list(spellings) for spellings in groups.values() if len(spellings) > 1]:
        warnings.warn(
            f"Took the spellings {merged[0]!r:.80} for one {what}, as in {len(merged):,} cases.", stacklevel=4
        )
    order = in_class_order(groups)
    places = {key: place for place, key in enumerate(order)}
    numbers = np.array([*(places.get(key_of(value), -1) for value in distinct), -1], np.int32)
    return numbers[codes], [groups[key].most_common(1)[0][0] for key in order]


def _label_key(label: int | str | None) -> int | str | None:
    """A whole number is one class whether it is written as a number or as text."""
    if not isinstance(label, str):
        return label
    key = class_key(label)
    return normalise_label(int(key)) if WHOLE_NUMBER.fullmatch(key) else key


def _code_key(label: int | str | None) -> int | str | None:
    """Among codes, only a number that is written in the plainest way is one."""
    key = _label_key(label)
    return code_key(label) if isinstance(label, str) and key is not None and str(key) != code_key(label) else key


def _worker_key(value: Any) -> Any:
    return class_key(value) if isinstance(value, str) else value


def _check_columns(table: pd.DataFrame, worker: np.ndarray, label: np.ndarray, class_names: Any) -> None:
    """A full column of values that no other has holds ids or texts, as in a long table with unknown headings."""
    count, width = int(label.max()) + 1, len(table.columns)
    if class_names is not None or width == 1 or count <= 20:
        return
    owners, values = np.divmod(np.unique(worker.astype(np.int64) * count + label), count)
    alone = np.bincount(owners, np.bincount(values)[values] == 1, width)
    if alone.max() > 0.4 * count and np.count_nonzero(worker == alone.argmax()) == len(table):
        raise ValueError(
            f"The column {table.columns[alone.argmax()]!r} of answers has {alone.max():,.0f} values that no other "
            f"has, so it does not look like an annotator's. Give {_FORMS}; or list the classes in class_names=."
        )


def _item_index(items: Any) -> pd.Index:
    import pandas as pd

    index = pd.Index(items.tolist() if hasattr(items, "tolist") else list(items))
    if index.has_duplicates:
        raise ValueError(f"items has {index[index.duplicated()][0]!r} twice. Give each row a name of its own.")
    return index


def _rows(task: pd.Series, items: Any) -> tuple[np.ndarray, int | None, Sequence[Any] | None, bool]:
    import pandas as pd

    codes, distinct = pd.factorize(task)
    distinct = pd.Index(np.asarray(distinct))
    if items is not None:
        index = _item_index(items)
        places = index.get_indexer(distinct)
        if (places < 0).any() and not (texts := index.astype(str).str.strip()).has_duplicates:
            places = texts.get_indexer(distinct.astype(str).str.strip())
        if len(unknown := distinct[places < 0]):
            raise ValueError(
                f"{len(unknown):,} tasks of the answers are not among items, such as {unknown.tolist()[0]!r}. Correct "
                "them, or leave them out: answers[answers.task.isin(items)]."
            )
        return places.astype(np.int32)[codes], len(index), index.tolist(), True
    is_whole = distinct.dtype.kind in "iu" or (distinct.dtype.kind == "f" and (distinct % 1 == 0).all())
    # Past this, whole numbers are ids, and would make a dataset that is nearly all empty.
    if is_whole and distinct.min() >= 0 and distinct.max() < max(100 * len(distinct), 100_000):
        return distinct.to_numpy(np.int32)[codes], None, None, True
    places, names = pd.factorize(
        distinct if distinct.dtype.kind in "iuf" else distinct.astype(str).str.strip(), sort=True
    )
    return places.astype(np.int32)[codes], len(names), names.tolist(), False


def _without_repeats(given: GivenAnswers) -> GivenAnswers:
    """Of a worker's answers to one row, keep the last."""
    keys = given.row.astype(np.int64) * len(given.workers) + given.worker
    order = keys.argsort(kind="stable")
    if not len(again := np.flatnonzero(np.diff(keys[order]) == 0)):
        return given
    earlier = order[again]
    changed = np.count_nonzero(given.label[earlier] != given.label[order[again + 1]])
    warnings.warn(
        f"{len(again):,} answers repeat a worker's earlier one to the same task, {changed:,} of them with another "
        "label. Only the last counts.",
        stacklevel=4,
    )
    row, worker, label = (np.delete(column, earlier) for column in (given.row, given.worker, given.label))
    return replace(given, row=row, worker=worker, label=label)
