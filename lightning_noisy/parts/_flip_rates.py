"""The two flip rates of each yes-or-no label: given, or estimated during the fit."""

from typing import Any

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy.core import Part, Run, Step, Tally, saved
from lightning_noisy.estimation import count_scores, count_true_ones, estimate_flip_rates, hashed_share
from lightning_noisy.noise import check_label_rates
from lightning_noisy.tasks import YesNoTask

_HELD_OUT = 0.25
# The kinds of noise in which one of the two rates is 0.
_ZERO_RATE = {"partial": "positive_rate", "weak": "negative_rate", "positive-unlabelled": "negative_rate"}


class FlipRates(Part):
    """Rates that are ``"auto"`` come from a quarter of the examples, left out of the loss for the first epochs.

    The network cannot have memorised those labels, and scoring them takes no pass of its own. The estimate
    of the epoch that ranked them best is kept. The arguments are those of :class:`MultiLabelNoisyClassifier`.

    A review mends the surest mistakes first, and those are what the estimate rests on. So where the data module has
    ``tags_before_and_after_review``, the rates are those of the labels before it, less what it mended.
    """

    #: The current ``[2, q]`` rates, once training has begun.
    current: Tensor | None = saved("values")
    #: The log-likelihood of the held-out labels under the estimate; ``None`` while there is none.
    likelihood: float | None = saved("fit")

    def __init__(
        self,
        task: YesNoTask,
        count: int,
        noise: str,
        positive_rate: Any,
        negative_rate: Any,
        *,
        per_label: bool = False,
        estimation_epochs: int | None = None,
    ) -> None:
        rates = {"positive_rate": positive_rate, "negative_rate": negative_rate}
        if name := _ZERO_RATE.get(noise):
            if (_read(rates[name], None, name) > 0).any():
                raise ValueError(
                    f"noise={noise!r} means that {name} is 0, got {rates[name]!r:.80}. Leave {name} unset."
                )
            rates[name] = 0.0
        known = torch.stack([_read(rate, count, name) for name, rate in rates.items()])
        if noise == "random":
            if (known[0] - known[1]).abs().max() > 0:
                raise ValueError(
                    f"Random noise has one rate, got positive_rate={positive_rate!r:.80} and "
                    f"negative_rate={negative_rate!r:.80}. Give one of them, or pass noise='class-conditional'."
                )
            known = known[0].fmax(known[1]).expand(2, -1)
        if (total := float(known.nan_to_num().sum(0).max())) >= 1:
            raise ValueError(
                f"positive_rate + negative_rate must be below 1, got {total:g}. "
                "At 1 the labels carry no information; above it, swap 0 and 1."
            )
        self.estimated = bool(known.isnan().any())
        self.task = task
        self._known = known
        self._equal = noise == "random"
        self._per_label = per_label
        self.estimation_epochs = estimation_epochs
        if estimation_epochs is not None:
            check_count(estimation_epochs, "estimation_epochs")
        self._epochs = 0
        self._review: Tensor | None = None
        self._counts = Tally().saved_as("counts")

    @property
    def values(self) -> Tensor:
        """``[2, q]``: the positive and the negative rates. One not yet estimated is 0."""
        return self._known.nan_to_num() if self.current is None else self.current

    def trained_on(self, step: Step) -> Tensor:
        """The step's valid rows that are not held out."""
        if step.epoch >= self._epochs:
            return step.valid
        assert step.ids is not None
        return step.valid & hashed_share(step.ids, 1 - _HELD_OUT)

    def begin_training(self, run: Run) -> None:
        if self.estimated:
            self._epochs = self.estimation_epochs or run.scaled(0.5)
            review = getattr(getattr(run.trainer, "datamodule", None), "tags_before_and_after_review", None)
            self._review = None if review is None else review.to(run.device)
            run.warn_if_too_short(self, self._epochs + 1, "(to estimate the rates, then train on every example)")

    def prepare(self, run: Run) -> None:
        self.current = self._known.nan_to_num().to(run.device)

    def observe(self, step: Step) -> None:
        if step.epoch < self._epochs:
            scores, labels = self.task.columns(step.logits.detach(), step.labels)
            if self._review is not None:
                labels = self._review[0, step.ids]
            counted = (labels != NO_LABEL) & (step.valid & ~self.trained_on(step))[:, None]
            self._counts.add("counts", count_scores(scores, labels == 1, counted))

    def end_epoch(self, run: Run) -> None:
        for counts in self._counts.take().values():
            if counts.any():
                values, fit = estimate_flip_rates(counts, self._known, equal=self._equal, per_label=self._per_label)
                if fit > (-torch.inf if self.likelihood is None else self.likelihood):
                    values = values.to(run.device)
                    self.current = values if self._review is None else self._left_after_review(values, *self._review)
                    self.likelihood = fit
        for name, rates in zip(("positive_rate", "negative_rate"), self.values, strict=True):
            run.log(name, rates.mean())

    def _left_after_review(self, rates: Tensor, before: Tensor, after: Tensor) -> Tensor:
        observed = (before != NO_LABEL).sum(0)
        true_ones = count_true_ones((before == 1).sum(0), observed, *rates)
        sizes = torch.stack([true_ones, observed - true_ones]).clamp_min(1)
        mended = torch.stack([((before == wrong) & (after == 1 - wrong)).sum(0) for wrong in (0, 1)])
        return (rates - mended / sizes).clamp_min(0).where(self._known.isnan().to(rates.device), rates)


def _read(rate: Any, count: int | None, name: str) -> Tensor:
    if not isinstance(rate, str):
        count = count or torch.as_tensor(rate).numel()
        return check_label_rates(rate, count, name).float().expand(count)
    if rate != "auto":
        raise ValueError(f"{name} must be 'auto' or a number in [0, 1), got {rate!r}.")
    return torch.full((count or 1,), torch.nan)
