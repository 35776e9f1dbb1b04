"""Tagged sentences, or pictures with masks, as a LightningDataModule."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy._tags import OUTSIDE
from lightning_noisy.app.columns import Request
from lightning_noisy.app.datasets._loading import shared_loader
from lightning_noisy.app.datasets._masks import MIN_SIDE, read_masks
from lightning_noisy.app.datasets._module import as_list
from lightning_noisy.app.datasets._position_kind import find_kind
from lightning_noisy.app.datasets._position_review import PositionReview
from lightning_noisy.app.datasets._position_scores import as_batch
from lightning_noisy.app.datasets._position_source import MASKS, MIN_EXAMPLES, PositionSource, has_labels
from lightning_noisy.app.datasets._sentences import read_sentences
from lightning_noisy.app.formats import MAX_SIDE, listed, load_pictures
from lightning_noisy.app.models import fit_words, word_inputs


@dataclass(eq=False, repr=False)
class _Examples(Dataset[tuple[Tensor, Tensor]]):
    inputs: list[Tensor]
    labels: list[Tensor]
    mirror: bool

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        inputs, labels = self.inputs[row], self.labels[row].long()
        return (inputs.flip(-1), labels.flip(-1)) if self.mirror and torch.rand(()) < 0.5 else (inputs, labels)


def _collate(examples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    inputs, labels = as_batch([own for own, _ in examples]), pad_sequence([own for _, own in examples], True, NO_LABEL)
    # With a column of padding, a batch of short sentences is never taken for one of classes or of 0/1 labels.
    return (inputs, labels) if labels.ndim > 2 else (F.pad(inputs, (0, 0, 0, 1)), F.pad(labels, (0, 1), value=NO_LABEL))


class PositionDataModule(LightningDataModule):
    """Tagged sentences or pictures with masks, with a tenth of the training examples held out for validation.

    Batches are ``(inputs, labels)``: for :class:`Tagger`, with ``[B, T]`` labels; or for :class:`UNet`, mirrored at
    random in training, with ``[B, H, W]`` labels. ``-100`` marks no label. Checked labels replace the given ones,
    unless :class:`PositionDataCallback` hands them over. docs/inputs.md describes the formats.

    Args:
        path: A CoNLL or JSON Lines file, a folder of such files for each split, or a folder of pictures and masks.
        label: The column's number, the field, or the folder of masks to train on. Default: the obvious one.
        true_label: One of true labels, for scoring only.
        verified: One with the true labels of examples drawn at random.
        reviewed: One with those of examples chosen in any other way.
        corrections: Files of a reviewer's decisions, from the report.
        inputs: The column's number, or the field, of the words.
        encoder: A Hugging Face model, by name or folder, whose features replace the words.
        encoding: Of a file that is not in UTF-8, UTF-16 or Windows-1252.
        image_size: The longer side that pictures are resized to. Default: their own, up to 128.
        background: The class of what is not marked, by name. Default: ``O``, or one that most positions have.
        limit: Use at most this many training examples.
        batch_size: Summed over all devices.
        seed: Seeds the hold-out and the shuffling.
    """

    def __init__(
        self,
        path: str,
        *,
        label: str | None = None,
        true_label: str | None = None,
        verified: str | None = None,
        reviewed: str | None = None,
        corrections: list[str] | None = None,
        inputs: list[str] | None = None,
        encoder: str | None = None,
        encoding: str | None = None,
        image_size: int | None = None,
        background: str | None = None,
        limit: int | None = None,
        batch_size: int = 16,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if image_size is not None and check_count(image_size, "image_size", MIN_SIDE) > MAX_SIDE:
            raise ValueError(f"image_size must be at most {MAX_SIDE}, got {image_size}.")
        self.path, self.corrections, self._background = str(path), as_list(corrections), background
        self.batch_size, self.seed = check_count(batch_size, "batch_size"), seed
        self._request = Request(
            label=label,
            true_label=true_label,
            checked={role: name for role, name in (("verified", verified), ("reviewed", reviewed)) if name},
            inputs=as_list(inputs),
            encoding=encoding,
            encoder=encoder and str(encoder),
            image_size=image_size,
            limit=None if limit is None else check_count(limit, "limit", MIN_EXAMPLES),
        )
        self._device: torch.device | None = None
        # PositionDataCallback sets these for the time of a fit.
        self._all_rows = self._as_given = False

    @property
    def class_names(self) -> list[str]:
        return self.source.class_names

    @cached_property
    def background(self) -> int | None:
        """The number of the class of what is not marked, if there is one."""
        source, names = self.source, self.class_names
        if (name := self._background) is not None:
            if not (found := [own for own in (name, name.casefold(), name.upper()) if own in names]):
                raise ValueError(f"--background {name} is not a class. Use one of: {listed(names, 40)}.")
            return names.index(found[0])
        if source.kind != MASKS and OUTSIDE in names:
            return names.index(OUTSIDE)
        given = (source.labels[row] for row in source.parts["train"])
        counts = torch.stack([own[own >= 0].long().bincount(minlength=len(names)) for own in given]).sum(0)
        return int(counts.argmax()) if 2 * counts.max() > counts.sum() else None

    @property
    def metric(self) -> str:
        """What validation is judged by: ``mean_iou``, ``entity_f1``, ``word_f1`` or ``accuracy``."""
        if self.source.kind == MASKS:
            return "mean_iou"
        return "entity_f1" if OUTSIDE in self.class_names else "accuracy" if self.background is None else "word_f1"

    @cached_property
    def preprocessing(self) -> dict[str, Any]:
        """How the inputs are made, as builtins. Without an encoder, ``buckets`` is for :class:`Tagger`."""
        source = self.source
        if source.kind == MASKS:
            return source.features
        return source.features | fit_words(source.items[: len(source.index)], self._request.encoder)

    @property
    def description(self) -> str:
        """What was read: where from, the classes and the examples."""
        source, (fitted, held_out) = self.source, self.split
        counts = {
            "to train on": len(fitted),
            "held out": len(held_out),
            "unlabelled or left out": len(source.index) - len(fitted) - len(held_out),
            "to validate on": len(source.parts["validation"]),
            "to test on": len(source.parts["test"]),
        }
        rows = ", ".join(f"{count:,} {role}" for role, count in counts.items() if count)
        size = "Pictures: {}. Resized to {width}x{height}." if source.kind == MASKS else "Sentences: {}."
        classes = f"{len(self.class_names):,} classes: {listed(self.class_names)}."
        classes += "" if self.background is None else f" The background is {self.class_names[self.background]}."
        return "\n".join([*source.notes, classes, size.format(rows, **source.features)])

    def train_dataloader(self) -> DataLoader[Any]:
        source, review = self.source, self._review
        labels = {} if self._as_given else dict(review.truth)
        labels |= {row: torch.full_like(source.labels[row], NO_LABEL) for row in review.left_out}
        return self._loader(source.parts["train"] if self._all_rows else self.split[0], labels, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self._validation_rows, {})

    def test_dataloader(self) -> DataLoader[Any]:
        if not self.source.parts["test"]:
            raise ValueError(f"{self.path} has no test examples. Add a split field, or a test file or folder.")
        return self._loader(self.source.parts["test"], {})

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.source.parts["test"] or self.source.parts["train"], {})

    @property
    def source(self) -> PositionSource:
        return self._review._source

    @cached_property
    def _review(self) -> PositionReview:
        path, request = Path(self.path).expanduser(), self._request
        kind = find_kind(path, request)
        if kind.name is None:
            raise ValueError(f"{path} holds neither tagged sentences nor pictures with masks. {kind.hint}".strip())
        unfit = {"input": request.inputs, "encoder": request.encoder}
        for flag, value in (unfit if kind.name == MASKS else {"image-size": request.image_size}).items():
            if value:
                raise ValueError(f"--{flag} does not apply to {kind.name}, which {path} holds. Leave it out.")
        source = (read_masks if kind.name == MASKS else read_sentences)(path, request)
        return PositionReview(source, [Path(file).expanduser() for file in self.corrections], bool(request.limit))

    @cached_property
    def _inputs(self) -> list[Tensor]:
        source, features = self.source, self.preprocessing
        if source.kind == MASKS:
            return list(load_pictures(source.items, features["width"], features["height"]))
        return word_inputs(source.items, features, self.trainer.strategy.root_device if self.trainer else self._device)

    @cached_property
    def split(self) -> tuple[list[int], list[int]]:
        """The rows that are fitted, and those held out. A review leaves the rest of the hold-out as it was."""
        source, left_out = self.source, self._review.left_out
        order = torch.randperm(len(source.index), generator=torch.Generator().manual_seed(self.seed)).tolist()
        order = [row for row in order if row not in left_out and has_labels(source.labels[row])]
        if len(order) < MIN_EXAMPLES:
            raise ValueError(f"{self.path} has {len(order)} examples left to train on; {MIN_EXAMPLES} are needed.")
        count = 0 if source.parts["validation"] else len(order) // 10
        return sorted(order[count:]), sorted(order[:count])

    @property
    def _validation_rows(self) -> list[int]:
        return list(self.source.parts["validation"]) or self.split[1]

    def _loader(self, rows: Any, replaced: dict[int, Tensor], shuffle: bool = False) -> DataLoader[Any]:
        source = self.source
        labels = [replaced.get(row, source.labels[row]) for row in rows]
        if source.unseen_names:
            labels = [own.masked_fill(own >= len(source.class_names), NO_LABEL) for own in labels]
        dataset = _Examples([self._inputs[row] for row in rows], labels, shuffle and source.kind == MASKS)
        # A loader would draw from the global generator, and at another moment in a resumed fit than in an unbroken one.
        options = {"collate_fn": _collate, "generator": torch.Generator()}
        return shared_loader(dataset, self.trainer, self.batch_size, self.seed, shuffle, **options)

    _source, _split = property(lambda self: self.source), property(lambda self: self.split)
