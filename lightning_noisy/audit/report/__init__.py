"""The one report page. It knows no kind of label: an audit hands it figures, tables and cards."""

from lightning_noisy.audit.report._examples import as_image, as_tensor, colour, data_url, display
from lightning_noisy.audit.report._page import COLUMNS, SPOT_CHECK, SUSPECTS, Cards, Figure, Summary, write_page
from lightning_noisy.audit.report._sections import Cell, Matrix, Section, Table, percent

__all__ = [
    "COLUMNS",
    "SPOT_CHECK",
    "SUSPECTS",
    "Cards",
    "Cell",
    "Figure",
    "Matrix",
    "Section",
    "Summary",
    "Table",
    "as_image",
    "as_tensor",
    "colour",
    "data_url",
    "display",
    "percent",
    "write_page",
]
