"""Checked sentences and masks: finding their positions in a step, and counting the given labels' mistakes."""

import itertools

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.audit._checked_input import number_position_checks
from lightning_noisy.core import Part, Positions, Run, Step, Tally, saved
from lightning_noisy.estimation._positions import clustered_interval

_CROPPED = (
    "The checked masks cannot be laid over what the network sees, which is cropped, turned or of another size. They "
    "are not trained on, and only the classes' areas are compared. For more, give masks of the size that the network "
    "sees, and augment those pictures by flips alone."
)


class PositionChecks(Part):
    """Lays true labels over the step's examples, where it can be shown that they fit.

    A sentence fits if it has as many labelled positions as true tags. A picture fits once the given mask has had the
    same class areas at two visits, which crops do not allow; its true mask is then flipped to match the given one.
    """

    depends_on_labels = True
    #: ``[true, given]`` counts of the verified positions in the last epoch that had any.
    joint: Tensor | None = saved("joint")
    #: Where the masks do not fit: each class's share in the verified examples' ``[true, given]`` labels.
    areas: Tensor | None = saved("areas")
    # By checked example: its wrong and its compared positions, and its given labels' counts at the last visit.
    _errors: Tensor | None = saved("errors")
    _given: Tensor | None = saved("given")
    _masks_fit: bool | None = saved("masks_fit")

    def __init__(self) -> None:
        self._sums = Tally().saved_as("sums")
        self._truth: Tensor | None = None

    @property
    def count(self) -> int:
        """The verified examples that ``joint`` rests on."""
        return 0 if self._errors is None else int((self._errors[1] > 0).sum())

    @property
    def interval(self) -> tuple[float, float]:
        assert self._errors is not None
        return clustered_interval(*self._errors[:, self._errors[1] > 0].cpu().double())

    def begin_steps(self, run: Run) -> None:
        """Read the checked labels, whenever training starts or resumes."""
        given = run._option("verified"), run._option("reviewed")
        rows, labels, verified = number_position_checks(*given, run.num_examples, run.num_classes, run.class_names)
        self._truth, self._is_first = None, True
        if not rows:
            return
        self._slots = torch.full((run.num_examples,), len(rows), dtype=torch.int32, device=run.device)
        self._slots[rows] = torch.arange(len(rows), dtype=torch.int32, device=run.device)
        self._verified = torch.tensor([*verified, False], device=run.device)
        self._sizes = torch.stack([own[own >= 0].bincount(minlength=run.num_classes) for own in labels]).to(run.device)
        self._rows, self._dimensions = rows, {own.ndim for own in labels}
        if self._dimensions == {1}:
            # One column more, for the positions of a sentence that is too long.
            labels = [torch.cat([own, own.new_full((1,), NO_LABEL)]) for own in labels]
            self._truth = pad_sequence([*labels, labels[0][-1:]], True, NO_LABEL).short().to(run.device)
        elif len({own.shape for own in labels}) == 1:
            self._truth = torch.stack([*labels, torch.full_like(labels[0], NO_LABEL)]).short().to(run.device)
        else:
            self._truth = torch.empty(0)

    def record(self, step: Step) -> Tensor | None:
        """Count the step's mistakes, and return each row's true label, or ``-100``; ``None`` if no row has one."""
        if self._truth is None:
            return None
        positions, size = step.positions, step.logits.shape[1]
        assert positions is not None and positions.ids is not None
        if self._dimensions != {len(positions.shape) - 1}:
            raise ValueError(
                f"The checked labels have {max(self._dimensions)} dimensions, and each example's labels have the shape "
                f"{positions.shape[1:]}. Give them as the dataset does."
            )
        slots, valid, labels = self._slots[positions.ids].long(), *map(positions.grid, (step.valid, step.labels))
        counts = torch.zeros(len(slots), size, device=slots.device)
        counts.scatter_add_(1, labels.flatten(1), valid.flatten(1).float())
        truth = self._true_labels(positions, slots, labels, valid)
        known = valid & (truth >= 0) if truth is not None else valid & False
        wrong = known if truth is None else known & (truth != labels)
        columns = [own.flatten(1).sum(1, keepdim=True).float() for own in (wrong, known)]
        columns += [valid.flatten(1).any(1, keepdim=True).float(), counts]
        table = counts.new_zeros(len(self._verified), size + 3)
        self._sums.add("examples", table.index_add_(0, slots, torch.cat(columns, 1)))
        if truth is None:
            return None
        counted = (known.flatten(1) & self._verified[slots, None]).flatten().float()
        self._sums.add(
            "joint", counts.new_zeros(size**2).index_add_(0, (truth * known * size + labels).flatten(), counted)
        )
        return positions.rows(truth.where(known, NO_LABEL))

    def _true_labels(self, positions: Positions, slots: Tensor, labels: Tensor, valid: Tensor) -> Tensor | None:
        assert self._truth is not None
        if positions.is_sequence:
            own = self._truth[slots].long()
            fits = valid.sum(1, keepdim=True) == (own >= 0).sum(1, keepdim=True)
            return own.gather(1, (valid.cumsum(1) - 1).clamp(0, own.shape[1] - 1)).where(fits, NO_LABEL)
        if not self._masks_fit or self._truth.shape[1:] != positions.shape[1:]:
            return None
        views = torch.stack(_flips(self._truth[slots]))
        agreement = ((views == labels) & valid).flatten(2).sum(2)
        best = views[agreement.argmax(0), torch.arange(len(slots), device=slots.device)]
        # Where an empty or symmetrical mask leaves the flip open, only what all the candidates agree on is known.
        tied = (agreement == agreement.amax(0)).view(*agreement.shape, *[1] * (labels.ndim - 1))
        return best.long().where(((views == best) | ~tied).all(0), NO_LABEL)

    def end_epoch(self, run: Run) -> None:
        if "examples" not in (sums := self._sums.take()) or self._truth is None:
            return
        table, verified = sums["examples"][:-1], self._verified[:-1]
        visited, means = table[:, 2] > 0, table / table[:, 2:3].clamp_min(1)
        if "joint" in sums and sums["joint"].any():
            self.joint, self._errors = sums["joint"].view(run.num_classes, -1), (means[:, :2] * verified[:, None]).T
        if self._dimensions == {1}:
            self._check_lengths(run, visited, means)
            return
        given, earlier = means[:, 3:], self._given
        self._given = given if earlier is None else given.where(visited[:, None], earlier)
        if (chosen := visited & verified).any():
            self.areas = torch.stack([own[chosen].sum(0) / own[chosen].sum() for own in (self._sizes, given)])
        if self._masks_fit is None and earlier is not None and (both := visited & earlier.any(1)).any():
            self._masks_fit = bool((given[both] == earlier[both]).all())
            if not self._masks_fit:
                run.warn(_CROPPED)
        elif self._masks_fit and "joint" not in sums:
            self._masks_fit = False
            run.warn(_CROPPED)

    def _check_lengths(self, run: Run, visited: Tensor, means: Tensor) -> None:
        unfit = (visited & (means[:, 1] == 0)).nonzero()[:, 0].tolist()
        if unfit and self._is_first:
            first = unfit[0]
            message = (
                f"{len(unfit)} of the {int(visited.sum())} checked sentences are left out, because their tags do not "
                f"pair up with the labelled positions: row {self._rows[first]} has {int(self._sizes[first].sum())} "
                f"and {int(means[first, 3:].sum())}. Give a tag for each that the loss scores, after truncation."
            )
            if 2 * len(unfit) > visited.sum():
                raise ValueError(message.replace("are left out", "cannot be used"))
            run.warn(message)
        self._is_first = False


def _flips(masks: Tensor) -> list[Tensor]:
    """Every mirror image of a batch of masks, and of square ones their quarter turns too."""
    axes = range(1, masks.ndim)
    views = [masks.flip(own) for count in range(masks.ndim) for own in itertools.combinations(axes, count)]
    return views + [view.mT for view in views if view.shape[-1] == view.shape[-2]]
