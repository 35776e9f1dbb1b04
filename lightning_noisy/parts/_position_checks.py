"""Checked sentences and masks: finding their positions in a step, and counting the given labels' mistakes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_noisy._checks import NO_LABEL, worded
from lightning_noisy.audit import number_position_checks
from lightning_noisy.core import Part, Positions, Run, Step, Tally, saved
from lightning_noisy.parts._alignment import best_flip, signature
from lightning_noisy.posterior import clustered_interval, misnumbered

# How the pictures move between visits, from least to most.
_FIXED, _FLIPPED, _MOVED = range(3)
# The pictures count as never flipped once this many masks that are not empty have stayed as they were.
_FEWEST_UNMOVED = 6
# Signatures are taken modulo this, so that their sums are exact in single precision.
_CODES = 4093
_CROPPED = (
    "The checked masks cannot be laid over what the network sees, which is cropped, shifted or of another size. They "
    "are not trained on, and only the classes' areas are compared. For more, give masks of the size that the network "
    "sees, and augment those pictures by flips alone; or count the missing rate yourself, and pass {}."
)


class PositionChecks(Part):
    """Lays true labels over the step's examples, where it can be shown that they fit.

    A sentence fits if it has as many labelled positions as true tags. A mask fits while every checked picture's given
    mask is the same at each visit, or a mirror image; the true one is then flipped to match it.

    Attributes:
        verdicts: Of the last step's examples: 0 if not compared, 1 if right and 2 if wrong.
        verified_rows: The checked examples that were drawn at random.
    """

    depends_on_labels = True
    #: ``[true, given]`` counts of the verified positions in the last epoch that had any.
    joint: Tensor | None = saved("joint")
    #: Where the masks do not fit: each class's area in the verified examples' ``[true, given]`` labels, so far.
    areas: Tensor | None = saved("areas")
    # By checked example: its wrong and its compared positions; and its mask's two signatures, or -1.
    _errors: Tensor | None = saved("errors")
    _signatures: Tensor | None = saved("signatures")
    _movement: int | None = saved("movement")

    def __init__(self) -> None:
        self._sums = Tally().saved_as("sums")
        self._truth: Tensor | None = None
        self.verdicts: Tensor | None = None
        self.verified_rows: list[int] = []
        self._names: Sequence[str] | None = None

    @property
    def count(self) -> int:
        """The verified examples that ``joint`` rests on."""
        return 0 if self._errors is None else int((self._errors[1] > 0).sum())

    @property
    def interval(self) -> tuple[float, float]:
        assert self._errors is not None
        return clustered_interval(*self._errors[:, self._errors[1] > 0].cpu().double())

    @property
    def caveat(self) -> str | None:
        """A warning if the true labels seem to be numbered differently. Classes left unmarked do not suggest that."""
        return None if self.joint is None else misnumbered(self.joint, self._names)

    def begin_steps(self, run: Run) -> None:
        given = run.options.verified, run.options.reviewed
        rows, labels, verified = number_position_checks(*given, run.num_examples, run.num_classes, run.class_names)
        self._truth = None
        self.verdicts = None
        self._is_first = True
        self._names = run.class_names
        self.verified_rows = [row for row, is_verified in zip(rows, verified, strict=True) if is_verified]
        if not rows:
            return
        self._slots = torch.full((run.num_examples,), len(rows), dtype=torch.int32, device=run.device)
        self._slots[rows] = torch.arange(len(rows), dtype=torch.int32, device=run.device)
        self._verified = torch.tensor([*verified, False], device=run.device)
        sizes = [truth[truth >= 0].bincount(minlength=run.num_classes) for truth in labels]
        self._sizes = torch.stack(sizes).to(run.device)
        self._rows = rows
        self._dimensions = {truth.ndim for truth in labels}
        if self._dimensions == {1}:
            # One column more, for the positions of a sentence that is too long.
            labels = [torch.cat([truth, truth.new_full((1,), NO_LABEL)]) for truth in labels]
            self._truth = pad_sequence([*labels, labels[0][-1:]], True, NO_LABEL).short().to(run.device)
        elif len({truth.shape for truth in labels}) == 1:
            self._truth = torch.stack([*labels, torch.full_like(labels[0], NO_LABEL)]).short().to(run.device)
        else:
            self._truth = torch.empty(0)

    def record(self, step: Step) -> Tensor | None:
        """Count the step's mistakes, and return each row's true label, or ``-100``; ``None`` if no row has one."""
        if self._truth is None:
            return None
        positions = step.positions
        size = step.logits.shape[1]
        assert positions is not None and positions.ids is not None
        if self._dimensions != {len(positions.shape) - 1}:
            raise ValueError(
                f"The checked labels have {max(self._dimensions)} dimensions, and each example's labels have the shape "
                f"{positions.shape[1:]}. Give them as the dataset does."
            )
        slots = self._slots[positions.ids].long()
        valid, labels = positions.grid(step.valid), positions.grid(step.labels)
        truth, is_certain = self._true_labels(positions, slots, labels, valid)
        known = valid & (truth >= 0)
        wrong, compared = (marks.flatten(1).sum(1) for marks in (known & (truth != labels), known))
        self.verdicts = (compared > 0).byte() + (wrong > 0)
        counts = torch.zeros(len(slots), size, device=slots.device)
        counts.scatter_add_(1, labels.flatten(1), valid.flatten(1).float())
        codes = [signature(labels, valid, mirrored) % _CODES for mirrored in (False, True)]
        # For each example: its wrong and its compared positions, 1 for the visit, its two signatures, and its counts.
        columns = torch.cat([torch.stack([wrong, compared, valid.flatten(1).any(1), *codes], 1), counts], 1)
        self._sums.add("examples", counts.new_zeros(len(self._verified), size + 5).index_add_(0, slots, columns))
        counted = (known.flatten(1) & self._verified[slots, None]).flatten().float()
        pairs = (truth * known * size + labels).flatten()
        self._sums.add("joint", counts.new_zeros(size**2).index_add_(0, pairs, counted))
        return positions.rows(truth.where(known & is_certain, NO_LABEL))

    def _true_labels(self, positions: Positions, slots: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Those to count by, and which of them are sure to lie where they belong."""
        assert self._truth is not None
        if positions.is_sequence:
            truth = self._truth[slots].long()
            fits = valid.sum(1, keepdim=True) == (truth >= 0).sum(1, keepdim=True)
            return truth.gather(1, (valid.cumsum(1) - 1).clamp(0, truth.shape[1] - 1)).where(fits, NO_LABEL), valid
        if self._movement in (None, _MOVED) or self._truth.shape[1:] != positions.shape[1:]:
            return torch.full_like(labels, NO_LABEL), valid
        truth = self._truth[slots]
        return (truth.long(), valid) if self._movement == _FIXED else best_flip(truth, labels, valid)

    def end_epoch(self, run: Run) -> None:
        if "examples" not in (sums := self._sums.take()) or self._truth is None:
            return
        table = sums["examples"][:-1]
        verified = self._verified[:-1]
        warned = self.caveat
        visited = table[:, 2] > 0
        means = table / table[:, 2:3].clamp_min(1)
        if sums["joint"].any():
            self.joint, self._errors = sums["joint"].view(run.num_classes, -1), (means[:, :2] * verified[:, None]).T
        if self._dimensions == {1}:
            self._check_lengths(run, visited, means)
        else:
            areas = torch.stack([counts[visited & verified].sum(0) for counts in (self._sizes, means[:, 5:])])
            self.areas = None if not areas.any() else areas if self.areas is None else self.areas + areas
            self._follow_movement(run, visited, means)
        if self.caveat and not warned:
            run.warn(self.caveat)

    def _follow_movement(self, run: Run, visited: Tensor, means: Tensor) -> None:
        earlier, now = self._signatures, means[:, 3:5].where(visited[:, None], -1)
        self._signatures = now if earlier is None else now.where(visited[:, None], earlier)
        if earlier is None or self._movement == _MOVED or not (both := visited & (earlier[:, 0] >= 0)).any():
            return
        same, mirrored = (now == earlier)[both].all(0).tolist()
        not_empty = int(((means[:, 5:] > 0).sum(1) > 1)[both].sum())
        movement = _FIXED if same and (not_empty >= _FEWEST_UNMOVED or self._movement == _FIXED) else _FLIPPED
        if not mirrored or (self._movement is not None and not means[:, 1].any()):
            movement = _MOVED
            self.joint = None
            self._errors = None
            run.warn(_CROPPED.format(worded("missing_rate=", "--missing-rate")))
        self._movement = max(movement, self._movement or _FIXED)

    def _check_lengths(self, run: Run, visited: Tensor, means: Tensor) -> None:
        unfit = (visited & (means[:, 1] == 0)).nonzero()[:, 0].tolist()
        if unfit and self._is_first:
            first = unfit[0]
            message = (
                f"{len(unfit)} of the {int(visited.sum())} checked sentences are left out, because their tags do not "
                f"pair up with the labelled positions: row {self._rows[first]} has {int(self._sizes[first].sum())} "
                f"and {int(means[first, 5:].sum())}. Give a tag for each that the loss scores, after truncation."
            )
            if 2 * len(unfit) > visited.sum():
                raise ValueError(message.replace("are left out", "cannot be used"))
            run.warn(message)
        self._is_first = False
