"""The methods that are modules, written with public names only. These are the bases that they share."""

from lightning_noisy.modules._flips import FlipClassifier
from lightning_noisy.modules._learned_transition import LearnedTransitionModule
from lightning_noisy.modules._small_loss import SmallLossModule
from lightning_noisy.modules._two_networks import TwoNetworkModule

__all__ = ["FlipClassifier", "LearnedTransitionModule", "SmallLossModule", "TwoNetworkModule"]
