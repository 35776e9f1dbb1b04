"""The methods that are modules, a file each, and the bases that they share. Import the methods from the package."""

from lightning_noisy.modules._binary import BinaryNoisyClassifier
from lightning_noisy.modules._co_teaching import CoTeachingModule
from lightning_noisy.modules._co_teaching_plus import CoTeachingPlusModule
from lightning_noisy.modules._decoupling import DecouplingModule
from lightning_noisy.modules._dividemix import DivideMixModule
from lightning_noisy.modules._elr_plus import ELRPlusModule
from lightning_noisy.modules._fine_tuning import FineTuningModule
from lightning_noisy.modules._flips import FlipClassifier
from lightning_noisy.modules._jocor import JoCoRModule
from lightning_noisy.modules._learned_transition import LearnedTransitionModule
from lightning_noisy.modules._low_rank import LowRankHead
from lightning_noisy.modules._mentornet import MentorNetModule
from lightning_noisy.modules._multi_label import MultiLabelNoisyClassifier
from lightning_noisy.modules._pes_semi import PESSemiModule
from lightning_noisy.modules._promix import ProMixModule
from lightning_noisy.modules._ptd import PTDModule
from lightning_noisy.modules._small_loss import SmallLossModule
from lightning_noisy.modules._t_revision import TRevisionModule
from lightning_noisy.modules._two_networks import TwoNetworkModule
from lightning_noisy.modules._volminnet import VolMinNetModule

__all__ = ["FlipClassifier", "LearnedTransitionModule", "SmallLossModule", "TwoNetworkModule"]
