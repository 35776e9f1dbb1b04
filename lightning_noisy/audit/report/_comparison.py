"""Whether two models, scored on the same rows, differ by more than chance."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_noisy._checks import as_tensor


class Comparison(NamedTuple):
    """Two models' accuracies on ``size`` rows, the rows that ``only`` one got right, and McNemar's exact ``p``."""

    names: list[str]
    size: int
    accuracies: list[float]
    only: tuple[int, int]
    p: float

    @property
    def by_chance(self) -> bool:
        return self.p >= 0.05


def compare(right: Mapping[str, Any]) -> Comparison:
    """Test two bool vectors, by name, of the rows that each model got right."""
    from scipy.stats import binomtest

    vectors = [as_tensor(values, "comparison").cpu() for values in right.values()]
    shapes = [tuple(vector.shape) for vector in vectors]
    if len(shapes) != 2 or shapes[0] != shapes[1] or len(shapes[0]) != 1 or any((v != v.bool()).any() for v in vectors):
        raise ValueError(
            "comparison must have two entries, the method and then the baseline, each a bool vector of the same "
            f"rows; got {', '.join(f'{v.dtype} {shape}' for v, shape in zip(vectors, shapes, strict=True)) or 'none'}."
        )
    first, second = (vector.bool() for vector in vectors)
    only = int((first & ~second).sum()), int((second & ~first).sum())
    p = float(binomtest(only[0], sum(only)).pvalue) if any(only) else 1.0
    return Comparison(list(right), len(first), [float(v.double().mean()) for v in (first, second)], only, p)
