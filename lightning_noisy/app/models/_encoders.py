"""The features of texts or pictures under a frozen encoder, by way of the cache."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy._memory import check_memory
from lightning_noisy.app.formats import Inputs, check_pictures, held_or_streamed, load_pictures
from lightning_noisy.app.models._cache import FeatureCache
from lightning_noisy.app.models._pretrained import Encoder, Preparation, explaining_failure
from lightning_noisy.app.process import progress

_BATCH = 32


def encode_texts(texts: Sequence[str], encoder: Mapping[str, Any], device: torch.device | None) -> Tensor:
    def start(rows: list[int]) -> tuple[list[int], Callable[[list[int]], Tensor]]:
        place = device_or_best(device)
        prepare, model = Preparation(encoder), Encoder(encoder).to(place)
        longest_first = sorted(rows, key=lambda row: -len(texts[row]))
        return longest_first, lambda rows: model(prepare([texts[row] for row in rows]).to(place))

    keys = [hashlib.sha256(text.encode(errors="replace")).digest() for text in texts]
    return torch.from_numpy(np.stack(encode_cached(keys, encoder, start)))


def encode_pictures(
    paths: Sequence[Path], keys: Sequence[bytes], encoder: Mapping[str, Any], device: torch.device | None
) -> Tensor:
    """``keys`` identify the files' contents."""

    def start(rows: list[int]) -> tuple[list[int], Callable[[list[int]], Tensor]]:
        check_pictures([paths[row] for row in rows])
        place = device_or_best(device)
        prepare, model = Preparation(encoder), Encoder(encoder).to(place)

        def encode(rows: list[int]) -> Tensor:
            pixels = load_pictures([paths[row] for row in rows], encoder["size"], quiet=True, resize=prepare.resize)
            return model(prepare.standardise(pixels.to(place)))

        return rows, encode

    return torch.from_numpy(np.stack(encode_cached(keys, encoder, start)))


def picture_inputs(paths: Sequence[Path], pictures: Mapping[str, Any], processes: int) -> Inputs:
    """The bytes that a network trains on, by the entry ``pictures`` of the features' description."""
    encoder = pictures.get("encoder")
    return held_or_streamed(paths, pictures["size"], processes, Preparation(encoder).resize if encoder else None)


def device_or_best(device: torch.device | None) -> torch.device:
    return device or torch.device("cuda" if torch.cuda.is_available() else "cpu")


def encode_cached(
    keys: Sequence[bytes],
    encoder: Mapping[str, Any],
    start: Callable[[list[int]], tuple[list[int], Callable[[list[int]], Iterable[Tensor]]]],
) -> list[np.ndarray]:
    """``start`` is called only if rows are missing from the cache. It orders them, and returns what encodes some."""
    cache = FeatureCache("features-2-" + hashlib.sha256(json.dumps(encoder, sort_keys=True).encode()).hexdigest()[:24])
    first_rows = {key: row for row, key in enumerate(keys)}
    features = cache.read(first_rows)
    if missing := [row for key, row in first_rows.items() if key not in features]:
        missing, encode = start(missing)
        with progress(f"Encoding with {Path(encoder['name']).name}", len(first_rows), initial=len(features)) as bar:
            for rows in (missing[i : i + _BATCH] for i in range(0, len(missing), _BATCH)):
                with explaining_failure(encoder), torch.inference_mode():
                    encoded = zip(rows, encode(rows), strict=True)
                    new = {keys[row]: values.float().cpu().numpy() for row, values in encoded}
                if not features:
                    size = 2 * len(keys) * next(iter(new.values())).nbytes
                    check_memory(size, f"The features of {len(keys):,} examples", "Pass --limit.")
                cache.write(new)
                features |= new
                bar.update(len(rows))
    return [features[key] for key in keys]
