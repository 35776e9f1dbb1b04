"""Tags for new sentences, and masks for new pictures."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from PIL import Image, PngImagePlugin

from lightning_noisy._files import atomic_path, write_text
from lightning_noisy._tags import find_spans, scheme_of, write_spans
from lightning_noisy.app.datasets import Forward, each_logits, ids_of, list_pictures, sort_files
from lightning_noisy.app.formats import (
    COLOUR,
    Request,
    colours_of,
    has_conll_suffix,
    is_picture,
    listed,
    load_pictures,
    looks_like_picture,
    open_stored,
    read_new_sentences,
    upright_size,
)
from lightning_noisy.app.models import word_inputs
from lightning_noisy.app.run._kind import Say

# A file of predictions is known by its first line, and a predicted mask by a hash of its pixels under the key _MARK.
_CONLL_START = "# predicted by lightning-noisy\n"
_FIELDS = ["index", "id", "tokens", "predicted_tags", "confidence"]
_MARK = "lightning-noisy"
# Logits are interpolated to at most this many values. Beyond that the classes are enlarged, which is blockier.
_SMOOTHED = 1 << 24


def tag_sentences(
    forward: Forward, saved: Mapping[str, Any], data: Path, out: Path, request: Request, say: Say
) -> Path:
    """Write JSON Lines or CoNLL, as ``out`` or else ``data`` is. Returns the file."""
    sentences, notes, was_json = read_new_sentences(data, request)
    out = out / f"predictions.{'jsonl' if was_json else 'conll'}" if out.is_dir() else out
    as_json = out.suffix.lower() in (".jsonl", ".json", ".ndjson")
    if not (as_json or has_conll_suffix(out) or out.suffix.lower() in (".txt", ".tsv")) or out.suffix == ".gz":
        raise ValueError(f"--out {out} is not a folder, or a file for tags. End its name with .jsonl or .conll.")
    if out.exists() and not _holds_tags(out):
        raise ValueError(f"{out} exists and is not a file of predictions. Choose another --out.")
    names, counts = saved["class_names"], Counter[str]()
    lines = [] if as_json else [_CONLL_START]
    filled = [sentence.words for sentence in sentences if sentence.words]
    logits = each_logits(forward, word_inputs(filled, saved["preprocessing"], request.device))
    for index, (sentence, name) in enumerate(zip(sentences, ids_of(sentences), strict=True)):
        confidences, classes = next(logits).softmax(0).max(0) if sentence.words else (np.empty(0), np.empty(0))
        tags = [names[number] for number in classes.tolist()]
        if scheme_of(names) == "BIIB":
            # An entity that starts with I- is not valid IOB2.
            tags = write_spans(find_spans(tags), len(tags))
        counts.update(tags)
        if as_json:
            values = index, name, sentence.words, tags, [round(value, 4) for value in confidences.tolist()]
            lines.append(json.dumps(dict(zip(_FIELDS, values, strict=True)), ensure_ascii=False) + "\n")
        else:
            lines += [
                f"{' '.join(word.split()) or '_'}\t{tag}\n" for word, tag in zip(sentence.words, tags, strict=True)
            ]
            lines.append("\n")
    write_text(out, "".join(lines))
    shares = listed(f"{name} {count:,}" for name, count in counts.most_common())
    say("\n".join([*notes, f"Tagged {len(sentences):,} sentences: {shares}."]))
    return out


def draw_masks(forward: Forward, saved: Mapping[str, Any], data: Path, out: Path) -> str:
    """Write a PNG for each picture, upright and of its size, with the training masks' values. Returns a summary."""
    features, targets = saved["preprocessing"], _targets(data, out)
    paths, counts = list(targets.values()), np.zeros(len(saved["class_names"]))
    pictures = list(load_pictures(paths, features["width"], features["height"]))
    for target, path, logits in zip(targets, paths, each_logits(forward, pictures), strict=True):
        width, height = upright_size(path)[0]
        scale = min((_SMOOTHED / (len(logits) * width * height)) ** 0.5, 1)
        logits = F.interpolate(logits[None], (round(height * scale) or 1, round(width * scale) or 1), mode="bilinear")
        classes = logits[0].max(0).indices.numpy()
        counts += np.bincount(classes.ravel(), minlength=len(counts)) / classes.size / len(paths)
        mask = _as_picture(classes, features["codes"], features["palette"]).resize(
            (width, height), Image.Resampling.NEAREST
        )
        text = PngImagePlugin.PngInfo()
        text.add_text(_MARK, _digest(mask))
        with atomic_path(target) as scratch:
            mask.save(scratch, "PNG", pnginfo=text)
    shares = listed(f"{saved['class_names'][c]} {counts[c]:.1%}" for c in np.argsort(-counts) if counts[c])
    return f"Drew {len(paths):,} masks: {shares}."


def _holds_tags(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        line = file.readline(1 << 20)
    return line in ("", _CONLL_START) or (line.startswith('{"index": 0, "id": ') and f'"{_FIELDS[3]}": ' in line)


def _targets(data: Path, out: Path) -> dict[Path, Path]:
    """The picture for each mask to write. In a folder like that of training, its masks are passed over."""
    if out.is_file() or looks_like_picture(out.name):
        raise ValueError(f"--out {out} is a file, and masks go into a folder. Give one.")
    if data.is_dir():
        masks = {mask.path for mask in sort_files(data)[1]}
        files = [name for name in list_pictures(data, [out]) if data / name not in masks]
        pictures = {name: data / name for name in files}
    else:
        pictures = {data.name: data} if looks_like_picture(data.name) or is_picture(data) else {}
    if not pictures:
        raise ValueError(f"The model draws masks, and {data} holds no pictures. Give a picture, or a folder of them.")
    targets: dict[Path, Path] = {}
    for name, path in pictures.items():
        if (other := targets.setdefault(target := (out / name).with_suffix(".png"), path)) != path:
            raise ValueError(f"{other} and {path} would both get the mask {target}. Rename one.")
        if target.exists() and not _is_prediction(target):
            raise ValueError(f"{target} exists and is not a prediction, or has been edited. Choose another --out.")
    return targets


def _is_prediction(path: Path) -> bool:
    try:
        with open_stored(path) as mask:
            return _MARK in mask.info and mask.info[_MARK] == _digest(mask)
    except (OSError, SyntaxError, ValueError):
        return False


def _digest(mask: Image.Image) -> str:
    return hashlib.sha256(np.asarray(mask).astype("<i4").tobytes()).hexdigest()


def _as_picture(classes: np.ndarray, codes: Sequence[int], palette: Sequence[int] | None) -> Image.Image:
    values = np.array(codes)
    if values.max() >= COLOUR:
        return Image.fromarray(colours_of(values).astype(np.uint8)[classes])
    mask = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[classes])
    if palette:
        table = np.zeros((256, 3), np.uint8)
        table[values] = colours_of(np.array(palette))
        mask.putpalette(table.tobytes())
    return mask
