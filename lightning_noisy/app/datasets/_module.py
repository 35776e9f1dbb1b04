"""A file or folder as a LightningDataModule."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_noisy._checks import NO_LABEL, check_count
from lightning_noisy._memory import check_memory
from lightning_noisy.app.columns import OTHER_CLASS, Request, Rows, Source, keep_positive
from lightning_noisy.app.datasets._corrections import apply_review
from lightning_noisy.app.datasets._digits import DEMOS, read_digits
from lightning_noisy.app.datasets._labelled import read_class_folders, read_labelled_table, source_of_table
from lightning_noisy.app.datasets._loading import BatchedDataset, default_workers
from lightning_noisy.app.datasets._npz import read_npz
from lightning_noisy.app.datasets._trust_corrections import TrustCorrections
from lightning_noisy.app.datasets._unlabelled import read_unlabelled
from lightning_noisy.app.formats import (
    MAX_SIDE,
    LazyInputs,
    check_readable,
    index_ids,
    is_frame,
    is_table_folder,
    listed,
    read,
    table_if_frame,
)
from lightning_noisy.app.models import PADDING, divisors, encoder_of, of_encoder_inputs, pinned_name
from lightning_noisy.core import Task
from lightning_noisy.tasks import BinaryTask, MulticlassTask, MultiLabelTask

_MIN_ROWS = 10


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


def as_list(names: Any) -> list[str]:
    return [str(names)] if isinstance(names, str | os.PathLike) else list(map(str, names or ()))


class FileDataModule(LightningDataModule):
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
    ) -> None:
        super().__init__()
        self._frame: Any = path if is_frame(path) else None
        if self._frame is None and not isinstance(path, str | os.PathLike | int):
            raise TypeError(f"path must be a path or a pandas DataFrame, got a {type(path).__name__}.")
        if fine_tune and not encoder:
            raise ValueError("fine_tune=True needs the name of a pretrained model in encoder=.")
        self.path = str(path) if self._frame is None else "DataFrame"
        self.label, self.true_label, self.seed = label, true_label, seed
        self.num_workers = None if num_workers is None else check_count(num_workers, "num_workers", 0)
        self.limit = None if limit is None else check_count(limit, "limit", _MIN_ROWS)
        self.image_size = None if image_size is None else check_count(image_size, "image_size", 4)
        if (self.image_size or 0) > MAX_SIDE:
            raise ValueError(f"image_size must be at most {MAX_SIDE}, got {image_size}.")
        self.batch_size, self.corrections = check_count(batch_size, "batch_size"), as_list(corrections)
        self.keep_given_labels = keep_given_labels
        self._request = Request(
            checked={role: name for role, name in (("verified", verified), ("reviewed", reviewed)) if name},
            answers=as_list(answers),
            rules=rules,
            inputs=as_list(inputs),
            ignore=as_list(ignore),
            label_separator=label_separator,
            positive=None if positive is None else str(positive),
            encoding=encoding,
            encoder=encoder and str(encoder),
            image_folder=image_folder,
            fine_tune=fine_tune,
        )
        # A run reads the data before its Trainer is attached.
        self._planned: Any = None

    @property
    def class_names(self) -> list[str]:
        return self.source.class_names

    @cached_property
    def task(self) -> Task:
        """What a label of this data is."""
        count = len(self.class_names)
        return MultiLabelTask(count) if self.source.multi_label else BinaryTask() if count == 2 else MulticlassTask()

    @property
    def description(self) -> str:
        """What was read: the columns used and left out, the classes and the rows."""
        source, (fitted, held_out) = self.source, self.split
        counts = {
            "to train on": len(fitted),
            "held out": len(held_out),
            "unlabelled or dropped": len(source.index) - len(fitted) - len(held_out),
            "to validate on": len(source.validation.labels) if source.validation else 0,
            "to test on": len(source.test.labels) if source.test else 0,
        }
        rows = ", ".join(f"{count:,} {role}" for role, count in counts.items() if count)
        shape = "x".join(map(str, source.train.inputs.shape[1:]))
        encoder, inputs = encoder_of(source.features), source.train.inputs
        pretrained = [f"Encoder: {pinned_name(encoder)}."] if encoder else []
        streamed = ", read from disk as they are needed" * (isinstance(inputs, LazyInputs) and inputs.on_disk)
        classes = f"{len(self.class_names):,} classes: {listed(self.class_names)}."
        return "\n".join([*source.notes, *pretrained, classes, f"Rows: {rows}. Inputs of size {shape}{streamed}."])

    @cached_property
    def preprocessing(self) -> dict[str, Any]:
        """For :func:`read_inputs`, as tensors and builtins: ``shape``, ``mean``, ``std`` and ``features``."""
        inputs, features = self.source.train.inputs, self.source.features
        if features and self._request.fine_tune:
            return of_encoder_inputs(features)
        sample = read(inputs, slice(None, None, max(1, math.prod(inputs.shape) // 50_000_000))).float()
        std, mean = torch.std_mean(sample, (0, *range(2, sample.ndim)), correction=0, keepdim=True)
        std = divisors(features, std[0])
        std = torch.where(std <= 1e-7 * mean[0].abs(), 1, std)
        return {"shape": list(inputs.shape[1:]), "mean": mean[0], "std": std, "features": features}

    @property
    def answers(self) -> dict[str, Any] | None:
        """The columns task, worker and label of the answers about the training loader's rows, if there are any."""
        if (own := self.source.annotations) is None:
            return None
        fitted, answers = self.split[0], own.answers
        tasks = torch.full((answers.size,), -1).index_copy_(0, fitted, torch.arange(len(fitted)))
        tasks = tasks.numpy()[answers.rows[answers.item]]
        names = np.array(own.workers, object)[answers.worker], np.array(self.class_names, object)[answers.label]
        return {
            name: column[tasks >= 0] for name, column in zip(("task", "worker", "label"), (tasks, *names), strict=True)
        }

    @property
    def rules(self) -> bool:
        """Whether those answers are the votes of labelling rules."""
        return bool(self.source.annotations and self.source.annotations.rules)

    @property
    def is_reviewed(self) -> bool:
        """Whether any label has been checked."""
        return bool(self.corrections or self._request.checked)

    @property
    def verified_rows(self) -> Tensor:
        """For each row of the training loader, whether it was checked as part of a random sample."""
        review, known = self.source.review, self.reviewed_labels != NO_LABEL
        return known if review is None or self.source.multi_label else known & review.verified[self.split[0]]

    @property
    def reviewed_labels(self) -> Tensor:
        """For each row of the training loader, the label that the review settled, or ``-100``."""
        trusted, fitted = self.source.trusted, self.split[0]
        return torch.full_like(fitted, NO_LABEL) if trusted is None else trusted[fitted]

    def reviewed_dataset(self) -> Dataset[Any]:
        """Those rows alone, with their settled labels."""
        return self._dataset(self.source.train, self.split[0][self.reviewed_labels != NO_LABEL])

    def train_dataloader(self) -> DataLoader[Any]:
        trainer: Any = self.trainer
        running = trainer.callbacks if trainer and trainer.state.status == "running" else ()
        train, trusted = self.source.train, self.source.trusted
        trust = next((callback for callback in running if isinstance(callback, TrustCorrections)), None)
        if trusted is not None and trust is not None:
            # The method sees the reviewed rows as they were given if it can learn from that, and else as unlabelled.
            shown = self._as_given.labels if trust.hands_over else torch.full_like(trusted, NO_LABEL)
            train = Rows(train.inputs, shown.where(trusted != NO_LABEL, train.labels))
        return self._loader(train, self.split[0], shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        source = self.source
        return self._loader(source.validation) if source.validation else self._loader(self._as_given, self.split[1])

    def test_dataloader(self) -> DataLoader[Any]:
        if self.source.test is None:
            raise ValueError(f"{self.path} has no test rows. Add x_test and y_test, a split column or a test folder.")
        return self._loader(self.source.test)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.source.test or self.source.train)

    @property
    def _is_demo(self) -> bool:
        return self.path in DEMOS

    @cached_property
    def source(self) -> Source:
        trainer = self.trainer or self._planned
        chosen: dict[str, Any] = {name: getattr(self, name) for name in ("label", "true_label", "limit", "image_size")}
        chosen |= {"device": trainer.strategy.root_device, "processes": trainer.num_devices} if trainer else {}
        request, path = replace(self._request, **chosen), Path(self.path).expanduser()
        if (table := table_if_frame(self._frame)) is not None:
            source = source_of_table(table, request)
            if source.ids is None and self._frame.index.is_unique and (ids := index_ids(self._frame)):
                source.ids = [ids[line] for line in source.lines]
        elif self._is_demo:
            if self.label or self.true_label or request.checked or request.encoder or request.inputs:
                raise ValueError("The digits demo brings its own inputs and labels; leave out --label and the like.")
            source = read_digits(self.path, self.limit)
        else:
            check_readable(path)
            read_file = read_npz if path.suffix.lower() == ".npz" else read_labelled_table
            source = (read_class_folders if path.is_dir() and not is_table_folder(path) else read_file)(path, request)
        if source.annotations is None and (request.rules or set(request.answers) - {"auto", "none"}):
            raise ValueError(f"--answers and --rules need a table of the items, and {self.path} is not one.")
        if request.positive:
            keep_positive(source, request.positive)
        if self.is_reviewed:
            apply_review(source, [Path(file).expanduser() for file in self.corrections], self.limit is not None)
        return source

    @cached_property
    def _as_given(self) -> Rows:
        """The training rows, with the labels from before the review if those are kept and there are any."""
        train, review = self.source.train, self.source.review
        if review is None or not self.keep_given_labels:
            return train
        return Rows(train.inputs, review.given.where(review.given != NO_LABEL, train.labels))

    @cached_property
    def split(self) -> tuple[Tensor, Tensor]:
        """The rows that are fitted, and those held out. Unlabelled ones are in neither."""
        source = self.source
        labelled = source.train.labelled
        free = labelled if source.trusted is None else labelled & (source.trusted == NO_LABEL)
        if self.keep_given_labels and source.review is not None:
            free = Rows(source.train.inputs, source.review.given).labelled
        if (count := int(free.sum())) < _MIN_ROWS:
            kind = "labelled" if source.trusted is None else "labelled, unreviewed"
            raise ValueError(f"{self.path} has {count} {kind} training rows; at least {_MIN_ROWS} are needed.")
        # Drawn over all rows, so that a review leaves the rest of the hold-out as it was.
        rows = torch.randperm(len(free), generator=torch.Generator().manual_seed(self.seed))
        held = rows[free[rows]][: count // 10 if source.validation is None else 0]
        return labelled.index_fill(0, held, False).nonzero()[:, 0], held.sort().values

    @property
    def _index(self) -> Any:
        """A DataFrame's index at the training rows."""
        return None if self._frame is None else self._frame.index[list(self.source.lines)]

    @property
    def _validation_rows(self) -> Rows:
        train, held_out = self._as_given, self.split[1]
        return self.source.validation or Rows(train.inputs[held_out], train.labels[held_out])

    def _dataset(self, rows: Rows, chosen: Tensor) -> BatchedDataset:
        labels = rows.labels.masked_fill(rows.labels == OTHER_CLASS, NO_LABEL)
        scale = {key: self.preprocessing[key] for key in ("shape", "mean", "std")}
        return BatchedDataset(rows.inputs, labels, chosen, partial(preprocess, preprocessing=scale))

    def _loader(self, rows: Rows, chosen: Tensor | None = None, shuffle: bool = False) -> DataLoader[Any]:
        dataset = self._dataset(rows, torch.arange(len(rows.labels)) if chosen is None else chosen)
        workers = default_workers(rows.inputs, self.trainer) if self.num_workers is None else self.num_workers
        # A loader would draw a seed from the global state, and at another moment in a resumed fit.
        return dataset.loader(self.trainer, self.batch_size, self.seed, shuffle, workers, generator=torch.Generator())

    _source, _split = property(lambda self: self.source), property(lambda self: self.split)
