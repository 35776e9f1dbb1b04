"""State that each rank gathers from its own steps: per-example tables, and sums."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from lightning_noisy._checks import check_range
from lightning_noisy.core._part import ManagedPart, saved
from lightning_noisy.core._ranks import Ranks
from lightning_noisy.core._run import Run
from lightning_noisy.core._step import Step

# Tables are merged this many bytes at a time, so that merging needs little memory of its own.
_MERGE_BYTES = 32 << 20
_BUFFER_VALUES = 1 << 18
_BUFFER_STEPS = 512


class ExampleTable(ManagedPart):
    """One value or row per training example. Assign it to an attribute of a callback or module.

    Each rank sees its own writes at once, and the others' from the end of the epoch. If several ranks
    wrote a row, the highest rank's value stands.

    Args:
        width: ``None`` for one value per example, a row length, or ``"classes"`` for one per class.
        fill: The value before the first write.
        dtype: The type stored.
    """

    _stored: Tensor | None = saved("rows")

    def __init__(
        self,
        width: int | Literal["classes"] | None = None,
        *,
        fill: float = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.width = width
        self.fill = fill
        self.dtype = dtype
        self._written: Tensor | None = None
        self._changed = False

    @property
    def values(self) -> Tensor:
        """The whole table in dataset order. Edit it in place only with values equal on every rank."""
        return self._rows[:-1]

    @property
    def allocated(self) -> bool:
        """Whether the table exists, as it does from the first training step on."""
        return self._stored is not None

    def read(self, step: Step) -> Tensor:
        """The rows of this step's examples."""
        assert step.ids is not None
        return self._rows.index_select(0, step.ids)

    def write(self, step: Step, values: Tensor) -> None:
        """Store a row per example. Padding, unlabelled examples and non-finite rows are skipped."""
        self._rows.index_copy_(0, self._slots(step, values), values.detach().to(self._rows.dtype))

    def _slots(self, step: Step, values: Tensor) -> Tensor:
        """Where each row goes. Those to skip land in a spare last row, so that no shape depends on the data."""
        assert step.ids is not None
        keep = step.valid
        if values.is_floating_point():
            keep = keep & ((values if values.ndim == 1 else values.sum(1)).abs() < torch.inf)
        slots = torch.where(keep, step.ids, self._rows.shape[0] - 1)
        if self._written is not None:
            self._written.index_fill_(0, slots, True)
            self._changed = True
        return slots

    @property
    def _rows(self) -> Tensor:
        if self._stored is None:
            raise RuntimeError("An ExampleTable exists from the first training step on; use it after that.")
        return self._stored

    def _shape(self, num_examples: int, num_classes: int) -> tuple[int, ...]:
        width = num_classes if isinstance(self.width, str) else self.width
        return (num_examples + 1,) if width is None else (num_examples + 1, width)

    def bytes_needed(self, num_examples: int, num_classes: int) -> int:
        return (self._stored is None) * math.prod(self._shape(num_examples, num_classes)) * self.dtype.itemsize

    def allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        if self._stored is None:
            shape = self._shape(num_examples, num_classes)
            self._stored = torch.full(shape, self.fill, dtype=self.dtype, device=device)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._written = torch.zeros(num_examples + 1, dtype=torch.bool, device=device)

    def reset(self) -> None:
        super().reset()
        self._written = None
        self._changed = False

    def merge(self, ranks: Ranks) -> None:
        if ranks.world == 1 or self._written is None:
            return
        if not ranks.max(torch.tensor(int(self._changed), device=ranks.device)):
            return
        table = self.values.view(len(self.values), -1).view(torch.uint8)
        length = max(_MERGE_BYTES // table.shape[1], 1)
        for raw, written in zip(table.split(length), self._written[:-1].split(length), strict=True):
            owner = ranks.max(written.int() * (ranks.rank + 1))[:, None]
            # One rank contributes each row, so summing raw bytes is exact for every dtype.
            raw.copy_(torch.where(owner > 0, ranks.sum(raw * (owner == ranks.rank + 1)), raw))
        self._written.zero_()
        self._changed = False


class ExampleParameter(ExampleTable):
    """A trainable value or row per example. What :meth:`read` returns takes a step of plain SGD after each batch.

    The gradient is that of the objective over the global batch, whatever the Trainer's loss scaling, accumulation
    and clipping. The user's optimiser is not involved, and only the batch's rows are touched.

    Args:
        width: See :class:`ExampleTable`.
        lr: The learning rate. It is an attribute, for a schedule to set in ``begin_epoch``.
        fill: The mean of the initial values.
        std: Their standard deviation.
        seed: Seeds them.
    """

    def __init__(
        self,
        width: int | Literal["classes"] | None = None,
        *,
        lr: float,
        fill: float = 0,
        std: float = 0,
        seed: int = 0,
    ) -> None:
        super().__init__(width, fill=fill)
        self.lr = check_range(lr, "lr")
        self._std = check_range(std, "std")
        self._seed = seed
        self._leaves: list[Tensor] = []

    def read(self, step: Step) -> Tensor:
        """The rows of this step's examples, with a gradient."""
        self._leaves.append(super().read(step).requires_grad_())
        return self._leaves[-1]

    def prepare(self, run: Run) -> None:
        if self._std:
            draws = torch.randn(self.values.shape, generator=torch.Generator().manual_seed(self._seed))
            self.values.add_(draws.to(self.values.device), alpha=self._std)

    def end_step(self, run: Run) -> None:
        self._leaves = []

    def descend(self, step: Step, loss: Tensor, world: int) -> None:
        """Take the step of SGD. The engine calls this."""
        # This goes back only as far as the rows, and never through the network or its wrapper.
        if self._leaves and loss.requires_grad:
            for gradient in torch.autograd.grad(loss, self._leaves, retain_graph=True, allow_unused=True):
                if gradient is not None:
                    # The loss is scaled up by the number of ranks, over which DDP averages.
                    self._rows.index_add_(0, self._slots(step, gradient), gradient, alpha=-self.lr / world)


class Tally(ManagedPart):
    """Named sums over the steps and ranks of an epoch, for diagnostics that cost no synchronisation.

    Every rank must add to the same names.
    """

    def __init__(self) -> None:
        self._local: dict[str, Tensor] = {}

    def add(self, name: str, values: Tensor) -> None:
        """Add to a sum."""
        values = values.detach()
        self._local[name] = self._local[name] + values if name in self._local else values

    def take(self) -> dict[str, Tensor]:
        """In ``end_epoch``: return the sums and start again."""
        sums = dict(self.memory)
        self.memory.clear()
        return sums

    def reset(self) -> None:
        super().reset()
        self._local = {}

    def merge(self, ranks: Ranks) -> None:
        for name in sorted(self._local):
            self.memory[name] = self.memory.get(name, 0) + ranks.sum(self._local.pop(name))


class Buffered(ManagedPart):
    """Buffers per-step tensors and processes many steps at once, which costs about as much as processing one."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, ...]] = []
        self._pending_values = 0

    def _process(self, *columns: Tensor) -> None:
        raise NotImplementedError

    def _buffer(self, *columns: Tensor) -> None:
        """The first column should be the largest. None may carry a gradient or change afterwards."""
        self._pending.append(columns)
        self._pending_values += columns[0].numel()
        if self._pending_values >= _BUFFER_VALUES or len(self._pending) >= _BUFFER_STEPS:
            self.flush()

    def flush(self) -> None:
        pending = self._pending
        self._pending = []
        self._pending_values = 0
        if pending:
            self._process(*map(torch.cat, zip(*pending, strict=True)))

    def reset(self) -> None:
        super().reset()
        self._pending = []
        self._pending_values = 0


class Summary(Buffered):
    """A sum over the steps and ranks of an epoch that costs a step no tensor operation.

    Args:
        summarise: From the tensors given to :meth:`add`, those of many steps joined end to end, to a sum over rows.
    """

    def __init__(self, summarise: Callable[..., Tensor]) -> None:
        super().__init__()
        self._summarise = summarise
        self._sums = Tally().saved_as("sums")

    def add(self, *columns: Tensor) -> None:
        """Note a step's tensors, the largest first. None may carry a gradient or change afterwards."""
        self._buffer(*columns)

    def take(self) -> Tensor | None:
        """In ``end_epoch``: return the sum, if anything was added, and start again."""
        return self._sums.take().get("sum")

    def _process(self, *columns: Tensor) -> None:
        self._sums.add("sum", self._summarise(*columns))


def first_visits(ids: Tensor, valid: Tensor) -> Tensor:
    """A sampler may repeat an example. Keeping one visit makes all tables take the same one."""
    ordered, order = torch.where(valid, ids, -1).sort(stable=True)
    repeated = torch.cat([valid.new_zeros(min(len(ids), 1)), ordered[1:] == ordered[:-1]])
    return valid & ~torch.empty_like(valid).scatter_(0, order, repeated)
