"""Every size that a table can bring has a limit."""

import pandas as pd
import pytest
from test_codes import FORMATS, table

from lightning_noisy.data import FileDataModule


@pytest.mark.parametrize("name", [*FORMATS, None])
@pytest.mark.parametrize(("limit", "value", "unit"), [("MAX_ROWS", 100, "rows"), ("MAX_COLUMNS", 2, "columns")])
def test_too_many_rows_or_columns(name, limit, value, unit, monkeypatch):
    monkeypatch.setattr(f"lightning_noisy.app.formats._table.{limit}", value)
    frame = table(age=[1, 2])
    if name:
        FORMATS[name](frame, name)
    with pytest.raises(ValueError, match=f"over {value} {unit}, the limit"):
        FileDataModule(name or frame).source  # noqa: B018


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet", None])
def test_too_long_a_cell(name):
    frame = table(20, text=["a b c d"] * 19 + ["x" * 1_000_001])
    if name:
        FORMATS[name](frame, name)
    with pytest.raises(ValueError, match=r"(line 2[01]|row 19): a cell .*longer than 1,000,000 characters"):
        FileDataModule(name or frame).source  # noqa: B018


def test_more_tags_than_fit(monkeypatch):
    monkeypatch.setattr("lightning_noisy._memory.free_memory", lambda: 30_000_000)
    frame = pd.DataFrame({"x": [0.5, 1.5] * 1000, "label": [f"t{row % 999};t{(row + 1) % 999}" for row in range(2000)]})
    with pytest.raises(ValueError, match="999 classes of 2,000 rows.*--limit"):
        FileDataModule(frame).source  # noqa: B018
    assert len(FileDataModule(frame, limit=1000).source.index) == 1000
