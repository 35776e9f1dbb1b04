"""What every data module does with its :class:`Source`: the hold-out, the loaders, and naming an audit's rows."""

import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_noisy._checks import check_count
from lightning_noisy.app.datasets._corrections_file import LEAVING_OUT
from lightning_noisy.app.datasets._source import MIN_EXAMPLES, ROWS, Labels, Rows, Source
from lightning_noisy.app.formats import listed
from lightning_noisy.estimation import first_of, first_rows, numbered

_FOREIGN_LOADER = (
    "The training loader is not the data module's own, so the audit's index counts that loader's rows, not the file's."
)


class Split(NamedTuple):
    """The training rows that are fitted, and those held out for validation. Unlabelled rows are in neither."""

    fitted: Tensor
    held_out: Tensor


class SourceDataModule(LightningDataModule):
    """A subclass reads the source, and makes a dataset of some of its rows.

    One that ``lightning-noisy run`` uses also has ``preprocessing``, ``encoder`` and ``fingerprint()``.

    Args:
        path: What the data is called in messages and in the report.
        batch_size: Summed over all devices, so that their number does not change the result.
        seed: Seeds the hold-out and the shuffling.
        group_copies: Whether the copies of a row are held out together.
    """

    def __init__(self, path: str, batch_size: int, seed: int, group_copies: bool = True) -> None:
        super().__init__()
        self.path = path
        self.batch_size = check_count(batch_size, "batch_size")
        self.seed = seed
        self.group_copies = group_copies

    @cached_property
    def source(self) -> Source:
        """The data, which is read when it is first needed."""
        return self._read()

    @property
    def class_names(self) -> list[str]:
        return self.source.class_names

    @property
    def label_kind(self) -> str:
        """``classes``, ``multi-label``, ``sentences`` or ``masks``."""
        if self.source.kind != ROWS:
            return self.source.kind
        return "multi-label" if self.source.multi_label else "classes"

    @property
    def description(self) -> str:
        """What was read: from where, the classes, and how many examples have each role."""
        source, (fitted, held_out) = self.source, self.split
        left_out = set((~source.train.labelled).nonzero()[:, 0].tolist())
        lines = source.review.lines if source.review else {}
        dropped, to_redraw = ({row for row in left_out & lines.keys() if lines[row][3] == why} for why in LEAVING_OUT)
        # So that rounds compare, a row that is dropped stays held out.
        still = len(dropped.intersection(held_out.tolist()))
        counts = {
            "to train on": len(fitted),
            "held out": len(held_out),
            "dropped" + f" ({still:,} of them still held out)" * bool(still): len(dropped),
            "to redraw": len(to_redraw),
            "unlabelled": len(left_out.difference(dropped, to_redraw, held_out.tolist())),
            "to validate on": len(source.validation.labels) if source.validation else 0,
            "to test on": len(source.test.labels) if source.test else 0,
        }
        classes = f"{len(self.class_names):,} classes: {listed(self.class_names)}."
        rows = ", ".join(f"{count:,} {role}" for role, count in counts.items() if count)
        return "\n".join([*source.notes, *self._describe(classes, rows)])

    @property
    def given_labels(self) -> Labels:
        """Those of the training rows before any review. The held-out rows are validated against these."""
        return self.source.train.labels if self.source.review is None else self.source.review.given

    @cached_property
    def split(self) -> Split:
        labelled = self.source.train.labelled
        eligible = self._may_hold_out(labelled)
        # Drawn over all rows, so that a review leaves the rest of the hold-out as it was.
        order = torch.randperm(len(labelled), generator=torch.Generator().manual_seed(self.seed))
        count = self._num_held_out(int(eligible.sum()))
        held_out = order[eligible[order]][:count].sort().values
        if self.group_copies and count:
            groups = _whole_groups(first_rows(self.duplicates), order, eligible, labelled, count)
            # Under ten groups are too few to hold one out.
            held_out = groups if len(groups) else held_out
        return Split(labelled.index_fill(0, held_out, False).nonzero()[:, 0], held_out)

    @cached_property
    def duplicates(self) -> Tensor:
        """The number of each training row's group of copies and near copies, or -1."""
        return self._find_copies("train")

    @property
    def duplicates_in_loader(self) -> Tensor | None:
        """Those of the training loader's rows, unless a subclass has a loader of its own."""
        return self._duplicates_among(self._training_rows()) if self._has_our_loader else None

    @cached_property
    def shared_with_test(self) -> Tensor | None:
        """If there are test rows, marks the training rows that have a copy among them."""
        if self.source.test is None:
            return None
        groups, of_test = self._find_copies("train", "test").tensor_split([len(self.source.index)])
        return torch.isin(groups, of_test[of_test >= 0])

    @cached_property
    def validation(self) -> Rows:
        """The source's validation rows, or else those held out."""
        if self.source.validation is not None:
            return Rows(self._inputs_of("validation"), self.source.validation.labels)
        held_out = self.split.held_out
        return Rows(take(self._inputs_of("train"), held_out), take(self.given_labels, held_out))

    @property
    def scored_parts(self) -> dict[str, Rows]:
        """The ``validation`` rows, and any ``test`` rows."""
        parts = {"validation": self.validation}
        if self.source.test is not None:
            parts["test"] = Rows(self._inputs_of("test"), self.source.test.labels)
        return parts

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(Rows(self._inputs_of("train"), self._training_labels()), self._training_rows(), True)

    def val_dataloader(self) -> DataLoader[Any] | list[Any]:
        return self._loader(self.validation) if len(self.validation.labels) else []

    def test_dataloader(self) -> DataLoader[Any]:
        if self.source.test is None:
            raise ValueError(
                f"{self.path} has no test rows. Add x_test and y_test, a split column, or a test file or folder."
            )
        return self._loader(self.scored_parts["test"])

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.scored_parts.get("test") or Rows(self._inputs_of("train"), self.source.train.labels))

    def locate_audit(self, audit: Any) -> tuple[Any, dict[str, Any]]:
        """Give an audit the file's class names, ids and row numbers. Also returns the arguments for its ``to_html``.

        Args:
            audit: Of the training loader's rows, or of all the training rows in the file's order.
        """
        source, notes = self.source, self.description.splitlines()
        audit = replace(audit, class_names=audit.class_names or self.class_names)
        page: dict[str, Any] = {"title": f"Label audit: {Path(self.path).name}", "notes": notes}
        rows = torch.arange(len(source.index)) if len(audit.scores) == len(source.index) else self.split.fitted
        if len(rows) != len(audit.scores) or not self._has_our_loader:
            warnings.warn(_FOREIGN_LOADER, stacklevel=2)
            return audit, page | {"notes": [*notes, _FOREIGN_LOADER]}

        def show(row: int) -> Any:
            try:
                return self._show(int(rows[row]))
            except OSError:
                # An audit of masks has kept a small copy of each suspect picture, which it shows for None.
                return "(The picture can no longer be read.)" if source.kind == ROWS else None

        if source.review is not None and source.review.lines:
            audit = replace(audit, decisions=list(source.review.lines.values()))
        audit = replace(audit, file_rows=source.index[rows], ids=audit.ids or (source.ids and take(source.ids, rows)))
        shared = self.shared_with_test
        audit = replace(audit, duplicates=self._duplicates_among(rows))
        audit = replace(audit, shared_with_test=None if shared is None else shared[rows])
        return self._locate(audit, rows), page | {"show": show}

    @property
    def _has_our_loader(self) -> bool:
        return getattr(self.train_dataloader, "__func__", None) is SourceDataModule.train_dataloader

    def _duplicates_among(self, rows: Tensor) -> Tensor:
        return numbered(first_of(first_rows(self.duplicates)[rows]))

    # For subclasses

    def _read(self) -> Source:
        raise NotImplementedError

    def _dataset(self, rows: Rows, chosen: Tensor, training: bool) -> Dataset[Any]:
        """The ``chosen`` of the rows, whose inputs are those of :meth:`_inputs_of`."""
        raise NotImplementedError

    def _loader_options(self, rows: Rows) -> dict[str, Any]:
        """Such as ``collate_fn``."""
        raise NotImplementedError

    def _find_copies(self, *parts: str) -> Tensor:
        """The groups of copies among the ``train`` rows, or among those and then the ``test`` rows."""
        raise NotImplementedError

    def _inputs_of(self, part: str) -> Any:
        """Of ``train``, ``validation`` or ``test``."""
        return getattr(self.source, part).inputs

    def _describe(self, classes: str, rows: str) -> list[str]:
        """The last lines of the description."""
        shape = "x".join(map(str, self.source.train.inputs.shape[1:]))
        return [classes, f"Rows: {rows}. Inputs of size {shape}."]

    def _may_hold_out(self, labelled: Tensor) -> Tensor:
        return labelled

    def _num_held_out(self, num_eligible: int) -> int:
        if num_eligible < MIN_EXAMPLES:
            which = "labelled" if self.source.review is None else "labelled, unreviewed"
            raise ValueError(
                f"{self.path} has {num_eligible} {which} training rows; at least {MIN_EXAMPLES} are needed."
            )
        return num_eligible // 10 if self.source.validation is None else 0

    def _training_rows(self) -> Tensor:
        return self.split.fitted

    def _training_labels(self) -> Labels:
        """Of all the training rows, as the method is to see them."""
        return self.source.train.labels

    def _show(self, row: int) -> Any:
        return self.source.show(row) if self.source.show else self.source.values(row)

    def _locate(self, audit: Any, rows: Tensor) -> Any:
        """Add what else the file says about an audit of these training rows."""
        return audit

    def _loader(self, rows: Rows, chosen: Tensor | None = None, training: bool = False) -> DataLoader[Any]:
        """This process's share of each batch."""
        dataset = self._dataset(rows, torch.arange(len(rows.labels)) if chosen is None else chosen, training)
        world, rank = (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)
        # On one device too: the order then depends on the seed and the epoch alone, also after a resume.
        sampler: Any = DistributedSampler(dataset, world, rank, shuffle=training, seed=self.seed)
        # With the global generator, a loader would draw from it at another moment in a resumed fit.
        options: dict[str, Any] = {"generator": torch.Generator()} | self._loader_options(rows)
        return DataLoader(dataset, batch_size=max(1, round(self.batch_size / world)), sampler=sampler, **options)


def _whole_groups(first: Tensor, order: Tensor, eligible: Tensor, labelled: Tensor, count: int) -> Tensor:
    """Up to ``count`` eligible rows: the groups whose ``first`` rows come soonest in the ``order``."""
    sizes = first[eligible].bincount(minlength=len(first))
    # An unusually large group may not fill much of the hold-out, and one with a row that is trained on stays out of it.
    largest = max(count // 4, int(sizes[sizes > 0].median()))
    sizes[first[labelled & ~eligible]] = 0
    order = order[((sizes > 0) & (sizes <= largest))[order]]
    chosen: list[int] = []
    for row, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        # A later group may also take the last one's place, if that fills the hold-out.
        if size > count > 0 and chosen and size == count + sizes[chosen[-1]]:
            count += int(sizes[chosen.pop()])
        if size <= count:
            chosen.append(row)
            count -= size
    return (torch.isin(first, first.new_tensor(chosen)) & eligible).nonzero()[:, 0]


def take(values: Any, rows: Tensor) -> Any:
    """Those rows of a list, a tensor or ``LazyInputs``."""
    return [values[row] for row in rows.tolist()] if isinstance(values, list) else values[rows]
