"""What may be said of the share of wrong labels. The log, the terminal and the page all take their words from here.

Noisy labels support only a lower bound, and a random sample an interval. So neither is ever led by the estimate.
"""

import math
from typing import NamedTuple

from lightning_noisy.audit.report import percent

#: Said wherever no random sample has been counted.
NEEDS_SPOT_CHECK = "the true rate needs a spot check"


class Headline(NamedTuple):
    """How bad the labels are and how sure that is, in sentences; and the share in a few words, for a table."""

    how_bad: str
    how_sure: str
    share: str


def bound_headline(low: float, population: str, disputed: str) -> Headline:
    """With no random sample.

    Args:
        low: The share of wrong labels that the evidence supports.
        population: What it is a share of, such as "the 120 labels".
        disputed: A clause, as from :func:`count_disputed`.
    """
    unseen = "Mistakes that follow a rule, or that most labellers share, go unseen"
    # A lower bound is rounded down.
    if bound := math.floor(1000 * low + 1e-6) / 1000:
        return Headline(
            f"At least {bound:.1%} of {population} look wrong, and {disputed}.",
            f"Judged by consistency alone, that is only a lower bound: {NEEDS_SPOT_CHECK}. {unseen}.",
            f"at least {bound:.1%}; {NEEDS_SPOT_CHECK}",
        )
    return Headline(
        f"The error rate of {population} is not known; {disputed}.",
        f"Judged by consistency alone, the lower bound is 0%: {NEEDS_SPOT_CHECK}. {unseen}, and a right label is "
        "disputed if its example is hard.",
        f"not known (lower bound 0%); {NEEDS_SPOT_CHECK}",
    )


def interval_headline(rate: float, interval: tuple[float, float], population: str, sample: str) -> Headline:
    """With the true labels of a ``sample``, such as "30 labels checked at random"."""
    low, high = map(percent, interval)
    if low == high:
        return Headline(f"{high} of {population} are wrong.", f"This rests on {sample}.", high)
    # While the sample allows that nothing is wrong, it supports no single figure.
    best = f" The best estimate is {percent(rate)}." if interval[0] >= 0.001 else ""
    return Headline(
        f"Between {low} and {high} of {population} are wrong.",
        f"The range is the 95% confidence interval from {sample}.{best}",
        f"{low} to {high} (95% interval)",
    )


def count_disputed(count: int, among: str = "") -> str:
    """A clause. ``among`` says what is counted, if that is not the labels.

    >>> count_disputed(1200), count_disputed(1, "the 50 sentences")
    ('1,200 are disputed', '1 of the 50 sentences is disputed')
    """
    return f"{f'{count:,}' if count else 'none'}{among and f' of {among}'} {'are' if count > 1 else 'is'} disputed"
