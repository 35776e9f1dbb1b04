"""What runs methods through a fit, in any training loop. It does not import Lightning."""

from lightning_noisy.core._batches import (
    PASS_UNPACK,
    Unpack,
    batch_inputs,
    split_batch,
    tensors_in,
    to_device,
    try_split,
)
from lightning_noisy.core._bookkeeping import Options, bookkeeping, progress_of
from lightning_noisy.core._checkpoint import load_method, save_method
from lightning_noisy.core._engine import Batch, Engine
from lightning_noisy.core._features import FeatureHook, FeatureReader, linear_layers
from lightning_noisy.core._graph import graph_nodes
from lightning_noisy.core._ids import NEEDS_IDS, PASS_IDS, PER_RANK, ExampleIds, IdSource, Rows
from lightning_noisy.core._layers import LayerReader
from lightning_noisy.core._loaders import (
    Draw,
    count_examples,
    in_dataset_order,
    recording,
    set_sampler_epoch,
    subset_rows,
    take,
)
from lightning_noisy.core._method import DECISIONS, Method, ObjectiveMethod, decisions_of
from lightning_noisy.core._network import (
    LayerHook,
    TakesInputsWhole,
    by_dtype,
    call_network,
    check_resettable,
    copy_weights,
    evaluating,
    find_logits,
    find_submodule,
    fresh_copy,
    load_weights,
    parameters_of,
    plain_precision,
    untouched,
)
from lightning_noisy.core._part import ManagedPart, Part, move_part, saved
from lightning_noisy.core._phases import Phase, phase_at
from lightning_noisy.core._positions import Positions, class_axis, without_channel
from lightning_noisy.core._ranks import Ranks, rows_before_padding
from lightning_noisy.core._run import Run
from lightning_noisy.core._step import BaseLoss, Step
from lightning_noisy.core._tables import Buffered, ExampleParameter, ExampleTable, Summary, Tally, first_visits
from lightning_noisy.core._task import RunInfo, Scores, Task
from lightning_noisy.core._tree import walk
from lightning_noisy.core._weight_swap import WeightSwap

__all__ = [
    "BaseLoss",
    "ExampleParameter",
    "ExampleTable",
    "IdSource",
    "Method",
    "Part",
    "Phase",
    "Positions",
    "Run",
    "Step",
    "Summary",
    "Tally",
    "Task",
    "Unpack",
    "saved",
]
