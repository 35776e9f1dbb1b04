"""Each example's features at its first visit, before the network has trained on its label, and the probe of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.parameter import is_lazy

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.core import ExampleTable, FeatureHook, ManagedPart, Ranks, Run, Step, linear_layers, saved
from lightning_noisy.estimation import Sketch, TopPredictions, find_copies, folded
from lightning_noisy.parts._prints import PRINT_WIDTH, prints_of
from lightning_noisy.posterior import (
    MOST_FEATURES,
    Checked,
    OtherProbe,
    ProbeVerdict,
    can_probe,
    certain_rate_of_probe,
    find_strays,
    probe_any_size,
    probe_tags,
    rows_to_fit,
    shared,
    stand_ins,
    taught_without_copies,
)

# The probe is fitted after these epochs, or an earlier last one, if examples have arrived since, as under a sampler.
_EPOCHS = (1, 2, 4, 8)
# A picture or a recording of more values than this says little until a network has read it.
_MOST_INPUTS = 1024
# A dataset with too many values to keep is folded to a width within these, so that its memory stays small.
_FOLDED_WIDTHS = (64, 384)


class _FirstVisits(ExampleTable):
    """A table that is sized by the first step's features, and freed once they have been used."""

    def open(self, rows: int, width: int, device: torch.device) -> None:
        self._stored = torch.full((rows + 1, width), torch.nan, dtype=torch.float32, device=device)
        self.allocate(rows, 0, device)

    def bytes_needed(self, num_examples: int, num_classes: int) -> int:
        return 0

    def allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        if self._stored is not None:
            super().allocate(len(self._stored) - 1, num_classes, device)


