"""Co-teaching (Han et al., NeurIPS 2018).

Networks fit right labels before wrong ones, so a small loss marks a label as probably right. Each of
two networks picks its small-loss examples and the other learns from them, which keeps either from
confirming its own mistakes.

We follow the paper where its code differs: the loss is a plain mean (the code divides by the count
twice), the number kept is rounded up, and the forget rate reaches the noise rate at ``ramp_epochs``,
not an epoch earlier.
"""

from torch import Tensor

from lightning_noisy import Step
from lightning_noisy.modules._small_loss import SmallLossModule


class CoTeachingModule(SmallLossModule):
    """Two networks that teach each other their small-loss examples.

    ``CoTeachingModule(model, peer, num_classes, *, noise_rate="auto", ramp_epochs=None, class_aware=False,
    true_labels=None, ...)``. Override :meth:`select` to change the selection rule.
    """

    def compute_loss(self, step: Step) -> Tensor:
        a, b = step.networks
        picked_by_a, picked_by_b = self.choose(step, a.losses, b.losses)
        return a.objective(weight=picked_by_b) + b.objective(weight=picked_by_a)
