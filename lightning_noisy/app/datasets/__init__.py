"""From files to a source of examples, and from that to a data module."""

from lightning_noisy.app.datasets._blend_callback import BlendCallback, add_blend
from lightning_noisy.app.datasets._digits import DEMOS
from lightning_noisy.app.datasets._mask_folders import find_folder, list_pictures, sort_files
from lightning_noisy.app.datasets._module import FileDataModule, as_list, preprocess, read_inputs
from lightning_noisy.app.datasets._position_callback import PositionDataCallback
from lightning_noisy.app.datasets._position_kind import find_kind
from lightning_noisy.app.datasets._position_module import PositionDataModule
from lightning_noisy.app.datasets._position_scores import CAPTIONS, Forward, each_logits, predict_positions
from lightning_noisy.app.datasets._sentences import ids_of
from lightning_noisy.app.datasets._source import MASKS, ROWS, SENTENCES, Review, Rows, Source, labelled_rows
from lightning_noisy.app.datasets._source_module import SourceDataModule
from lightning_noisy.app.datasets._stray_masks import find_stray_masks
from lightning_noisy.app.datasets._torchvision import TorchvisionDataModule
from lightning_noisy.app.datasets._trust_corrections import TrustCorrections
from lightning_noisy.app.datasets._unlabelled import read_unlabelled
