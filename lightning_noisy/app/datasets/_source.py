"""What every reader returns."""

from lightning_noisy.app.columns._source import MASKS as MASKS
from lightning_noisy.app.columns._source import MIN_EXAMPLES as MIN_EXAMPLES
from lightning_noisy.app.columns._source import OTHER_CLASS as OTHER_CLASS
from lightning_noisy.app.columns._source import PARTS as PARTS
from lightning_noisy.app.columns._source import ROWS as ROWS
from lightning_noisy.app.columns._source import SENTENCES as SENTENCES
from lightning_noisy.app.columns._source import Labels as Labels
from lightning_noisy.app.columns._source import Review as Review
from lightning_noisy.app.columns._source import Rows as Rows
from lightning_noisy.app.columns._source import Source as Source
from lightning_noisy.app.columns._source import blank_like as blank_like
from lightning_noisy.app.columns._source import check_class_count as check_class_count
from lightning_noisy.app.columns._source import check_classes as check_classes
from lightning_noisy.app.columns._source import id_of_content as id_of_content
from lightning_noisy.app.columns._source import labelled_rows as labelled_rows
from lightning_noisy.app.columns._source import limit_rows as limit_rows