class FeatureProbe(ManagedPart):
    """Reads the inputs if they are a table of numbers. Otherwise also the input of the last linear layer."""

    # Of the inputs and of the features, 0 for those that are not read. Unknown before the first step.
    _widths: list[int] | None = saved("widths")
    # Whether the inputs have a shape, as pictures do, that the network makes use of.
    _shaped: bool = saved("shaped", False)
    _done: bool = saved("done", False)
    _epochs: int = saved("epochs", 0)
    _predictions: list[Tensor] | None = saved("predictions")
    #: ``[K, n, C]`` scores that have learned from the checked labels.
    taught: Tensor | None = saved("taught")
    #: The share of wrong labels that the probe alone puts beyond doubt.
    least_rate: float = saved("least_rate", 0.0)
    # The examples that have copies, and their groups.
    _copies: Tensor | None = saved("duplicates")
    _outliers: Tensor | None = saved("outliers")
    _examples: int = saved("examples", 0)

    def __init__(self) -> None:
        self._table = _FirstVisits().saved_as("table")
        # Where only features are kept: a print of each example's inputs, and then the step that it came in.
        self._prints = _FirstVisits().saved_as("prints")
        self._step = 0
        self._known_copies: Tensor | None = None
        self._hook = FeatureHook(training_only=True)
        self._size = 0
        self._trained = False
        #: How many rows each example has: one for each of its tags.
        self.tags = 1
        self._first_layer_reads: tuple[int, ...] = ()
        self._verdict: ProbeVerdict | None = None
        #: Takes the usual probe's place.
        self.other: OtherProbe | None = None

    @property
    def predictions(self) -> TopPredictions | None:
        """All 0 for an example that has none."""
        return None if self._predictions is None else TopPredictions(*self._predictions)

    @property
    def duplicates(self) -> Tensor | None:
        """On the CPU, each example's group of copies, by its inputs; ``None`` if those could not be read."""
        if self._copies is None:
            return None
        return torch.full((self._examples,), -1).index_copy_(0, *self._copies.cpu().long())

    @property
    def outliers(self) -> Tensor | None:
        """On the CPU, how unlike every class each example is; ``None`` if its features changed as they were read."""
        return None if self._outliers is None else self._outliers.cpu().float()

    def verdict(self, num_classes: int) -> ProbeVerdict | None:
        """What its predictions alone say about the labels."""
        if self._verdict is None and (predictions := self.predictions) is not None:
            self._verdict = ProbeVerdict.of(predictions, num_classes, self.tags)
        return self._verdict

    @property
    def reads_inputs(self) -> bool:
        """If not, it has only the features of a network that may have been untrained."""
        return bool(self._widths and self._widths[0])

    @property
    def reads_table(self) -> bool:
        """Whether the inputs are a table, or the network flattens them into one, and so reads them no better."""
        return self.reads_inputs and not (self._shaped or (self._widths and self._widths[1]))

    def resume(self, tags: int, epochs: int) -> None:
        """When training starts, after so many epochs. If it missed them, only the inputs are free of the labels."""
        self.tags = tags
        self._trained |= epochs > 0 and not self._epochs

    def begin_training(self, run: Run) -> None:
        # A data module of this package has compared the inputs before they were standardised or augmented.
        self._known_copies = getattr(getattr(run.trainer, "datamodule", None), "duplicates_in_loader", None)

    def prepare(self, run: Run) -> None:
        matrices = (weight for weight in run.module.parameters() if not is_lazy(weight) and weight.ndim > 1)
        self._first_layer_reads = next((tuple(matrix.shape[1:]) for matrix in matrices), ())

    def begin_step(self, run: Run) -> None:
        self._step = run.global_step
        if not self._done and not self._trained and (self._widths is None or self._widths[1]):
            self._hook.attach(linear_layers(run.module))

    def record(self, step: Step) -> None:
        features = None if (call := self._hook.last) is None else call.input
        self.leave_step()
        if self._done:
            return
        if self.tags > 1:
            step = _by_example(step, self.tags)
            features = None
        views = [_as_rows(step.inputs, step), _as_rows(features, step)]
        if self._widths is None:
            self._open(views, step)
        assert self._widths is not None
        used = [view for view, width in zip(views, self._widths, strict=True) if width and view.shape[1] == width]
        if used and sum(view.shape[1] for view in used) == sum(self._widths):
            stored = self._table.read(step)
            values = torch.cat([folded(view.float(), self._kept(view.shape[1])) for view in used], 1)
            self._table.write(step, values.where(stored.isnan(), stored))
            if self._prints.allocated:
                prints = pad(prints_of(step.inputs, len(values), values.device), (0, 1), value=self._step)
                self._prints.write(step, prints.where(stored[:, :1].isnan(), self._prints.read(step)))

    def update(self, labels: Tensor, seen: Tensor, num_classes: int, checked: Checked | None, last: bool) -> bool:
        """At an epoch's end. Returns whether the predictions have changed."""
        self._epochs = self._epochs + 1
        self._size = len(seen)
        if self._done or self._widths is None or not (last or self._epochs in _EPOCHS):
            return False
        values = self._table.values
        earlier = self.predictions
        rows = (seen & ~values[:, 0].isnan().repeat_interleave(self.tags)).nonzero()[:, 0]
        grown = len(rows) > (0 if earlier is None else int(earlier.present.sum()))
        top = None
        if grown:
            given = torch.full_like(labels, NO_LABEL).index_copy_(0, rows, labels[rows]).cpu()
            self._find_copies_and_strays(values.cpu(), given, num_classes)
            top = self._probed(values.cpu(), rows.cpu(), given, num_classes)
        if top is not None:
            predictions = TopPredictions(top.classes.short(), top.probs).placed_at(rows, len(seen))
            self._predictions = list(predictions)
            self._verdict = ProbeVerdict.of(predictions, num_classes, self.tags)
            # The mistakes of a weak probe would pass for noise.
            is_reliable = self._verdict.is_sound and (self.reads_table or self._verdict.strength == 1)
            self.least_rate = certain_rate_of_probe(top, num_classes) if is_reliable else 0.0
            if checked is not None and self.tags == 1 and can_probe(len(rows), values.shape[1], num_classes):
                every = TopPredictions(*map(Tensor.cpu, predictions))
                features = values[rows].cpu()
                self.taught = taught_without_copies(features, rows.cpu(), every, checked, num_classes, self.duplicates)
        # When nothing new arrives, the other examples have no label or are never drawn.
        if not grown or len(rows) == len(seen) or self._epochs == _EPOCHS[-1]:
            self._close()
        return top is not None

    def _find_copies_and_strays(self, values: Tensor, labels: Tensor, num_classes: int) -> None:
        """Features change from step to step, so only the inputs can show copies."""
        views = self._views(values)
        sketch = Sketch.of(views[0])
        prints, steps = self._prints.values.cpu().split(PRINT_WIDTH, 1) if self._prints.allocated else (None, None)
        duplicates = None
        if self._known_copies is not None and len(self._known_copies) == len(values):
            duplicates = self._known_copies
        elif self.reads_inputs:
            duplicates = find_copies(sketch, num_classes)
        elif prints is not None and prints.nan_to_num().any():
            duplicates = find_copies(Sketch.of(prints), num_classes)
        if duplicates is not None:
            rows = (duplicates >= 0).nonzero()[:, 0]
            self._copies = torch.stack([rows, duplicates[rows]]).int()
            self._examples = len(duplicates)
        met = ~values[:, 0].isnan()
        # Tags divide the examples into no classes.
        classes = labels if self.tags == 1 else torch.where(met, 0, NO_LABEL)
        outliers = find_strays(sketch, classes, duplicates) * met
        self._outliers = None if steps is not None and _follows_time(outliers[met], steps[met, 0]) else outliers.half()

    def _probed(self, values: Tensor, rows: Tensor, labels: Tensor, num_classes: int) -> TopPredictions | None:
        """Of these ``rows``, which have labels. One of each group of copies is probed for all."""
        if self.tags > 1:
            return _of_tags(values, labels, self.duplicates)
        probed, places = stand_ins(self.duplicates, labels)[rows].unique(return_inverse=True)
        if not rows_to_fit(len(probed), num_classes):
            return None
        views = self._views(values if len(probed) == len(values) else values[probed])
        top = probe_any_size(views, probed, labels[probed], num_classes, self.other)
        return shared(top, places, labels[rows], num_classes)

    def _views(self, values: Tensor) -> list[Tensor]:
        return list(values.split([self._kept(width) for width in self._widths or () if width], 1))

    def _close(self) -> None:
        self._done = True
        self._table.reset()
        self._prints.reset()

    def _open(self, views: list[Tensor], step: Step) -> None:
        inputs, features = (view.shape[1] for view in views)
        is_table = bool(inputs) and (step.inputs.ndim == 2 or self._first_layer_reads == (inputs,))
        size = self._size // self.tags
        self._shaped = not is_table
        is_small = inputs <= _MOST_INPUTS and size * (inputs + features) <= MOST_FEATURES
        inputs *= is_table or (self.tags == 1 and is_small)
        self._widths = [inputs, 0 if is_table else features] if rows_to_fit(size, step.logits.shape[1]) else [0, 0]
        self._done = not any(self._widths)
        if not self._done:
            self._table.open(size, sum(map(self._kept, self._widths)), step.logits.device)
            if not self.reads_inputs:
                self._prints.open(size, PRINT_WIDTH + 1, step.logits.device)

    def _kept(self, width: int) -> int:
        """How many columns are stored of so many."""
        room = MOST_FEATURES * self.tags // self._size
        least, most = _FOLDED_WIDTHS
        return width if width <= room else min(max(room, least), most, width)

    def allocate(self, num_examples: int, num_classes: int, device: torch.device) -> None:
        self._size = num_examples

    def merge(self, ranks: Ranks) -> None:
        # Ranks whose first batches differed in shape have no table in common. This comes before the table's own merge.
        if ranks.world > 1 and not self._epochs:
            widths = torch.tensor(self._widths or [-1, -1], device=ranks.device)
            most, least = ranks.max(torch.stack([widths, -widths]))
            if not torch.equal(most, -least):
                self._widths = [0, 0]
                self._close()

    def leave_step(self) -> None:
        self._hook.detach()

    def reset(self) -> None:
        super().reset()
        self._trained = False
        self._verdict = None


