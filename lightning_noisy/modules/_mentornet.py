"""MentorNet (Jiang, Zhou, Leung, Li and Fei-Fei, ICML 2018).

A mentor weights each example from its loss, and the student minimises the weighted loss, divided by
the batch size. SPADE, the paper's loop, has two branches: weights from a mentor, or stored weights
that take a gradient step on an explicit curriculum.

Departures from the authors' code: the moving quantile starts at the first batch's, not at 0; weight
decay is scaled by the previous epoch's mean weight, not the batch's, which would wait for the device;
and the progress embedding is learned.
"""

from collections.abc import Collection, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_noisy import ExampleTable, NoisyClassifier, Phase, Run, Step, saved
from lightning_noisy._checks import check_choice, check_count, check_labels, check_range, check_rate
from lightning_noisy.parts import NO_LABEL, SelectionLog, aligned_labels
from lightning_noisy.selection import Mentor, curriculum_weights, running_quantile, spade_step

_SOFT_FROM = 0.9
_CURRICULA = ("predefined", "spade", "approximate", "data-driven")


class MentorNetModule(NoisyClassifier):
    """A student whose examples are weighted by a curriculum.

    Args:
        model: The student.
        num_classes: The width of the logits.
        curriculum: ``"predefined"``: weight 1 below a moving quantile of the loss and 0 above, softened in the
            last tenth of the run. ``"spade"``: stored weights that move towards those. ``"approximate"``: a
            mentor trained to imitate them. ``"data-driven"``: a mentor that has learned which labels are right;
            the default when ``mentor`` or ``trusted_labels`` is given.
        mentor: A :class:`lightning_noisy.selection.Mentor`, or the file that ``module.mentor.save`` wrote.
            Without ``trusted_labels`` it is used as it is.
        trusted_labels: In dataset order: the true label of a few examples, and -100 for the rest. Only the mentor
            learns from them, after the burn-in and whenever the learning rate has halved.
        refit_epochs: Further epochs at which to refit it.
        quantile: Of the batch's losses, for the moving threshold λ₁.
        burn_in: The share of the run in which every weight is 1.
        dropout: The share of weights zeroed at random, during the burn-in and after it.
        spade_rate: The step size of the stored weights.
        seed: Seeds the dropout and a new mentor.
        true_labels: In dataset order, only to log the precision and recall of the weights.
        **kwargs: See :class:`NoisyClassifier`.
    """

    _share_done: float = saved("progress", 0.0)
    _threshold: Tensor = saved("threshold")
    _undropped: Tensor = saved("undropped")
    _weight_decays: Sequence[float] = saved("weight_decays", ())
    _mean_weight: float = saved("mean_weight", 1.0)
    # What the mentor is fitted on: the trusted examples' features in the last three epochs.
    _mentor_data: Sequence[Tensor] = saved("lessons", ())
    _fitted_at_rate: float = saved("fitted_at_rate", torch.inf)

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        curriculum: Literal["predefined", "spade", "approximate", "data-driven"] | None = None,
        mentor: str | Mentor | None = None,
        trusted_labels: Any = None,
        refit_epochs: Sequence[int] = (),
        quantile: float = 0.7,
        burn_in: float = 0.18,
        dropout: Sequence[float] = (0.5, 0.05),
        spade_rate: float = 0.5,
        seed: int = 0,
        true_labels: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, num_classes, **kwargs)
        taught = mentor is not None or trusted_labels is not None
        self.curriculum = check_choice(
            curriculum or ("data-driven" if taught else "predefined"), "curriculum", _CURRICULA
        )
        if taught and self.curriculum != "data-driven":
            raise ValueError(f"mentor and trusted_labels belong to the data-driven curriculum, not {curriculum!r}.")
        if len(dropout) != 2:
            raise ValueError(f"dropout must be two shares, during the burn-in and after it; got {dropout!r}.")
        self._taught = taught
        self.refit_epochs = list(refit_epochs)
        self.seed = check_count(seed, "seed", 0)
        self.quantile = check_range(quantile, "quantile", 0, 1)
        self.burn_in = check_rate(burn_in, "burn_in")
        self.dropout = [check_rate(share, "Each of dropout") for share in dropout]
        self.spade_rate = check_range(spade_rate, "spade_rate")
        self.mentor = mentor if isinstance(mentor, Mentor) else Mentor.load(mentor) if mentor else Mentor(seed=seed)
        self._trusted = None if trusted_labels is None else check_labels(trusted_labels, num_classes, "trusted_labels")
        if self._trusted is not None and not (self._trusted != NO_LABEL).any():
            raise ValueError("trusted_labels holds only -100. Give the true labels of some examples.")
        # Its weights are in the checkpoint, which must load without the file.
        self.hparams.pop("mentor", None)
        self.stored_weights = ExampleTable(fill=1).saved_as("stored_weights")
        self._features: ExampleTable | None = None
        self.restore_parts(() if self._trusted is None else ["features"])
        remedy = "Raise quantile, or lengthen burn_in."
        self._selections = SelectionLog(true_labels, num_classes, remedy=remedy).saved_as("selections")

    def restore_parts(self, keys: Collection[str]) -> None:
        # A checkpoint holds this table, but not the trusted labels that asked for it.
        if "features" in keys and self._features is None:
            self._features = ExampleTable(3, fill=-1).saved_as("features")

    def setup_run(self, run: Run) -> None:
        if self.curriculum == "data-driven" and not self._taught:
            raise ValueError("The data-driven curriculum needs trusted_labels to learn from, or a saved mentor.")

    def plan(self, run: Run) -> list[Phase]:
        if self._trusted is not None:
            self._trusted = aligned_labels(self._trusted, run, "trusted_labels")
        return [Phase("burn-in", run.scaled(self.burn_in, int(self._trusted is not None))), Phase("mentoring")]

    def parameter_groups(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.named_parameters() if not name.startswith("mentor.")]

    def begin_phase(self, run: Run) -> None:
        if self.phase.name == "mentoring" and self.curriculum == "approximate":
            self.mentor.fit_curriculum(0, _SOFT_FROM)

    def begin_epoch(self, run: Run) -> None:
        burning_in = self.phase.name == "burn-in"
        self._share_done = min(run.epoch / run.planned_epochs, 0.99)
        draws = torch.rand(run.num_examples, generator=torch.Generator().manual_seed(self.seed * 100_003 + run.epoch))
        self._undropped = (draws >= self.dropout[0 if burning_in else 1]).to(run.device)
        groups = run.optimizers[0].param_groups
        self._weight_decays = self._weight_decays or [group.get("weight_decay", 0) for group in groups]
        for group, decay in zip(groups, self._weight_decays, strict=True):
            if decay:
                group["weight_decay"] = decay * self._mean_weight
        rate = float(groups[0]["lr"])
        due = rate <= self._fitted_at_rate / 2 or run.epoch in self.refit_epochs
        if due and not burning_in and self._mentor_data:
            features, labels, correct = torch.cat(list(self._mentor_data)).split([2, 1, 1], 1)
            labels = labels[:, 0].long()
            self.mentor.fit(features, labels, self._percent_done(labels), correct[:, 0])
            self._fitted_at_rate = rate

    def example_weights(self, step: Step, losses: Tensor) -> Tensor:
        """The curriculum's weight for each example, before dropout."""
        threshold = self._threshold
        softness = float(self._share_done >= _SOFT_FROM)
        if self.curriculum == "predefined":
            return curriculum_weights(losses, threshold, softness)
        if self.curriculum == "spade":
            weights = spade_step(self.stored_weights.read(step), losses, threshold, softness, self.spade_rate)
            self.stored_weights.write(step, weights)
            return weights
        features = torch.stack([losses, losses - threshold], 1)
        return self.mentor(features, step.labels, self._percent_done(step.labels)).to(losses.dtype)

    def compute_loss(self, step: Step) -> Tensor:
        losses = torch.where(step.valid, step.losses.detach(), torch.inf)
        threshold = running_quantile(self._threshold, step.gather(losses), self.quantile, 0.5)
        self._threshold = threshold
        if self._features is not None:
            self._features.write(step, torch.stack([losses, losses - threshold, step.labels], 1))
        weights = torch.ones_like(losses)
        if self.phase.name != "burn-in":
            weights = torch.where(losses.isfinite(), self.example_weights(step, losses), 0)
        self._selections.note(step, weights)
        return step.objective(weight=weights * self._undropped[step.ids], normalise=False)

    def end_epoch(self, run: Run) -> None:
        self._mean_weight = self._selections.share
        if self._trusted is not None and self._features is not None:
            rows = (self._trusted != NO_LABEL) & (self._features.values[:, 2] >= 0)
            features = self._features.values[rows]
            if len(features):
                newest = torch.cat([features, (features[:, 2] == self._trusted[rows])[:, None]], 1)
                # Older epochs describe a student that no longer exists.
                self._mentor_data = [*self._mentor_data[-2:], newest]

    def _percent_done(self, like: Tensor) -> Tensor:
        # A data-driven mentor sees one value, so that it also serves runs of another length.
        progress = 0.18 if self.curriculum == "data-driven" else self._share_done
        return torch.full_like(like, int(progress * 100))
