"""Frozen Hugging Face models that turn texts or pictures into features."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy.data._cache import FeatureCache
from lightning_noisy.data._pictures import for_each_picture, load_pictures, open_picture
from lightning_noisy.data._progress import progress

_MAX_TOKENS = 256
_BATCH = 32


def describe_encoder(name: str, kind: str, image_size: int | None) -> dict[str, Any]:
    """All that is needed to get the same features again. ``kind`` is ``text`` or ``pictures``."""
    folder = Path(name).expanduser()
    encoder: dict[str, Any] = {"name": str(folder.absolute()) if folder.is_dir() else name, "revision": None}
    config = _load("AutoConfig", encoder)
    encoder["revision"] = _folder_digest(folder) if folder.is_dir() else getattr(config, "_commit_hash", None)
    reads_text = hasattr(config, "vocab_size") or hasattr(config, "text_config")
    if (kind == "text") != reads_text and not hasattr(config, "vision_config"):
        example = "sentence-transformers/all-MiniLM-L6-v2" if kind == "text" else "facebook/dinov2-small"
        raise ValueError(f"--encoder {name} cannot read {kind}. Choose one that can, such as {example}.")
    if kind == "text":
        return encoder | {"tokens": min(_MAX_TOKENS, getattr(config, "max_position_embeddings", _MAX_TOKENS))}
    if timm := getattr(config, "pretrained_cfg", None):
        mean, std, side = timm["mean"], timm["std"], timm["input_size"][-1]
    else:
        processor = _load("AutoImageProcessor", encoder).to_dict()
        mean, std = processor.get("image_mean") or [0.0], processor.get("image_std") or [1.0]
        size = processor["crop_size"] if processor.get("do_center_crop") else processor.get("size") or {}
        side = size.get("height") or size.get("shortest_edge") or 224
    return encoder | {"size": image_size or side, "mean": list(mean), "std": list(std)}


def encode_texts(texts: Sequence[str], encoder: Mapping[str, Any], device: torch.device | None) -> Tensor:
    """The mean of each text's token vectors."""

    def start() -> Callable[[list[int]], Tensor]:
        tokenizer, model = _load("AutoTokenizer", encoder), _model(encoder, "text_model", device)
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
        limit = min(encoder["tokens"], tokenizer.model_max_length)

        def encode(rows: list[int]) -> Tensor:
            # Some tokenizers make no token of an empty text.
            chosen = [texts[row][: 50 * limit] or "." for row in rows]
            tokens = tokenizer(chosen, padding=True, truncation=True, max_length=limit, return_tensors="pt")
            ids, mask = (tokens[name].to(_device(model)) for name in ("input_ids", "attention_mask"))
            vectors = model(input_ids=ids, attention_mask=mask).last_hidden_state
            return (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)

        return encode

    keys = [hashlib.sha256(text.encode(errors="replace")).digest() for text in texts]
    found = _encode_cached(keys, encoder, lambda rows: (sorted(rows, key=lambda row: -len(texts[row])), start()))
    return torch.from_numpy(np.stack(found))


def encode_pictures(
    paths: Sequence[Path], keys: Sequence[bytes], encoder: Mapping[str, Any], device: torch.device | None
) -> Tensor:
    """Each picture's class token, or else the mean over its patches. ``keys`` identify the files' contents."""

    def start(rows: list[int]) -> tuple[list[int], Callable[[list[int]], Tensor]]:
        for_each_picture([paths[row] for row in rows], lambda i: open_picture(paths[rows[i]], 8), "Checking pictures")
        model = _model(encoder, "vision_model", device)
        mean, std = (torch.tensor(encoder[name], device=_device(model))[:, None, None] for name in ("mean", "std"))
        has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name, _ in model.named_parameters())
        options = dict.fromkeys({"interpolate_pos_encoding"} & set(inspect.signature(model.forward).parameters), True)

        def encode(rows: list[int]) -> Tensor:
            pixels = load_pictures([paths[row] for row in rows], encoder["size"]).to(mean.device)
            vectors = model(pixel_values=(pixels / 255 - mean) / std, **options).last_hidden_state
            if vectors.ndim == 4:
                return vectors.mean((2, 3))
            return vectors[:, 0] if has_class_token else vectors.mean(1)

        return rows, encode

    return torch.from_numpy(np.stack(_encode_cached(keys, encoder, start)))


def _encode_cached(
    keys: Sequence[bytes],
    encoder: Mapping[str, Any],
    start: Callable[[list[int]], tuple[list[int], Callable[[list[int]], Iterable[Tensor]]]],
) -> list[np.ndarray]:
    """``start`` is called only if rows are missing from the cache. It orders them, and returns what encodes some."""
    cache = FeatureCache("features-1-" + hashlib.sha256(json.dumps(encoder, sort_keys=True).encode()).hexdigest()[:24])
    first_rows = {key: row for row, key in enumerate(keys)}
    features = cache.read(first_rows)
    if missing := [row for key, row in first_rows.items() if key not in features]:
        missing, encode = start(missing)
        with progress(f"Encoding with {Path(encoder['name']).name}", len(first_rows), initial=len(features)) as bar:
            for rows in (missing[i : i + _BATCH] for i in range(0, len(missing), _BATCH)):
                try:
                    with torch.inference_mode():
                        new = {
                            keys[row]: own.float().cpu().numpy() for row, own in zip(rows, encode(rows), strict=True)
                        }
                except (AssertionError, AttributeError, IndexError, TypeError, RuntimeError) as error:
                    raise ValueError(
                        f"--encoder {encoder['name']} failed on these inputs: {error}. Choose another, or "
                        "leave out --image-size."
                    ) from error
                cache.write(new)
                features |= new
                bar.update(len(rows))
    return [features[key] for key in keys]


def _model(encoder: Mapping[str, Any], submodel: str, device: torch.device | None) -> Any:
    folder = Path(encoder["name"])
    if folder.is_absolute() and folder.is_dir() and _folder_digest(folder) != encoder["revision"]:
        raise ValueError(f"The encoder in {folder} has changed since training. Restore it, or train again.")
    model = _load("AutoModel", encoder)
    model = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, submodel, model)
    return model.float().eval().to(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def _device(model: Any) -> torch.device:
    return next(model.parameters()).device


def _load(loader: str, encoder: Mapping[str, Any], **options: Any) -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError("--encoder needs the encoders extra, or: pip install transformers") from None
    name, verbosity = encoder["name"], transformers.logging.get_verbosity()
    # It would list the layers of the classification head, which is left out on purpose.
    transformers.logging.set_verbosity_error()
    try:
        revision = None if Path(name).is_absolute() else encoder["revision"]
        return getattr(transformers, loader).from_pretrained(
            name, revision=revision, trust_remote_code=False, **options
        )
    except Exception as error:  # Each failure of the hub, the network and the files has a class of its own.
        raise ValueError(
            f"Cannot load --encoder {name}. Give a Hugging Face model's name, or a folder that holds one. "
            f"The cause: {str(error).strip().partition(chr(10))[0]}"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".bin")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
