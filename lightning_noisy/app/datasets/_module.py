"""A file or folder as a LightningDataModule."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy._memory import check_memory
from lightning_noisy.app.datasets._digits import DEMOS
from lightning_noisy.app.datasets._loading import BatchedDataset, default_workers
from lightning_noisy.app.datasets._read import read_source
from lightning_noisy.app.datasets._source import MIN_EXAMPLES, OTHER_CLASS, Rows, Source, labelled_rows
from lightning_noisy.app.datasets._source_module import SourceDataModule
from lightning_noisy.app.datasets._trust_corrections import TrustCorrections
from lightning_noisy.app.datasets._unlabelled import read_unlabelled
from lightning_noisy.app.formats import MAX_SIDE, Inputs, LazyInputs, Request, chunks, is_frame, read
from lightning_noisy.app.models import PADDING, divisors, encoder_of, of_encoder_inputs, pinned_name
from lightning_noisy.core import Task
from lightning_noisy.estimation import Sketch, find_copies
from lightning_noisy.parts import prints_of
from lightning_noisy.tasks import BinaryTask, MulticlassTask, MultiLabelTask

# The mean and deviation of the inputs come from a sample of about this many values.
_SAMPLED_VALUES = 50_000_000


def preprocess(inputs: Tensor, preprocessing: Mapping[str, Any]) -> Tensor:
    """Standardise raw inputs as a model's training data was.

    Args:
        inputs: ``[n, *preprocessing["shape"]]``; pictures are RGB from 0 to 255, channels first. For a fine-tuned
            text model, token numbers padded with -1.
        preprocessing: The entry of that name in ``model.ckpt``.
    """
    if preprocessing["mean"] is None:
        return inputs[:, : int((inputs != PADDING).sum(1).max())].long()
    if list(inputs.shape[1:]) != preprocessing["shape"]:
        raise ValueError(f"Each input must have shape {preprocessing['shape']}, got {list(inputs.shape[1:])}.")
    return (inputs.float() - preprocessing["mean"]).div_(preprocessing["std"])


def read_inputs(path: Any, preprocessing: Mapping[str, Any]) -> Tensor:
    """Read new data as a model's training data was read, ready for its network. Labels are not needed.

    Args:
        path: A table, folder, picture, array file or DataFrame, of the kind that the model was trained on.
        preprocessing: The entry of that name in ``model.ckpt``, or :attr:`FileDataModule.preprocessing`.
    """
    inputs = read_unlabelled(path, preprocessing.get("features"), Request())[0]
    check_memory(8 * math.prod(inputs.shape), f"{len(inputs):,} inputs", "Read them in parts, or use workflow.label.")
    return preprocess(read(inputs), preprocessing)


class _Stacked:
    """The inputs of several parts as one matrix, whose rows are read only when they are asked for."""

    def __init__(self, parts: list[Inputs]) -> None:
        self.parts = parts
        self.shape = (sum(map(len, parts)), math.prod(parts[0].shape[1:]))

    def __getitem__(self, chosen: slice) -> Tensor:
        rows, found = torch.arange(*chosen.indices(self.shape[0])), []
        for part in self.parts:
            if len(inside := rows[(rows >= 0) & (rows < len(part))]):
                found.append(read(part, inside).flatten(1).float())
            rows = rows - len(part)
        return torch.cat(found)


def as_list(names: Any) -> list[str]:
    return [str(names)] if isinstance(names, str | os.PathLike) else list(map(str, names or ()))


def make_request(
    *,
    verified: str | None,
    reviewed: str | None,
    corrections: list[str] | None,
    inputs: list[str] | None,
    encoder: str | None,
    limit: int | None,
    image_size: int | None,
    smallest_image: int,
    **others: Any,
) -> Request:
    """Check the arguments that the data modules of files share. The ``others`` are fields of the request."""
    if image_size is not None and (image_size := check_count(image_size, "image_size", smallest_image)) > MAX_SIDE:
        raise ValueError(f"image_size must be at most {MAX_SIDE}, got {image_size}.")
    return Request(
        checked={role: name for role, name in (("verified", verified), ("reviewed", reviewed)) if name},
        corrections=as_list(corrections),
        inputs=as_list(inputs),
        encoder=encoder and str(encoder),
        limit=None if limit is None else check_count(limit, "limit", MIN_EXAMPLES),
        image_size=image_size,
        **others,
    )


class FileDataModule(SourceDataModule):
    """Standardised inputs from a file or folder, with a tenth of the training rows held out for validation.

    Batches are ``(inputs, labels)``. With several labels in a cell, ``labels`` is ``[B, classes]`` of 0 and 1.
    docs/inputs.md describes the formats.

    Args:
        path: A folder of class folders; a table of picture paths, texts, numbers or categories, as a file or
            a DataFrame; an ``.npz`` archive; or a demo, ``digits`` or ``confused-digits``.
        label: The column or array to train on.
        true_label: A column or array of true labels, for scoring only.
        limit: Use at most this many training rows.
        batch_size: Summed over all devices, so that their number does not change the result.
        image_size: The side that pictures are resized to. Default: their own, up to 64, or the encoder's.
        seed: Seeds the hold-out and the shuffling.
        inputs: The columns to train on. Default: those that are not ids, dates or labels.
        ignore: Columns to leave out.
        label_separator: What joins several labels in a cell, or ``"none"``. Default: found from the cells.
        positive: For positive-unlabelled data, the labelled class. It becomes class 1, and all other rows class 0.
        encoding: Of a table that is not in UTF-8, UTF-16 or Windows-1252.
        encoder: A Hugging Face or timm model, by name or folder, whose features replace the texts or pictures.
        image_folder: What the paths of pictures are relative to. Default: the table's folder.
        corrections: Files of a reviewer's decisions, from the report. See :class:`TrustCorrections`.
        verified: A column or array of true labels, filled in for rows drawn at random.
        reviewed: One that is filled in for rows chosen in any other way.
        answers: Where a table has several annotators' answers: ``"auto"`` to find them; the columns, one for each
            annotator; the one column that says who answered; or a file of answers. The labels are then their majority,
            and :class:`CrowdCallback` takes all of them from :attr:`answers`.
        rules: Whether those are the votes of labelling rules.
        keep_given_labels: Hold out the same rows, with the same labels, as without the review, so that validation
            compares across rounds; and let :class:`RobustTrainingCallback` see the labels that the review changed.
        fine_tune: Give the inputs of ``encoder``, for :class:`PretrainedNetwork`, and not its features.
        num_workers: Of each loader. Default: up to four where the inputs are read from disk, and otherwise none.
        literal: Take every label for a class as it is written, ``-1`` and a folder called ``no_label`` too, and a
            labelling tool's copies of a picture for separate examples.
        group_copies: Hold out the copies and near copies of a row together, so that validation is on unseen rows.
        inspect_values: Tell codes from numbers, leave out inputs that give the labels away, and keep a class ``-1``
            that the inputs set apart.
    """

    def __init__(
        self,
        path: str | Any,
        label: str | None = None,
        true_label: str | None = None,
        limit: int | None = None,
        batch_size: int = 128,
        image_size: int | None = None,
        seed: int = 0,
        *,
        inputs: list[str] | None = None,
        ignore: list[str] | None = None,
        label_separator: str | None = None,
        positive: str | None = None,
        encoding: str | None = None,
        encoder: str | None = None,
        image_folder: str | None = None,
        corrections: list[str] | None = None,
        verified: str | None = None,
        reviewed: str | None = None,
        keep_given_labels: bool = False,
        answers: list[str] | None = None,
        rules: bool = False,
        fine_tune: bool = False,
        num_workers: int | None = None,
        literal: bool = False,
        group_copies: bool = True,
        inspect_values: bool = True,
    ) -> None:
        self._frame: Any = path if is_frame(path) else None
        if self._frame is None and not isinstance(path, str | os.PathLike | int):
            raise TypeError(f"path must be a path or a pandas DataFrame, got a {type(path).__name__}.")
        if fine_tune and not encoder:
            raise ValueError("fine_tune=True needs the name of a pretrained model in encoder=.")
        super().__init__(str(path) if self._frame is None else "DataFrame", batch_size, seed, group_copies)
        self.num_workers = None if num_workers is None else check_count(num_workers, "num_workers", 0)
        self.keep_given_labels = keep_given_labels
        self._request = make_request(
            label=label,
            true_label=true_label,
            verified=verified,
            reviewed=reviewed,
            corrections=corrections,
            answers=as_list(answers),
            rules=rules,
            inputs=inputs,
            ignore=as_list(ignore),
            label_separator=label_separator,
            positive=None if positive is None else str(positive),
            encoding=encoding,
            encoder=encoder,
            image_folder=image_folder,
            image_size=image_size,
            smallest_image=4,
            limit=limit,
            fine_tune=fine_tune,
            literal=literal,
            inspect_values=inspect_values,
        )

    @cached_property
    def task(self) -> Task:
        """What a label of this data is."""
        count = len(self.class_names)
        return MultiLabelTask(count) if self.source.multi_label else BinaryTask() if count == 2 else MulticlassTask()

    @property
    def encoder(self) -> dict[str, Any] | None:
        """The description of the pretrained model, if there is one."""
        return encoder_of(self.source.features)

    @cached_property
    def preprocessing(self) -> dict[str, Any]:
        """For :func:`read_inputs`, as tensors and builtins: ``shape``, ``mean``, ``std`` and ``features``."""
        inputs, features = self.source.train.inputs, self.source.features
        if features and self._request.fine_tune:
            return of_encoder_inputs(features)
        sample = read(inputs, slice(None, None, max(1, math.prod(inputs.shape) // _SAMPLED_VALUES))).float()
        std, mean = torch.std_mean(sample, (0, *range(2, sample.ndim)), correction=0, keepdim=True)
        std = divisors(features, std[0])
        std = torch.where(std <= 1e-7 * mean[0].abs(), 1, std)
        return {"shape": list(inputs.shape[1:]), "mean": mean[0], "std": std, "features": features}

    @property
    def answers(self) -> dict[str, Any] | None:
        """The columns task, worker and label of the answers about the training loader's rows, if there are any."""
        if self.source.annotations is None:
            return None
        answers, workers, _ = self.source.annotations
        fitted = self.split.fitted
        loader_rows = torch.full((answers.size,), -1).index_copy_(0, fitted, torch.arange(len(fitted)))
        columns = {
            "task": loader_rows.numpy()[answers.rows[answers.item]],
            "worker": np.array(workers, object)[answers.worker],
            "label": np.array(self.class_names, object)[answers.label],
        }
        return {name: column[columns["task"] >= 0] for name, column in columns.items()}

    @property
    def rules(self) -> bool:
        """Whether those answers are the votes of labelling rules."""
        return bool(self.source.annotations and self.source.annotations.rules)

    @property
    def is_reviewed(self) -> bool:
        """Whether any label has been checked."""
        return bool(self._request.corrections or self._request.checked)

    @property
    def tags_before_and_after_review(self) -> Tensor | None:
        """``[2, training rows, tags]``, if each row has several tags and some were reviewed."""
        if (review := self.source.review) is None or not self.source.multi_label:
            return None
        return torch.stack([review.given, self.source.train.labels])[:, self.split.fitted]

    @cached_property
    def given_labels(self) -> Tensor:
        """Those of the training rows, from before the review if ``keep_given_labels`` is set and the row had one."""
        labels, review = self.source.train.labels, self.source.review
        if review is None or not self.keep_given_labels:
            return labels
        return review.given.where(review.given != NO_LABEL, labels)

    @property
    def verified_rows(self) -> Tensor:
        """For each row of the training loader, whether it was checked as part of a random sample."""
        review, known = self.source.review, self.reviewed_labels != NO_LABEL
        return known if review is None or self.source.multi_label else known & review.verified[self.split.fitted]

    @property
    def reviewed_labels(self) -> Tensor:
        """For each row of the training loader, the label that the review settled, or ``-100``."""
        trusted, fitted = self.source.trusted, self.split.fitted
        return torch.full_like(fitted, NO_LABEL) if trusted is None else trusted[fitted]

    def reviewed_dataset(self) -> Dataset[Any]:
        """Those rows alone, with their settled labels."""
        return self._dataset(self.source.train, self.split.fitted[self.reviewed_labels != NO_LABEL], training=False)

    def fingerprint(self) -> str:
        """A hash of everything that training sees. Run folders store it, so it must never change."""
        source = self.source
        digest = hashlib.sha256(json.dumps(source.class_names).encode())
        tensors: list[Inputs] = [] if source.trusted is None else [source.trusted]
        if source.review is not None and source.review.verified.any():
            tensors.append(source.review.verified)
        if source.annotations is not None:
            answers = source.annotations.answers
            tensors += [*map(torch.from_numpy, (answers.item, answers.worker, answers.label))]
            tensors.append(torch.tensor([source.annotations.rules]))
        for rows in filter(None, (source.train, source.validation)):
            tensors += [rows.labels] if source.digest else [rows.inputs, rows.labels]
        if source.digest:
            digest.update(f"{source.digest} {list(source.train.inputs.shape)}".encode())
        for values in tensors:
            for part in chunks(values):
                digest.update(part.contiguous().numpy().data)
        return digest.hexdigest()

    def _read(self) -> Source:
        request = self._request
        if self.trainer is not None:
            request = replace(request, device=self.trainer.strategy.root_device, processes=self.trainer.num_devices)
        return read_source(self.path if self._frame is None else self._frame, request)

    @property
    def sketch(self) -> Sketch:
        """A few numbers for each training row, by which copies and strays are found."""
        return self._sketch.rows(slice(len(self.source.index)))

    @cached_property
    def _sketch(self) -> Sketch:
        """With any test rows after them, so that inputs on disk are read once."""
        parts = [rows.inputs for rows in (self.source.train, self.source.test) if rows]
        if self.preprocessing["mean"] is None:
            tokens = (some - PADDING for part in parts for some in chunks(part, 64))
            parts = [torch.cat([prints_of(some, len(some), some.device) for some in tokens])]
        return Sketch.of(_Stacked(parts), len(self.source.index))

    def _find_copies(self, *parts: str) -> Tensor:
        return find_copies(self._sketch if "test" in parts else self.sketch, len(self.class_names))

    def _describe(self, classes: str, rows: str) -> list[str]:
        lines, inputs = super()._describe(classes, rows), self.source.train.inputs
        if isinstance(inputs, LazyInputs) and inputs.on_disk:
            lines[-1] = lines[-1].removesuffix(".") + ", read from disk as they are needed."
        return [f"Encoder: {pinned_name(self.encoder)}.", *lines] if self.encoder else lines

    def _may_hold_out(self, labelled: Tensor) -> Tensor:
        source = self.source
        if self.keep_given_labels and source.review is not None:
            return labelled_rows(source.review.given)
        return labelled if source.trusted is None else labelled & (source.trusted == NO_LABEL)

    def _training_labels(self) -> Tensor:
        trainer: Any = self.trainer
        running = trainer.callbacks if trainer and trainer.state.status == "running" else ()
        trust = next((callback for callback in running if isinstance(callback, TrustCorrections)), None)
        labels, trusted = self.source.train.labels, self.source.trusted
        if trusted is None or trust is None:
            return labels
        # The method sees the reviewed rows as they were given if it can learn from that, and else as unlabelled.
        shown = self.given_labels if trust.hands_over else torch.full_like(trusted, NO_LABEL)
        return shown.where(trusted != NO_LABEL, labels)

    def _dataset(self, rows: Rows, chosen: Tensor, training: bool) -> BatchedDataset:
        labels = rows.labels.masked_fill(rows.labels == OTHER_CLASS, NO_LABEL)
        scale = {key: self.preprocessing[key] for key in ("shape", "mean", "std")}
        return BatchedDataset(rows.inputs, labels, chosen, partial(preprocess, preprocessing=scale))

    def _loader_options(self, rows: Rows) -> dict[str, Any]:
        workers = default_workers(rows.inputs, self.trainer) if self.num_workers is None else self.num_workers
        return {"collate_fn": tuple, "num_workers": workers}

    def _locate(self, audit: Any, rows: Tensor) -> Any:
        if not audit.ids and self.path not in DEMOS:
            audit = replace(audit, ids=list(map(self.source.content_id, rows.tolist())))
        if self._frame is not None:
            audit = replace(audit, frame_index=self._frame.index[list(self.source.lines)][rows.tolist()])
        return audit
