"""Some rows of a table's inputs as numbers, for measuring what they tell of the labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from lightning_noisy._spelling import key_among
from lightning_noisy.app.formats import UNSPACED, Table, decimal_mark, parse_numbers

_MOST_VALUES, _MOST_COLUMNS, _MOST_TERMS, _MOST_CHARACTERS = 50, 300, 5000, 1000
_TICKS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "": np.nan}


def numbered(cells: Sequence[str], blank: Iterable[str] = ()) -> np.ndarray:
    """A number for each cell, equal for the spellings of one value, and -1 for those with a ``blank`` key."""
    codes, distinct = pd.factorize(np.array(cells, object))
    key: Callable[[str], str] = key_among(distinct)
    numbers = dict.fromkeys(blank, -1)
    skipped = len(numbers)
    return np.array([numbers.setdefault(key(cell), len(numbers) - skipped) for cell in distinct], int)[codes]


class Sample:
    """The cells of these rows, in the columns of ``kinds``. ``numbers`` has NaN for what is not one."""

    def __init__(self, table: Table, kinds: Mapping[str, str], rows: Sequence[int]) -> None:
        self.kinds = kinds
        self.cells = {name: [table.columns[name][row] for row in rows] for name in kinds}
        self.numbers: dict[str, np.ndarray] = {}
        for name in (name for name in kinds if kinds[name] == "numbers"):
            mark = decimal_mark(cell for cell in self.cells[name] if "," in cell) or "."
            values, bad = parse_numbers(self.cells[name], mark)
            values[bad] = np.nan
            self.numbers[name] = values
        for name, cells in self.cells.items():
            if kinds[name] == "categories" and all(cell.lower() in _TICKS for cell in cells):
                self.numbers[name] = np.array([_TICKS[cell.lower()] for cell in cells])

    def features(self, name: str) -> Any:
        """Standardised numbers, a mark for each common category, or the sparse tf-idf of the words."""
        cells = self.cells[name]
        if (values := self.numbers.get(name)) is not None:
            missing = np.isnan(values)
            centred = np.where(missing, 0, values - (0 if missing.all() else values[~missing].mean()))
            return np.column_stack([centred / (centred.std() or 1), missing][: 1 + int(missing.any())])
        if self.kinds[name] == "text":
            from sklearn.feature_extraction.text import TfidfVectorizer

            words = TfidfVectorizer(token_pattern=rf"[{UNSPACED}]|[^\W{UNSPACED}]+", max_features=_MOST_TERMS)
            # Texts with no words are compared whole.
            with suppress(ValueError):
                return words.fit_transform(cell[:_MOST_CHARACTERS] for cell in cells)
        codes = numbered(cells)
        return (codes[:, None] == [code for code, _ in Counter(codes).most_common(_MOST_VALUES)]).astype(float)

    def matrix(self, names: Sequence[str]) -> Any:
        """The features of these columns; of very many, those of the texts and of evenly spaced others."""
        from scipy import sparse

        step = 1 + len(names) // _MOST_COLUMNS
        parts = [self.features(name) for i, name in enumerate(names) if i % step == 0 or self.kinds[name] == "text"]
        if any(map(sparse.issparse, parts)):
            return sparse.hstack(list(map(sparse.csr_matrix, parts)), "csr")
        return np.hstack(parts)
