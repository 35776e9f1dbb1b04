"""What every audit is and does, whatever the kind of label."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy._files import escape_formula, write_csv, write_text
from lightning_noisy.audit._apply import apply_audit
from lightning_noisy.audit._headline import Headline, bound_headline, count_disputed, interval_headline
from lightning_noisy.audit._indexes import as_names
from lightning_noisy.audit._other_issues import OtherIssues
from lightning_noisy.audit.report import (
    SPOT_CHECK,
    SUSPECTS,
    Cards,
    Cell,
    Figure,
    Section,
    Summary,
    write_page,
)
from lightning_noisy.posterior import Checked

if TYPE_CHECKING:
    import pandas as pd

#: From a dataset position to what to display.
Show = Callable[[int], Any] | None
#: The most examples in a report's spot check.
QUEUE_SIZE = 100
#: The metadata of a field that a checkpoint leaves out, because its owner can supply it again.
NOT_SAVED = {"saved": False}
# With fewer examples checked at random, the spot check is the next step.
_ENOUGH_CHECKED = 30
# Held-out rows, which alone can vouch for a model, are drawn at about this multiple of their share.
_HELD_OUT_PACE = 2.25
_CSV_CHUNK = 1 << 16


class Wording(NamedTuple):
    """The nouns in which an audit speaks.

    Attributes:
        example: One row of the dataset.
        labels: What the noise rate is a share of.
        entries: What is ranked and flagged.
    """

    example: str = "example"
    labels: str = "labels"
    entries: str = "labels"

    @property
    def examples(self) -> str:
        return f"{self.example}s"


@dataclass(kw_only=True, eq=False)
class Audit(ABC):
    """Which labels to re-check. Every tensor is in dataset order, on the CPU.

    A subclass is the view of one kind of label: it says which examples were seen, which columns describe them, and
    how the report shows one. The ranking, the queues, the summary and the files are the same for all.

    Attributes:
        scores: From 0 to 1; higher is more suspect. The first dimension is the examples.
        flagged: The top of the ranking: the labels worth a second look.
        noise_rate: The estimated share of wrong labels. Without verified rows it can be far off, either way.
        noise_interval: With verified rows, a 95% confidence interval for it. Without, it starts at the lower bound
            that the evidence supports, and its upper end is only a guess.
        num_verified: How many randomly drawn examples the estimate rests on.
        class_names: Shown in place of class numbers.
        ids: Shown beside each position, such as file names.
        caveat: A few sentences if the predictions say too little about the noise rate, and otherwise ``None``.
        duplicates: If there were features, the number of each row's group of copies and near copies, or -1.
        outliers: If there were features, from 0 to 1; high for a row that resembles no class.
        shared_with_test: If there is a test part, marks the rows that have a copy in it.
    """

    scores: Tensor
    flagged: Tensor
    noise_rate: float
    noise_interval: tuple[float, float]
    num_verified: int = 0
    class_names: Sequence[str] | None = None
    ids: Sequence[str] | None = field(default=None, repr=False, metadata=NOT_SAVED)
    caveat: str | None = None
    duplicates: Tensor | None = field(default=None, repr=False)
    outliers: Tensor | None = field(default=None, repr=False)
    shared_with_test: Tensor | None = field(default=None, repr=False, metadata=NOT_SAVED)
    # The examples whose true labels are known.
    checked: Checked | None = field(default=None, repr=False)
    # What the report draws unless it is given other curves.
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict, repr=False)

    # The rest says where the examples came from. Whoever read them sets it, with `dataclasses.replace`.
    # Each example's row in its file, if the dataset is only part of that file.
    file_rows: Tensor | None = field(default=None, repr=False, metadata=NOT_SAVED)
    # The pandas index of the inputs, with an entry for each example.
    frame_index: Any = field(default=None, repr=False, metadata=NOT_SAVED)
    # The rows that the model did not train on.
    held_out: Tensor | None = field(default=None, repr=False, metadata=NOT_SAVED)
    # The lines of earlier rounds' corrections, if they came from files.
    decisions: Sequence[Sequence[Any]] | None = field(default=None, repr=False, metadata=NOT_SAVED)
    # The labels as they were before a review corrected any.
    given_labels: Tensor | None = field(default=None, repr=False, metadata=NOT_SAVED)
    # How many labels a review has already changed.
    num_corrected: int = field(default=0, repr=False, metadata=NOT_SAVED)
    # On how many true labels the rate was counted, if those are not known to be a random sample.
    num_counted: int = field(default=0, repr=False, metadata=NOT_SAVED)

    # How many suspects the report lists by default.
    _TOP: ClassVar[int] = 200

    @property
    @abstractmethod
    def seen(self) -> Tensor:
        """Marks the examples that have a label and a score."""

    @property
    def wording(self) -> Wording:
        """The nouns of the summary and the report."""
        return Wording()

    @property
    def ranking(self) -> Tensor:
        """Dataset positions, most suspect first."""
        return self._ranked_entries()

    def sample(self, n: int, seed: int = 0) -> list[int]:
        """Examples to check for ``verified=``, drawn at random from those not yet verified. Check them in order."""
        turns = sample_turns(len(self.scores), seed)
        if self.held_out is not None:
            turns[self.held_out] /= _HELD_OUT_PACE
        # Reviewed rows stay in: without them the rest would not be a random sample.
        candidates = self.seen.clone()
        if self.checked is not None:
            candidates[self.checked.rows[self.checked.verified]] = False
        return _first(n, turns, candidates)

    def next_to_review(self, n: int, seed: int = 0) -> list[int]:
        """Unchecked examples whose review should help the model most, for ``reviewed=``."""
        return _first(n, self._review_turns(seed), self._worth_reviewing())

    def summary(self) -> Summary:
        """Three sentences: how bad the labels are, how sure that is, and what to do next."""
        how_bad, how_sure = self._how_bad(), self._headline().how_sure
        if self.num_verified < _ENOUGH_CHECKED and self._spot_check(QUEUE_SIZE):
            step = f"Next, do the spot check of random {self.wording.examples}: it measures the true share."
            return Summary(how_bad, how_sure, step, SPOT_CHECK)
        return Summary(how_bad, how_sure, *self._after_spot_check())

    def overview(self) -> dict[str, str]:
        """By caption, what a table can say of the share of wrong labels, and of any copies and outliers."""
        lines = {f"Estimated wrong {self.wording.labels}": self._headline().share}
        return lines | {caption: f"{count:,}" for caption, count in self._other_issues().counts().values()}

    def metrics(self) -> dict[str, float]:
        """The headline figures, under their names in ``metrics.json``."""
        metrics = {"estimated_noise_rate": self.noise_rate, "flagged": int(self.flagged.sum())}
        if self.num_corrected:
            metrics["corrected"] = self.num_corrected
        if self.num_verified:
            metrics |= {"verified": self.num_verified, **_interval_ends("estimated_noise_rate", self.noise_interval)}
        for figure in self._figures():
            if figure.metric is not None:
                metrics |= {figure.metric: figure.value, **_interval_ends(figure.metric, figure.interval)}
        return metrics | {name: count for name, (_, count) in self._other_issues().counts().items()}

    def to_frame(self, *, ids: Sequence[Any] | None = None) -> pd.DataFrame:
        """The table of :meth:`to_csv`, under the index of pandas inputs."""
        import pandas as pd

        if ids is not None:
            return self._with_ids(ids).to_frame()
        entries = self._ranked_entries()
        table = self._table(entries)
        if self.frame_index is None:
            return pd.DataFrame(table)
        # pandas refuses to sort or merge by a name that is both a column's and the index's.
        names = [None if name in table else name for name in self.frame_index.names]
        return pd.DataFrame(table, self.frame_index[self._rows_of(entries).numpy()].set_names(names))

    def apply(self, table: Any, *, label: Any = None, policy: str = "auto") -> Any:
        """A cleaned copy of the audited DataFrame or Hugging Face dataset, with every row in its place.

        The labels' column holds the cleaned label; ``original_label`` and ``label_change`` are added. A table with
        other rows, or in another order, is refused, and so are labels per token or pixel.

        Args:
            table: It is not changed.
            label: The labels' column, if they do not identify it; for tags, perhaps a list with a column for each. For
                a crowd it may name a new column.
            policy: Checked labels always win. Besides, ``"auto"`` takes the suggestions that the evidence supports, or
                a crowd's consensus; ``"relabel"`` takes every suggestion, ``"drop"`` empties every flagged label, and
                ``"checked"`` changes nothing else.
        """
        return apply_audit(self, table, label, policy)

    def to_csv(self, path: str | os.PathLike[str], *, ids: Sequence[Any] | None = None) -> None:
        """Write the ranking, most suspect first: ``index``, ``id``, and the columns that the kind of label has.

        ``ids`` has a name for each example. Text that a spreadsheet would run as a formula gets a leading apostrophe.
        """
        if ids is not None:
            return self._with_ids(ids).to_csv(path)
        write_csv(path, map(self._table, self._ranked_entries().split(_CSV_CHUNK)), score="{:.7g}")

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        show: Callable[[int], Any] | None = None,
        ids: Sequence[Any] | None = None,
        title: str = "Label audit",
        facts: Mapping[str, str] | None = None,
        top: int | None = None,
        curves: Mapping[str, Sequence[float]] | None = None,
        comparison: Mapping[str, Tensor] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """Write a report as one offline file, in which a reviewer can check labels.

        Args:
            path: Where to write it.
            show: From a dataset position to what to display: a PIL image, an image tensor or text. With labels per
                token, a sentence's words: one for each labelled position or for each token.
            ids: A name for each example.
            title: The heading.
            facts: More headline figures, by name.
            top: How many suspects to list: by default 500 with one class per example, and otherwise 200. The other
                queues have as many, up to 100.
            curves: A value per epoch, by name. Names with "accuracy" share a chart, as do those with "loss".
            comparison: Two entries, the method and then its baseline: by name, a bool vector of the held-out
                rows that each got right. The report says whether the difference is within chance.
            notes: Sentences to print, such as what was read.
        """
        if show is not None and not callable(show):
            raise TypeError(f"show must be a function of a position, got {show!r:.60}. Pass lambda i: examples[i].")
        if ids is not None:
            page: dict[str, Any] = {"facts": facts, "curves": curves, "comparison": comparison, "notes": notes}
            return self._with_ids(ids).to_html(path, show=show, title=title, top=top, **page)
        top = self._TOP if top is None else check_count(top, "top", 0)
        queues = self._queues(top)
        # The suspects come first, since a browser without JavaScript shows only those.
        listed = dict.fromkeys(entry for queue in reversed(queues.values()) for entry in queue)
        places = {entry: place for place, entry in enumerate(listed)}
        entries = torch.tensor(list(listed), dtype=torch.long)
        captions = self._identify(self._rows_of(entries)) | {"score": self.scores.flatten()[entries].tolist()}
        other_issues = self._other_issues()
        write_page(
            path,
            self._cards(entries, show, top),
            captions=[dict(zip(captions, values, strict=True)) for values in zip(*captions.values(), strict=True)],
            queues={name: [places[entry] for entry in queue] for name, queue in queues.items()},
            decisions=self._earlier_decisions(),
            curves=self.curves if curves is None else curves,
            comparison=comparison,
            audit=self,
            title=title,
            summary=self.summary(),
            flagged=int(self.flagged.sum()),
            total=self._num_entries(),
            figures=self._figures(),
            facts={caption: f"{count:,}" for caption, count in other_issues.counts().values()} | dict(facts or {}),
            sections=self._sections(queues[SUSPECTS], show),
            other_sections=other_issues.tables(lambda rows: self._example_cells(rows, show)),
            has_examples=show is not None,
            learned_from=self._learned_from(),
            notes=[notes] if isinstance(notes, str) else notes,
        )

    def write(
        self, folder: str | os.PathLike[str], *, metrics: Mapping[str, float] | None = None, **page: Any
    ) -> dict[str, float]:
        """Write ``issues.csv``, ``report.html`` and ``metrics.json``, and return the figures of the last.

        Args:
            folder: It is made if need be.
            metrics: More figures for ``metrics.json``.
            page: Arguments of :meth:`to_html`.
        """
        figures = {**self.metrics(), **(metrics or {})}
        self.to_csv(Path(folder, "issues.csv"), ids=page.get("ids"))
        self.to_html(Path(folder, "report.html"), **page)
        # JSON has no NaN.
        finite = {name: value if value == value else None for name, value in figures.items()}
        write_text(Path(folder, "metrics.json"), json.dumps(finite, indent=2) + "\n")
        return figures

    # What a view must give. An entry is a place in the flattened scores: with one score per example, its row.

    @abstractmethod
    def _columns(self, entries: Tensor) -> dict[str, list[Any]]:
        """The columns of the table after ``index`` and ``id``."""

    @abstractmethod
    def _cards(self, entries: Tensor, show: Show, top: int) -> Cards:
        """How the report shows these entries."""

    # What a view may change.

    def _sections(self, suspects: list[int], show: Show) -> list[Section]:
        """The report's tables. They may link to the ``suspects`` that it lists."""
        return []

    def _figures(self) -> list[Figure]:
        """What checked labels have measured, besides the rate."""
        return []

    def _labels_to_compare(self) -> Tensor | None:
        """A label for each example, or a row of them, if copies should have the same."""
        return None

    def _label_text(self, row: int) -> str:
        return ""

    def _ranked_entries(self) -> Tensor:
        return self.scores.flatten().argsort(descending=True, stable=True)

    def _num_entries(self) -> int:
        return int(self.seen.sum())

    def _review_turns(self, seed: int) -> Tensor:
        """A key for each example, by which the lowest is reviewed first."""
        return -self.scores.reshape(len(self.scores), -1).sum(1)

    def _worth_reviewing(self) -> Tensor:
        return self.seen & self._unchecked()

    def _queues(self, top: int) -> dict[str, list[int]]:
        """The entries of each of the report's queues, with the suspects last."""
        return {SPOT_CHECK: self._spot_check(min(top, QUEUE_SIZE)), SUSPECTS: self._suspects()[:top].tolist()}

    def _spot_check(self, size: int) -> list[int]:
        """The random examples that the report can ask about."""
        return self.sample(size)

    def _earlier_decisions(self) -> Sequence[Sequence[Any]]:
        return self.decisions or ()

    def _learned_from(self) -> str | None:
        """What the model knew besides the given labels, which may make it disagree with them."""
        return None if self.checked is None else "checked labels"

    def _population(self) -> str:
        """What the noise rate is a share of, after "of the"."""
        since = f", with {self.num_corrected:,} already corrected," if self.num_corrected else ""
        return f"{self._num_entries():,} {self.wording.labels}{since}"

    def _headline(self) -> Headline:
        population, words = f"the {self._population()}", self.wording
        if self.num_verified:
            noun = words.entries.removesuffix("s") if self.num_verified == 1 else words.entries
            sample = f"{self.num_verified:,} {noun} checked at random"
        elif self.num_counted:
            sample = f"the {self.num_counted:,} rows with a true label, if those are random"
        else:
            among = "" if words.labels.endswith(words.entries) else f"the {self._num_entries():,} {words.entries}"
            return bound_headline(self.noise_interval[0], population, count_disputed(int(self.flagged.sum()), among))
        return interval_headline(self.noise_rate, self.noise_interval, population, sample)

    def _how_bad(self) -> str:
        return self._headline().how_bad

    def _after_spot_check(self) -> tuple[str, str]:
        """The next step and its queue."""
        if len(self._suspects()):
            return "Next, decide about the suspects, and train again with your decisions.", SUSPECTS
        return f"No suspect {self.wording.example} is left to decide about.", SUSPECTS

    # What all views share.

    @property
    def _has_measured_noise(self) -> bool:
        """Whether enough labels were checked at random, and some found wrong, for T to be more than a guess."""
        return self.num_verified >= _ENOUGH_CHECKED and self.noise_interval[0] > 0

    def _unchecked(self) -> Tensor:
        unchecked = torch.ones(len(self.scores), dtype=torch.bool)
        if self.checked is not None:
            unchecked[self.checked.rows] = False
        return unchecked

    def _suspects(self) -> Tensor:
        """The flagged entries of unchecked examples, most suspect first."""
        entries = self.flagged.flatten().nonzero()[:, 0]
        entries = entries[self._unchecked()[self._rows_of(entries)]]
        return entries[self.scores.flatten()[entries].argsort(descending=True, stable=True)]

    def _rows_of(self, entries: Tensor) -> Tensor:
        return entries // self.scores.shape[1:].numel()

    def _name(self, label: int) -> str | int | None:
        if label == NO_LABEL:
            return None
        return label if self.class_names is None else self.class_names[label]

    def _class_cells(self, count: int) -> list[str]:
        """The classes as the corrections spell them. Only a run reads those, and knows the apostrophe."""
        names = [str(self._name(label)) for label in range(count)]
        return list(map(escape_formula, names if self.file_rows is None else class_cells(names)))

    def _with_ids(self, ids: Sequence[Any]) -> Self:
        if len(ids) != len(self.scores):
            raise ValueError(f"Got {len(ids):,} ids for {len(self.scores):,} examples; give one for each, in order.")
        return replace(self, ids=as_names(ids))

    def _identify(self, rows: Tensor) -> dict[str, list[Any]]:
        """The columns ``index`` and ``id``. With no ids, a pandas index may give them."""
        index = (rows if self.file_rows is None else self.file_rows[rows]).tolist()
        if self.ids is not None:
            return {"index": index, "id": [self.ids[row] for row in rows.tolist()]}
        keys = index if self.frame_index is None else self.frame_index[rows.numpy()].tolist()
        return {"index": index, "id": index if keys == index else as_names(keys)}

    def _table(self, entries: Tensor) -> dict[str, list[Any]]:
        rows = self._rows_of(entries)
        others = {name: values[rows].tolist() for name, values in self._other_issues().columns().items()}
        return self._identify(rows) | self._columns(entries) | others

    def _other_issues(self) -> OtherIssues:
        return OtherIssues(self.duplicates, self.outliers, self.shared_with_test, self._labels_to_compare())

    def _example_cells(self, rows: Tensor, show: Show) -> list[list[Cell]]:
        named = zip(rows.tolist(), self._identify(rows)["id"], strict=True)
        return [[Cell.of_example(show and show(row), name), Cell(self._label_text(row))] for row, name in named]


