"""Markdown for the tables of docs/benchmarks/."""

import statistics
from collections.abc import Iterable, Sequence


def cell(values: Sequence[float], spread: bool = False) -> str:
    """The mean, with the standard deviation if asked for and there are several values."""
    if not values:
        return "-"
    return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if spread and values[1:] else "")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
