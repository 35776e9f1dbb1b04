"""The built-in demos: scikit-learn's digits with planted noise."""

import torch

from lightning_noisy.app.datasets._source import Rows, Source, limit_rows
from lightning_noisy.estimation import shuffled
from lightning_noisy.noise import class_map_transition, corrupt_labels, symmetric_transition

_NOISE_RATE = 0.4
_LOOK_ALIKES = {0: 6, 1: 7, 2: 1, 3: 8, 4: 9, 5: 3, 6: 5, 7: 2, 8: 0, 9: 4}
#: Each one's T, and what it does to a label.
DEMOS = {
    "digits": (lambda: symmetric_transition(10, _NOISE_RATE), "at random"),
    "confused-digits": (lambda: class_map_transition(10, _NOISE_RATE, _LOOK_ALIKES), "by a similar digit"),
}


def read_digits(name: str, limit: int | None) -> Source:
    """Three quarters of the 8x8 digits with wrong labels planted, and a clean quarter to test on."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = shuffled(len(digits.target))
    inputs = torch.tensor(digits.images, dtype=torch.float32)[order, None]
    clean = torch.tensor(digits.target)[order]
    size = len(clean) * 3 // 4
    transition, how = DEMOS[name]
    noisy = corrupt_labels(clean[:size], transition())
    rows = limit_rows(noisy, limit)
    return Source(
        Rows(inputs[rows], noisy[rows]),
        [str(digit) for digit in range(10)],
        rows,
        true_labels=clean[rows],
        test=Rows(inputs[size:], clean[size:]),
        notes=[f"scikit-learn's digits, with {_NOISE_RATE:.0%} of the training labels replaced {how}."],
    )