def highest(scores: Tensor, count: int) -> Tensor:
    """Mark the ``count`` highest scores without sorting them. Ties go to the earlier, as in the ranking."""
    if not count:
        return torch.zeros_like(scores, dtype=torch.bool)
    cut = float(np.partition(scores.numpy(), -count)[-count])
    marked = scores > cut
    marked[(scores == cut).nonzero()[: count - int(marked.count_nonzero()), 0]] = True
    return marked


def uniform(size: int, seed: int, stream: int) -> Tensor:
    """Random numbers from a seed far from the small ones with which the data may have been shuffled or corrupted."""
    generator = torch.Generator().manual_seed((seed * 7919 + stream * 104_729_003) % (1 << 32))
    return torch.rand(size, generator=generator, dtype=torch.float64)


def class_cells(names: Sequence[str]) -> list[str]:
    """The names, with an apostrophe before those that a spreadsheet would turn into one number.

    >>> class_cells(["250", "250.0", "01", "cat"])
    ["'250", "'250.0", '01', 'cat']
    """

    def as_saved(name: str) -> Any:
        try:
            value = float(name.replace(",", "."))
        except ValueError:
            return name
        # Excel saves six digits of a number with more than eleven.
        return f"{value:.5e}" if abs(value) >= 1e11 else value

    counts = Counter(map(as_saved, set(names)))
    return [f"'{name}" if counts[as_saved(name)] > 1 else name for name in names]


def sample_turns(size: int, seed: int = 0) -> Tensor:
    """A key for each example, by which the lowest is drawn first for a spot check."""
    return uniform(size, seed, stream=1)


def _first(n: int, turns: Tensor, candidates: Tensor) -> list[int]:
    order = turns[candidates].argsort(stable=True)
    return candidates.nonzero()[:, 0][order[: check_count(n, "n", 0)]].tolist()


def _interval_ends(name: str, interval: tuple[float, float]) -> dict[str, float]:
    return {f"{name}_low": interval[0], f"{name}_high": interval[1]}
