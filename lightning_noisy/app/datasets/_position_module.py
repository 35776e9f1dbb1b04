"""Tagged sentences, or pictures with masks, as a LightningDataModule."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._tags import OUTSIDE
from lightning_noisy.app.datasets._corrections import position_cell
from lightning_noisy.app.datasets._masks import MIN_SIDE
from lightning_noisy.app.datasets._module import make_request
from lightning_noisy.app.datasets._position_scores import as_batch, score
from lightning_noisy.app.datasets._read import read_source
from lightning_noisy.app.datasets._source import MASKS, PARTS, Rows, Source, labelled_rows
from lightning_noisy.app.datasets._source_module import SourceDataModule, take
from lightning_noisy.app.formats import listed, load_pictures, open_picture
from lightning_noisy.app.models import fit_words, word_inputs
from lightning_noisy.audit import level_with_fitted
from lightning_noisy.estimation import Sketch, find_copies, numbered

_COMPARED_SIDE = 16


@dataclass(eq=False, repr=False)
class _Examples(Dataset[tuple[Tensor, Tensor]]):
    inputs: list[Tensor]
    labels: list[Tensor]
    may_mirror: list[bool] | None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        inputs, labels = self.inputs[row], self.labels[row].long()
        is_mirrored = self.may_mirror is not None and torch.rand(()) < 0.5 and self.may_mirror[row]
        return (inputs.flip(-1), labels.flip(-1)) if is_mirrored else (inputs, labels)


def _collate(examples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    inputs = as_batch([example[0] for example in examples])
    labels = pad_sequence([example[1] for example in examples], batch_first=True, padding_value=NO_LABEL)
    # With a column of padding, a batch of short sentences is never taken for one of classes or of 0/1 labels.
    return (inputs, labels) if labels.ndim > 2 else (F.pad(inputs, (0, 0, 0, 1)), F.pad(labels, (0, 1), value=NO_LABEL))


def _label_cell(source: Source, rows: Tensor, row: int) -> str:
    return position_cell(source, source.train.labels[rows[row]])


class PositionDataModule(SourceDataModule):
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
        group_copies: Hold out the copies of an example together, so that validation is on unseen ones.
    """

    #: :class:`PositionDataCallback` sets these during a fit: whether the training batches include the held-out
    #: examples, and whether they have the given labels where there are checked ones.
    includes_held_out = shows_given_labels = False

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
        group_copies: bool = True,
    ) -> None:
        super().__init__(str(path), batch_size, seed, group_copies)
        self._background = background
        self._request = make_request(
            label=label,
            true_label=true_label,
            verified=verified,
            reviewed=reviewed,
            corrections=corrections,
            inputs=inputs,
            encoding=encoding,
            encoder=encoder,
            image_size=image_size,
            smallest_image=MIN_SIDE,
            limit=limit,
        )

    @cached_property
    def background(self) -> int | None:
        """The number of the class of what is not marked, if there is one."""
        names = self.class_names
        if (name := self._background) is not None:
            if not (found := [spelling for spelling in (name, name.casefold(), name.upper()) if spelling in names]):
                raise ValueError(f"--background {name} is not a class. Use one of: {listed(names, 40)}.")
            return names.index(found[0])
        if self.source.kind != MASKS and OUTSIDE in names:
            return names.index(OUTSIDE)
        by_example = [labels[labels >= 0].long().bincount(minlength=len(names)) for labels in self.given_labels]
        counts = torch.stack(by_example).sum(0)
        return int(counts.argmax()) if 2 * counts.max() > counts.sum() else None

    @property
    def metric(self) -> str:
        """What validation is judged by: ``mean_iou``, ``entity_f1``, ``word_f1`` or ``accuracy``."""
        if self.source.kind == MASKS:
            return "mean_iou"
        return "entity_f1" if OUTSIDE in self.class_names else "accuracy" if self.background is None else "word_f1"

    def score(self, predicted: list[Tensor], labels: list[Tensor]) -> float:
        """The :attr:`metric` of the predicted classes of some examples."""
        return score(self.metric, predicted, labels, self.class_names + self.source.unseen_names, self.background)

    @cached_property
    def preprocessing(self) -> dict[str, Any]:
        """How the inputs are made, as builtins. Without an encoder, ``buckets`` is for :class:`Tagger`."""
        features = self.source.features or {}
        if self.source.kind == MASKS:
            return features
        return features | fit_words(self.source.train.inputs, self._request.encoder)

    @property
    def encoder(self) -> dict[str, Any] | None:
        """The description of the pretrained model, if there is one."""
        return self.preprocessing.get("encoder")

    def fingerprint(self) -> str:
        """A hash of everything that training sees. Run folders store it, so it must never change."""
        source, review = self.source, self.source.review
        checked = verified = left_out = torch.zeros(len(source.index), dtype=torch.bool)
        if review is not None:
            checked, verified = labelled_rows(review.truth), review.verified
            left_out = review.corrected & ~checked
        rows = [chosen.nonzero()[:, 0].tolist() for chosen in (checked, verified, left_out)]
        digest = hashlib.sha256(json.dumps([source.class_names, len(source.index), rows]).encode())

        def add(example: Any, *labels: Tensor) -> None:
            # Pictures count by their files, since decoders differ in rounding.
            digest.update(example.read_bytes() if source.kind == MASKS else json.dumps(example).encode())
            digest.update(b"".join(values.numpy().tobytes() for values in labels))

        for row, example in enumerate(source.train.inputs):
            add(example, self.given_labels[row], *([review.truth[row]] if review and checked[row] else []))
        if source.validation is not None:
            for example, labels in zip(source.validation.inputs, source.validation.labels, strict=True):
                add(example, labels)
        return digest.hexdigest()

    def _read(self) -> Source:
        return read_source(self.path, self._request, positions=True)

    @cached_property
    def _inputs(self) -> dict[str, list[Tensor]]:
        """The network's, by part. They are made together, so that an encoder is loaded once."""
        parts = {name: rows.inputs for name in PARTS if (rows := getattr(self.source, name))}
        examples, features = [example for part in parts.values() for example in part], self.preprocessing
        if self.source.kind == MASKS:
            inputs = iter(load_pictures(examples, features["width"], features["height"]))
        else:
            inputs = iter(word_inputs(examples, features, self.trainer.strategy.root_device if self.trainer else None))
        return {name: list(islice(inputs, len(part))) for name, part in parts.items()}

    def _inputs_of(self, part: str) -> list[Tensor]:
        return self._inputs[part]

    def _find_copies(self, *parts: str) -> Tensor:
        """Sentences with the same words, or pictures that are the same or nearly so."""
        if self.source.kind == MASKS:
            pictures = [picture for part in parts for picture in self._inputs_of(part)]
            small = [F.adaptive_avg_pool2d(picture.float(), _COMPARED_SIDE).flatten() for picture in pictures]
            return find_copies(Sketch.of(torch.stack(small)), 1)
        first: dict[tuple[str, ...], int] = {}
        sentences = (tuple(words) for part in parts for words in getattr(self.source, part).inputs)
        return numbered(torch.tensor([first.setdefault(words, row) for row, words in enumerate(sentences)]))

    def _describe(self, classes: str, rows: str) -> list[str]:
        if self.background is not None:
            classes += f" The background is {self.class_names[self.background]}."
        if self.source.kind != MASKS:
            return [classes, f"Sentences: {rows}."]
        return [classes, "Pictures: {}. Resized to {width}x{height}.".format(rows, **self.preprocessing)]

    def _training_rows(self) -> Tensor:
        return torch.arange(len(self.source.index)) if self.includes_held_out else self.split.fitted

    def _training_labels(self) -> list[Tensor]:
        train = self.source.train
        if not self.shows_given_labels:
            return train.labels
        # Of those that a file of corrections has decided, only a random sample has anything to show of the noise.
        review = self.source.review
        is_settled = ~train.labelled if review is None else review.corrected & ~review.verified
        examples = zip(self.given_labels, train.labels, is_settled, strict=True)
        return [settled if chosen else given for given, settled, chosen in examples]

    def _dataset(self, rows: Rows, chosen: Tensor, training: bool) -> _Examples:
        labels = take(rows.labels, chosen)
        if self.source.unseen_names:
            labels = [example.masked_fill(example >= len(self.class_names), NO_LABEL) for example in labels]
        may_mirror = self._may_mirror()[chosen].tolist() if training and self.source.kind == MASKS else None
        return _Examples(take(rows.inputs, chosen), labels, may_mirror)

    def _may_mirror(self) -> Tensor:
        """Not the checked pictures if a given mask is blank: it would not show which way the true one lies on it."""
        if (review := self.source.review) is None or not self.shows_given_labels:
            return torch.ones(len(self.source.index), dtype=torch.bool)
        is_checked = labelled_rows(review.truth)
        pairs = ((review.given[row], review.truth[row]) for row in is_checked.nonzero()[:, 0].tolist())
        has_blank = any(len(given.unique()) == 1 < len(truth.unique()) for given, truth in pairs)
        return ~(is_checked & has_blank)

    def _loader_options(self, rows: Rows) -> dict[str, Any]:
        return {"collate_fn": _collate}

    def _show(self, row: int) -> Any:
        example = self.source.train.inputs[row]
        return open_picture(example, 384) if self.source.kind == MASKS else example

    def _locate(self, audit: Any, rows: Tensor) -> Any:
        fitted, held_out = self.split
        if len(rows) > len(fitted):
            audit = level_with_fitted(audit, fitted.tolist(), held_out.tolist())
        audit = replace(audit, label_cell=partial(_label_cell, self.source, rows))
        if self.source.review is None:
            return audit
        # An example that a file of corrections has decided is never a suspect.
        is_open = ~self.source.review.corrected[rows]
        return replace(audit, scores=audit.scores * is_open, flagged=audit.flagged & is_open)
