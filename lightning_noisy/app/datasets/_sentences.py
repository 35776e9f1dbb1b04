"""Tagged sentences, from a file or a folder of files, as a dataset."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy.app.datasets._sentence_names import names_of
from lightning_noisy.app.datasets._source import MIN_EXAMPLES, PARTS, SENTENCES, Rows, Source, id_of_content
from lightning_noisy.app.datasets._tag_votes import with_one_version
from lightning_noisy.app.formats import Request, Sentence, TagScheme, listed, plain_tag, read_lines, read_tagged

CLASSES_FILE = "classes.txt"
_MAX_TAGS = 500


def read_sentences(path: Path, request: Request) -> Source:
    sentences, notes = read_tagged(path, request)
    _name_numbers(sentences, (path if path.is_dir() else path.parent) / CLASSES_FILE, request, notes)
    scheme = TagScheme([cell for sentence in sentences if sentence.split == "train" for cell in sentence.tags["label"]])
    notes += _normalise(sentences, scheme)
    sentences = with_one_version(sentences, scheme, notes)
    train_rows, *other_rows = (_tagged_rows(sentences, part, request, notes) for part in PARTS)
    train_rows = train_rows[: request.limit]
    if len(train_rows) < MIN_EXAMPLES:
        raise ValueError(
            f"{path} has {len(train_rows)} tagged training sentences; at least {MIN_EXAMPLES} are needed. In a CoNLL "
            "file, an empty line ends each."
        )
    train, validation, test = ([sentences[row] for row in rows] for rows in (train_rows, *other_rows))
    trained_on = ("label", *request.checked)
    names = scheme.classes(tag for sentence in train for role in trained_on for tag in sentence.tags[role])
    _check_tags({tag for sentence in train for tag in sentence.tags["label"]} - {""}, path)
    every_tag = (tag for sentence in train + validation + test for tags in sentence.tags.values() for tag in tags)
    if unseen := [name for name in scheme.classes(every_tag) if name not in names]:
        notes.append(f"No training sentence has {listed(unseen)}, so those count as misses.")
    numbers = {name: number for number, name in enumerate(names + unseen)} | {"": NO_LABEL}

    def encode(tags: Sequence[str]) -> Tensor:
        return torch.tensor([numbers[tag] for tag in tags])

    def rows_of(part: Sequence[Sentence]) -> Rows:
        return Rows([sentence.words for sentence in part], [encode(_given(sentence)) for sentence in part])

    truths = {
        role: [encode(sentence.tags[role] or [""] * len(sentence.words)) for sentence in train]
        for role in request.truths
    }
    return Source(
        rows_of(train),
        names,
        torch.tensor(train_rows),
        SENTENCES,
        ids=names_of(train),
        true_labels=truths.pop("true-label", None),
        checked=truths,
        validation=rows_of(validation) if validation else None,
        test=rows_of(test) if test else None,
        unseen_names=unseen,
        features={"kind": SENTENCES},
        notes=notes,
    )


def _tagged_rows(sentences: Sequence[Sentence], part: str, request: Request, notes: list[str]) -> list[int]:
    """The places of the sentences of one split that have tags."""
    rows = [row for row, sentence in enumerate(sentences) if sentence.split == part]
    tagged = [row for row in rows if _given(sentences[row])]
    if skipped := len(rows) - len(tagged):
        remedy = " Name their tags with --true-label." if part == "test" and not request.true_label else ""
        notes.append(f"Left out {skipped:,} {part} sentences that have no tags.{remedy}")
    return tagged


def ids_of(sentences: Sequence[Sentence]) -> list[str]:
    """The id that a sentence came with, or else a hash of its words."""
    return [sentence.id or id_of_content(json.dumps(sentence.words).encode()) for sentence in sentences]


def _name_numbers(sentences: Sequence[Sentence], file: Path, request: Request, notes: list[str]) -> None:
    """Tags that are numbers get their names from classes.txt, if it is there."""
    cells = {cell: plain_tag(cell) for sentence in sentences for tags in sentence.tags.values() for cell in tags}
    if not any(cells.values()) or not all(tag.isdecimal() for tag in cells.values() if tag):
        return
    if not file.is_file():
        notes.append(f"The tags are numbers. To score whole entities, list their names in {file}, from 0, one a line.")
        return
    names = read_lines(file, request.encoding)
    if (largest := max(int(tag) for tag in cells.values() if tag)) >= len(names):
        raise ValueError(f"{file} has {len(names)} names, and a tag is {largest}. List one name a line, from tag 0.")
    named = {cell: names[int(tag)] if tag else "" for cell, tag in cells.items()}
    for sentence in sentences:
        sentence.tags = {role: [named[cell] for cell in tags] for role, tags in sentence.tags.items()}
    notes.append(f"Names of the tags from {file.name}.")


def _normalise(sentences: Sequence[Sentence], scheme: TagScheme) -> list[str]:
    changed = 0
    for sentence in sentences:
        cells = sentence.tags["label"]
        # Where a blank stands for O, a column that is blank throughout a sentence has still not been filled in.
        sentence.tags = {
            role: scheme.read(tags, sentence.where) if role == "label" or any(tags) else tags
            for role, tags in sentence.tags.items()
        }
        changed += sum(plain_tag(old) != new for old, new in zip(cells, sentence.tags["label"], strict=True))
        for role in ("verified", "reviewed"):
            checked = sentence.tags.get(role, ())
            if any(checked) and any(
                given and not true for given, true in zip(sentence.tags["label"], checked, strict=False)
            ):
                raise ValueError(
                    f"{sentence.where}: only some words have a --{role} tag. Give all of them one, or none."
                )
    why = "they were IOB1, BIOES or the like, or spelled otherwise"
    why = why if scheme.outside is None else f"took {scheme.outside or 'an empty cell'} for O"
    return [f"Rewrote {changed:,} tags as IOB2, in which B- starts every entity: {why}."] * bool(changed)


def _given(sentence: Sentence) -> list[str]:
    """Its tags, or an empty list. Test sentences are scored against their true ones, where they have any."""
    sets = ("true-label", "label") if sentence.split == "test" else ("label",)
    return next((tags for role in sets if any(tags := sentence.tags.get(role, []))), [])


def _check_tags(tags: set[str], path: Path) -> None:
    if not 2 <= len(tags) <= _MAX_TAGS:
        raise ValueError(
            f"The training sentences of {path} have {len(tags):,} different tags ({listed(sorted(tags), 5)}), and 2 to "
            f"{_MAX_TAGS} are needed. Choose their column or field with --label."
        )