def _by_example(step: Step, tags: int) -> Step:
    """With a row for each example. It has no inputs if the loss scored only some of the tags."""
    assert step.ids is not None
    if not torch.is_tensor(step.inputs) or step.inputs.shape[:1] != (len(step.labels) / tags,):
        return Step(step.logits, step.labels, step.valid, step.ids)
    valid, ids = step.valid.view(-1, tags).any(1), step.ids.view(-1, tags).amin(1) // tags
    return Step(step.logits[::tags], step.labels[::tags], valid, ids, inputs=step.inputs)


def _of_tags(features: Tensor, labels: Tensor, duplicates: Tensor | None) -> TopPredictions | None:
    """Of the pairs of an example and a tag that have a label."""
    labels = labels.view(len(features), -1)
    known = labels != NO_LABEL
    met = known.any(1)
    probed, places = stand_ins(duplicates, met.long() - 1)[met].unique(return_inverse=True)
    if not rows_to_fit(int(known[probed].sum()) // labels.shape[1], 2):
        return None
    yes = probe_tags(features[probed], labels[probed].clamp_min(0), known[probed])[places][known[met]]
    return TopPredictions.from_dense(torch.stack([1 - yes, yes], 1), labels[known])


def _follows_time(outliers: Tensor, steps: Tensor) -> bool:
    """Whether the strays gather in the first or the last steps, as they do while a network changes quickly."""
    times = ((steps - steps.mean()) / steps.std().clamp_min(1e-6))[outliers > 0.5]
    return bool(times.sum().abs() > 3 * len(times) ** 0.5)


def _as_rows(values: Any, step: Step) -> Tensor:
    """With no columns, unless they are numbers with a row for each example."""
    dense = type(values) is Tensor and values.layout == torch.strided and not values.is_nested
    if dense and values.is_floating_point() and values.ndim > 1 and len(values) == len(step.labels) > 0:
        return values.detach().flatten(1).to(step.logits.device)
    return step.logits.detach()[:, :0]
