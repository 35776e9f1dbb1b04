"""T-Revision (Xia et al., NeurIPS 2019).

Real data seldom has true anchor points, so T estimated from the nearest thing is off. After training
with that T, a slack matrix is learned together with the network to repair it.

Departures from the paper and its code:

- The default is the paper's Forward-R. Its Reweight-R, ``correction="reweighting"``, goes on pulling an example
  towards a wrong label after T has explained that label, and so memorises lopsided noise.
- One optimiser runs throughout, its state cleared at each phase. The paper's revision uses a new Adam
  at 5e-7; here ``revision_lr_scale`` slows the network and the slack has ``slack_lr``.
- ``T + slack`` is clamped at 0 and its rows are renormalised; the authors leave it unconstrained.
- The slack maximises the likelihood of the noisy labels. The paper trains it through the importance weight,
  whose optimum is not the true T; ``slack_loss="reweighting"`` does that. (One version of the authors' loss
  detaches the weight, and the other adds the slack once more for every row of a batch.)
- The slack reads sharpened predictions. Soft ones explain wrong labels themselves, and take T to the identity.
- The fit ends on the best network but the last slack, to which validation accuracy is nearly blind.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_noisy import Phase, Run, Step, saved
from lightning_noisy._checks import check_choice, check_lengths, check_range
from lightning_noisy.estimation import cohens_kappa
from lightning_noisy.losses import LEARNED_FLOOR, forward_loss, full_precision, reweighted_loss
from lightning_noisy.modules._learned_transition import LearnedTransitionModule
from lightning_noisy.noise import check_transition
from lightning_noisy.parts import TransitionEstimator

# If the mean of T's diagonal has a Cohen's kappa under this, forward correction has too little gradient.
_LEAST_SIGNAL = 0.3


class TRevisionModule(LearnedTransitionModule):
    """Warm up, correct by an estimated T, then revise T, all in one fit.

    Each phase starts from the best epoch of the one before, and ``fit`` ends on the best of the last,
    judged by the accuracy of ``p @ T`` on the noisy validation labels. With no validation loader a phase
    keeps its last epoch.

    Args:
        model: From inputs to logits.
        num_classes: The width of the logits.
        epochs: The lengths of warm-up, correction and revision. Default: a tenth of the run, a half,
            and the rest.
        transition: The T to start from. Default: estimated after the warm-up, in one pass.
        estimator: ``"anchors"``, ``"dual-t"``, ``"confident-learning"``, ``"hoc"``, or ``"counts"`` for the
            estimate of :class:`NoiseTracker`. The first two give way to that, with a warning, if the network is
            underfitted.
        quantile: See :func:`lightning_noisy.estimation.anchor_transition`.
        features: For ``"hoc"``, the submodule of ``model`` whose output to use. Default: the input of the last
            linear layer.
        revision_lr_scale: Multiplies the network's learning rate during revision. Keep it small: a network
            that memorises takes T towards the identity.
        slack_lr: The slack's learning rate, before any scheduler. Default: ``1e-3 / num_classes``, or 1e-5 under
            the paper's loss.
        slack_loss: What the slack minimises: ``"forward"`` correction, or the paper's ``"reweighting"``.
        correction: Of the network's loss: ``"forward"`` or ``"reweighting"``. Default: the same as ``slack_loss``,
            but reweighting if T is near chance, as after too short a warm-up.
        sharpening: The power of the predictions that the slack is fitted to; 1 leaves them as they are.
        **kwargs: See :class:`NoisyClassifier`.
    """

    initial_transition: Tensor
    _warmed_up: bool = saved("estimated", False)

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        epochs: Sequence[int] | None = None,
        transition: Sequence[Sequence[float]] | Any = None,
        estimator: str = "anchors",
        quantile: float | None = None,
        features: str | None = None,
        revision_lr_scale: float = 0.01,
        slack_lr: float | None = None,
        slack_loss: str = "forward",
        correction: str | None = None,
        sharpening: float = 4.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, num_classes, **kwargs)
        self.epochs = check_lengths(epochs, "warm-up", "reweighting", "revision")
        if self.epochs and self.epochs[0] == 0 and transition is None:
            raise ValueError(
                "T is estimated after the warm-up, but epochs gives it 0. Lengthen it or pass transition=."
            )
        self.transition_estimator = TransitionEstimator(estimator, quantile, features)
        self.estimator = estimator
        self.quantile = self.transition_estimator.quantile
        self.features = features
        if transition is None:
            self.transition_estimator.check(model, num_classes)
        self.revision_lr_scale = check_range(revision_lr_scale, "revision_lr_scale", 1e-12)
        self.slack_loss = check_choice(slack_loss, "slack_loss", ("forward", "reweighting"))
        self.correction = check_choice(correction or slack_loss, "correction", ("reweighting", "forward"))
        self._may_fall_back = correction is None
        self._near_chance = False
        self.sharpening = check_range(sharpening, "sharpening", 1)
        usual = 1e-3 / num_classes if slack_loss == "forward" else 1e-5
        self.slack_lr = usual if slack_lr is None else check_range(slack_lr, "slack_lr")
        self.given_transition = None if transition is None else check_transition(transition, num_classes).float()
        self.register_buffer(
            "initial_transition",
            torch.eye(num_classes) if self.given_transition is None else self.given_transition.clone(),
        )
        self.slack = nn.Parameter(torch.zeros(num_classes, num_classes))

    @property
    def transition_matrix(self) -> Tensor:
        """The current ``T[i, j] = P(noisy = j | clean = i)``, revision included."""
        return self.with_slack(self.initial_transition).detach()

    def estimate_transition(self, run: Run) -> Tensor:
        """T from the warmed-up network."""
        sample = self.transition_estimator.scored_sample(run, self.model)
        return self.transition_estimator.estimate(sample, run.class_names)

    def plan(self, run: Run) -> list[Phase]:
        warm_up, reweighting = run.scaled(0.1), run.scaled(0.5)
        lengths = self.epochs or (warm_up, reweighting, max(1, run.planned_epochs - warm_up - reweighting))
        return [
            Phase("warm-up", lengths[0], frozen=[self.slack]),
            Phase("reweighting", lengths[1], frozen=[self.slack]),
            Phase("revision", lengths[2], lr_scale=self.revision_lr_scale),
        ]

    def begin_phase(self, run: Run) -> None:
        self.best.restore(self)
        run.clear_optimizer_state(self.parameters())
        if self.phase.name != "warm-up" and not self._warmed_up:
            self.end_warm_up(run)
            self._warmed_up = True
            self._judge_transition()

    def begin_training(self, run: Run) -> None:
        self._judge_transition()

    def _judge_transition(self) -> None:
        kappa = cohens_kappa(float(self.initial_transition.diagonal().mean()), 1 / self.num_classes)
        self._near_chance = self._may_fall_back and kappa < _LEAST_SIGNAL

    def compute_loss(self, step: Step) -> Tensor:
        if self.phase.name == "warm-up":
            return step.losses
        transition = self.trainable_matrices(self.initial_transition[None]).squeeze(0)
        return self.reweighted_losses(step, transition.T.index_select(0, step.labels))

    def noisy_log_probs(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1) if self.phase.name == "warm-up" else super().noisy_log_probs(logits)

    def end_training(self, run: Run) -> None:
        if self.best.weights is not None:
            self.best.weights["slack"] = self.slack.detach().clone()
        super().end_training(run)

    def parameter_groups(self) -> list[dict[str, Any]]:
        # The revision phase scales every group's rate.
        return self.groups_beside(self.slack, self.slack_lr / self.revision_lr_scale)

    def end_warm_up(self, run: Run) -> None:
        """Set ``initial_transition``, from the warmed-up network unless it was given."""
        if self.given_transition is None:
            self.initial_transition.copy_(self.estimate_transition(run))

    def reweighted_losses(self, step: Step, columns: Tensor) -> Tensor:
        """The loss, given each example's ``T[:, y]``."""
        log_probs = step.logits.log_softmax(1)
        revising = self.phase.name == "revision"
        if revising and self.slack_loss == "reweighting":
            return reweighted_loss(log_probs, step.labels, columns, detach_weight=False)
        if self.correction == "forward" and not self._near_chance:
            losses = forward_loss(log_probs, columns.detach() + LEARNED_FLOOR * revising)
        else:
            losses = reweighted_loss(log_probs, step.labels, columns.detach())
        if not revising:
            return losses
        noisy = ((self.sharpening * log_probs.detach()).softmax(1) * columns).sum(1)
        # The gradient of -log(noisy) without its value, so that the logged loss compares across phases.
        return losses + (noisy.detach() - noisy) / (noisy.detach() + LEARNED_FLOOR)

    def trainable_matrices(self, matrices: Tensor) -> Tensor:
        """``[parts, C, C]`` matrices for a training step."""
        if self.phase.name != "revision":
            return matrices
        # An entry left below 0 could never rise again.
        self.slack.data.clamp_(min=-matrices.amax(0))
        return self.with_slack(matrices)

    def with_slack(self, matrices: Tensor) -> Tensor:
        """The matrices plus the slack, clamped at 0 and renormalised."""
        matrices = full_precision(matrices) + self.slack
        # Unlike a clamp, this lets an entry of exactly 0 have a gradient.
        matrices = torch.where(matrices >= 0, matrices, 0)
        return matrices / matrices.sum(-1, keepdim=True).clamp_min(1e-12)
