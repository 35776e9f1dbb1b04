"""Finding and loading pretrained models of Hugging Face and timm.

A model is known by a description of builtins, which ``model.ckpt`` holds and which keys the cache of its features.
"""

import hashlib
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_noisy.app.models._processor import Processor, measure_scaling, of_timm, of_transformers

#: After a model's name: its pictures are stretched to a square and standardised, and its processor is not run.
STRETCHED = "#stretched"
_MAX_TOKENS = 256
_EXAMPLES = {"text": "sentence-transformers/all-MiniLM-L6-v2", "pictures": "facebook/dinov2-small"}


def describe_encoder(name: str, kind: str | None, image_size: int | None) -> dict[str, Any]:
    """All that is needed to get the same features again. ``kind`` is ``text``, ``pictures``, or whichever it reads."""
    encoder = _locate(name.removesuffix(STRETCHED))
    config = load("AutoConfig", encoder)
    reads_text = hasattr(config, "vocab_size") or hasattr(config, "text_config")
    if kind is None and hasattr(config, "vision_config"):
        raise ValueError(f"The encoder {name} reads both texts and pictures. Pass inputs='text' or inputs='pictures'.")
    kind = kind or ("text" if reads_text else "pictures")
    if (kind == "text") != reads_text and not hasattr(config, "vision_config"):
        raise ValueError(f"The encoder {name} cannot read {kind}. Choose one that can, such as {_EXAMPLES[kind]}.")
    if kind == "text":
        return encoder | {"tokens": min(_MAX_TOKENS, getattr(config, "max_position_embeddings", _MAX_TOKENS))}
    if timm := getattr(config, "pretrained_cfg", None):
        mean, std, side = timm["mean"], timm["std"], timm["input_size"][-1]
    else:
        processor = load("AutoImageProcessor", encoder).to_dict()
        mean, std = processor.get("image_mean") or [0.0], processor.get("image_std") or [1.0]
        size = processor["crop_size"] if processor.get("do_center_crop") else processor.get("size") or {}
        side = size.get("height") or size.get("shortest_edge") or 224
    encoder |= {"size": image_size or side, "mean": list(mean), "std": list(std), "finds_channels": True}
    if name.endswith(STRETCHED):
        return encoder
    encoder["processor"] = {"usual_size": side}
    try:
        scaling = measure_scaling(load_processor(encoder), encoder["size"])
    except (KeyError, TypeError, ValueError, RuntimeError):
        scaling = None
    if scaling is None:
        other = ", or leave out --image-size" if image_size else ""
        raise ValueError(
            f"The image processor of {name} does not make RGB pictures of {encoder['size']} by {encoder['size']} "
            f"pixels. Choose another encoder, such as {_EXAMPLES[kind]}{other}."
        )
    return encoder | scaling


def pinned_name(encoder: Mapping[str, Any]) -> str:
    """A name that gives these weights and inputs again, also after the hub's have changed."""
    name = encoder["name"] if Path(encoder["name"]).is_absolute() else f"{encoder['name']}@{encoder['revision']}"
    return name + STRETCHED * ("size" in encoder and "processor" not in encoder)


def load_model(encoder: Mapping[str, Any]) -> tuple[nn.Module, dict[str, Tensor]]:
    """The part of the model that reads this kind of input, in single precision and eval mode.

    Also the model's tensors that its files did not fill, and that transformers has made up.
    """
    folder = Path(encoder["name"])
    if folder.is_absolute() and folder.is_dir() and _folder_digest(folder) != encoder["revision"]:
        raise ValueError(f"The encoder in {folder} has changed since training. Restore it, or train again.")
    model, report = load("AutoModel", encoder, output_loading_info=True)
    state = model.float().eval().state_dict()
    missing = {key: state[key] for key in sorted(report["missing_keys"]) if state[key].is_floating_point()}
    if "processor" in encoder and hasattr(model.config, "mask_ratio"):
        # A masked autoencoder hides patches at random, even in eval mode.
        model.config.mask_ratio = 0.0
    part = "text_model" if "tokens" in encoder else "vision_model"
    return model.get_encoder() if model.config.is_encoder_decoder else getattr(model, part, model), missing


def load_processor(encoder: Mapping[str, Any]) -> Processor:
    side, usual_side = encoder["size"], encoder["processor"]["usual_size"]
    if timm := getattr(load("AutoConfig", encoder), "pretrained_cfg", None):
        return of_timm(timm, side)
    return of_transformers(load("AutoImageProcessor", encoder), side, usual_side)


def load_tokenizer(encoder: Mapping[str, Any], **options: Any) -> Any:
    tokenizer = load("AutoTokenizer", encoder, **options)
    # With no files to read, transformers makes up a tokenizer to which every word is unknown.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - set(tokenizer.all_special_tokens)) < 2:
        raise ValueError(
            f"The encoder {encoder['name']} has no vocabulary. Save its tokenizer beside it, with "
            "tokenizer.save_pretrained, or choose another."
        )
    return tokenizer


def load(loader: str, encoder: Mapping[str, Any], **options: Any) -> Any:
    """What one of the ``Auto`` classes of transformers makes of the model."""
    transformers = _transformers()
    name, verbosity = encoder["name"], transformers.logging.get_verbosity()
    # It would list the layers of the classification head, which is left out on purpose. Encoder checks the rest.
    transformers.logging.set_verbosity_error()
    try:
        revision = None if Path(name).is_absolute() else encoder["revision"]
        return getattr(transformers, loader).from_pretrained(
            name, revision=revision, trust_remote_code=False, **options
        )
    except Exception as error:  # Each failure of the hub, the network and the files has a class of its own.
        raise _cannot_load(name, error) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _locate(name: str) -> dict[str, Any]:
    """A folder with a hash of its files, or a name on the hub with the commit that it stands for today."""
    if (folder := Path(name).expanduser()).is_dir():
        return {"name": str(folder.absolute()), "revision": _folder_digest(folder)}
    _transformers()
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.removeprefix("hf_hub:").removeprefix("hf-hub:").partition("@")
    try:
        repository = _timm_repository(repository) or repository
        # The hub's cache keeps each file in a folder named after its commit.
        commit = Path(hf_hub_download(repository, "config.json", revision=revision or None)).parent.name
    except Exception as error:
        raise _cannot_load(name, error) from error
    return {"name": repository, "revision": commit}


def _timm_repository(name: str) -> str | None:
    """Of a model named as for ``timm.create_model``."""
    if "/" in name or not find_spec("timm"):
        return None
    import timm

    return getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None) if timm.is_model(name) else None


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError("An encoder needs the encoders extra, or: pip install transformers timm") from None
    return transformers


def _cannot_load(name: str, error: Exception) -> ValueError:
    return ValueError(
        f"Cannot load the encoder {name}. Give the name of a Hugging Face or timm model, or a folder that holds one. "
        f"The cause: {str(error).strip().partition(chr(10))[0]}"
    )


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".bin")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
