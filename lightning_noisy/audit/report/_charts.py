"""Per-epoch series as the points and ticks of small line charts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_COLOURS = ("#1f57b5", "#d9730d", "#14683a", "#8e44ad", "#566074", "#b3261e")
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 350, 10, 150
_MAX_POINTS = 400


def charts(curves: Mapping[str, Sequence[float]]) -> list[dict[str, Any]]:
    """Accuracies share a chart, and so do losses; any other series has its own. Missing values are skipped."""
    groups: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for name, values in curves.items():
        try:
            points = [(epoch, float(value)) for epoch, value in enumerate(values, 1) if value is not None]
        except (TypeError, ValueError):
            raise TypeError(f"curves[{name!r}] must hold a number for each epoch, got {values!r:.80}.") from None
        if points := [point for point in points if math.isfinite(point[1])]:
            kind = next((word for word in ("accuracy", "loss") if word in str(name).lower()), name)
            groups.setdefault(kind, {})[name] = points
    return [_chart(group) for group in groups.values()]


def _chart(series: Mapping[str, list[tuple[int, float]]]) -> dict[str, Any]:
    values = [value for points in series.values() for _, value in points]
    last = max(2, *(points[-1][0] for points in series.values()))
    step = _round_step(max(max(values) - min(values), 0.01 * abs(values[0])) or 1)
    low = math.floor(min(values) / step)
    high = max(math.ceil(max(values) / step), low + 1)
    is_share = "accuracy" in str(next(iter(series))).lower() and max(values) <= 1
    scale, unit = (100, "%") if is_share else (1, "")
    every = max(1, int(_round_step(last)))

    def x(epoch: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (epoch - 1) / (last - 1), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value / step - low) / (high - low), 1)

    return {
        "x_ticks": [(x(epoch), epoch) for epoch in sorted({1, *range(every, last + 1, every)})],
        "y_ticks": [(y(tick * step), f"{tick * step * scale:.4g}{unit}") for tick in range(low, high + 1)],
        "lines": [
            {
                "name": name,
                "colour": _COLOURS[number % len(_COLOURS)],
                "points": [f"{x(e)},{y(v)}" for e, v in [*points[: -1 : len(points) // _MAX_POINTS + 1], points[-1]]],
            }
            for number, (name, points) in enumerate(series.items())
        ],
    }


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, such that at most five steps cover ``span``."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if 5 * factor * power >= span)
