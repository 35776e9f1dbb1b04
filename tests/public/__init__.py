"""Stand-ins for the public LightningModules listed in SOURCES.md. `SHAPES[name](noise)` builds one."""

from . import shapes_graph, shapes_image, shapes_medical, shapes_signal, shapes_tabular, shapes_text
from .common import SHAPES, StandIn

__all__ = ["SHAPES", "StandIn"]
