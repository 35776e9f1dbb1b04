"""A pretrained model as a network: its inputs as one tensor, its features, and a linear layer on those."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lightning_noisy._checks import check_choice
from lightning_noisy._networks import shift_at_random
from lightning_noisy.app.models._hub import (
    STRETCHED,
    describe_encoder,
    load_model,
    load_processor,
    load_tokenizer,
    pinned_name,
)
from lightning_noisy.app.models._processor import to_bytes

#: Fills a row of token numbers after its text has ended, so that no mask need travel beside it.
PADDING = -1
# On a CPU, texts of like length run together in groups of this many, since padding costs as much as words.
_GROUP = 8


class Preparation:
    """Makes texts into token numbers, and pictures into standardised pixels, as an encoder expects them."""

    def __init__(self, encoder: Mapping[str, Any]) -> None:
        self.encoder = encoder
        #: From an RGB picture to the ``[size, size, 3]`` bytes that :meth:`standardise` takes. It can be pickled.
        self.resize: Callable[[Image.Image], Any]
        if "processor" in encoder:
            self.resize = partial(to_bytes, load_processor(encoder), encoder)
        elif "size" in encoder:
            self.resize = partial(Image.Image.resize, size=(encoder["size"],) * 2, resample=Image.Resampling.BILINEAR)

    def __call__(self, examples: Sequence[Any]) -> Tensor:
        if "tokens" in self.encoder:
            if isinstance(examples, str) or not all(isinstance(text, str) for text in examples):
                raise TypeError(f"{self.encoder['name']} reads a list of strings, got {examples!r:.60}.")
            return self.tokens(examples).long()
        if not all(hasattr(picture, "convert") for picture in examples):
            raise TypeError(f"{self.encoder['name']} reads a list of PIL pictures, got {examples!r:.60}.")
        pixels = np.stack([self.resize(picture.convert("RGB")) for picture in examples])
        return self.standardise(torch.from_numpy(pixels).permute(0, 3, 1, 2))

    def collate(self, batch: Sequence[tuple[Any, Any]]) -> tuple[Tensor, Tensor]:
        examples, labels = zip(*batch, strict=True)
        return self(examples), torch.as_tensor(np.array(labels))

    def tokens(self, texts: Sequence[str]) -> Tensor:
        limit = min(self.encoder["tokens"], self.tokenizer.model_max_length)
        rows: list[Tensor] = []
        for start in range(0, len(texts), 1024):
            # Some tokenizers make no token of an empty text.
            some = [text[: 50 * limit] or "." for text in texts[start : start + 1024]]
            numbers = self.tokenizer(some, truncation=True, max_length=limit)["input_ids"]
            rows += [torch.tensor(row, dtype=torch.int32) for row in numbers]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)

    def standardise(self, pixels: Tensor) -> Tensor:
        mean, std = (torch.tensor(self.encoder[name], device=pixels.device)[:, None, None] for name in ("mean", "std"))
        return (pixels / 255 - mean) / std

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.encoder)


class Encoder(nn.Module):
    """The mean of a text's token vectors; a picture's class token, or else the mean over its patches."""

    def __init__(self, encoder: Mapping[str, Any], strict: bool = True) -> None:
        super().__init__()
        model, missing = load_model(encoder)
        self.model: Any = model
        self._reads_text = "tokens" in encoder
        # Without this entry, the features are the mean over the output's last two axes, whatever those are.
        self._finds_channels = encoder.get("finds_channels", False)
        names = (name for name, _ in self.model.named_parameters())
        self._has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in names)
        takes = inspect.signature(self.model.forward).parameters
        self._options = dict.fromkeys({"interpolate_pos_encoding"} & set(takes), True)
        if strict and missing and self._depends_on(list(missing.values()), encoder):
            raise ValueError(
                f"The files of {encoder['name']} lack {len(missing):,} of its weights, such as {next(iter(missing))}, "
                f"which would be random. Save the {type(model).__name__} itself with save_pretrained, and not a "
                "wrapper around it, or choose another encoder."
            )

    def forward(self, inputs: Tensor) -> Tensor:
        if not self._reads_text:
            return self._of_pictures(inputs)
        if not inputs.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._of_tokens(inputs)
        lengths, order = (inputs != PADDING).sum(1).sort(stable=True)
        groups = zip(inputs[order].split(_GROUP), lengths.split(_GROUP), strict=True)
        features = [self._of_tokens(rows[:, : max(int(sizes[-1]), 1)]) for rows, sizes in groups]
        return torch.cat(features)[order.argsort()]

    @torch.no_grad()
    def _depends_on(self, tensors: list[Tensor], encoder: Mapping[str, Any]) -> bool:
        """Whether NaN in them reaches the features. Many a sound file lacks an unused part, such as BERT's pooler."""
        before = [tensor.clone() for tensor in tensors]
        for tensor in tensors:
            tensor.fill_(torch.nan)
        with explaining_failure(encoder):
            features = self(_example(encoder))
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)
        return bool(features.isnan().any())

    def _of_tokens(self, tokens: Tensor) -> Tensor:
        mask = (tokens != PADDING).long()
        vectors = self.model(input_ids=tokens.clamp_min(0), attention_mask=mask).last_hidden_state
        return (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)

    def _of_pictures(self, pixels: Tensor) -> Tensor:
        vectors = self.model(pixel_values=pixels, **self._options).last_hidden_state
        if vectors.ndim < 4:
            return vectors[:, 0] if self._has_class_token else vectors.mean(1)
        # Pictures are square, so of the three axes the channels are the one whose length differs.
        channels_last = self._finds_channels and vectors.shape[1] == vectors.shape[2] != vectors.shape[3]
        return vectors.mean((1, 2) if channels_last else (2, 3))


class PretrainedNetwork(nn.Module):
    """A Hugging Face or timm model with a linear layer on its features. It needs the ``encoders`` extra.

    It takes what :attr:`prepare` makes of texts or pictures. In training it shifts each batch of pictures by up to a
    sixteenth of their side.

    Args:
        name: The model's name or folder. ``NAME@REVISION`` names a commit on the hub.
        num_classes: The width of the logits.
        inputs: ``"text"`` or ``"pictures"``, for a model that reads both.
        image_size: The side that pictures are resized to. Default: the model's own.
        strict: Refuse a model whose files lack weights that its features depend on.

    Attributes:
        body: From those inputs to features. ``body.model`` is the model of transformers.
        head: The linear layer.
        prepare: From a list of strings to token numbers, padded with -1; or from PIL pictures to the pixels that the
            model's own image processor makes.
        collate: A loader's ``collate_fn``, for a dataset of such examples with their labels.
    """

    def __init__(
        self,
        name: str,
        num_classes: int,
        inputs: str | None = None,
        image_size: int | None = None,
        *,
        strict: bool = True,
    ) -> None:
        super().__init__()
        encoder = describe_encoder(str(name), check_choice(inputs, "inputs", (None, "text", "pictures")), image_size)
        self.prepare, self.body = Preparation(encoder), Encoder(encoder, strict)
        if "processor" in encoder:
            # Weights that were saved without this mark were trained on stretched pictures.
            self.register_buffer("uses_processor", torch.tensor(1))
            self._stretched = describe_encoder(f"{pinned_name(encoder)}{STRETCHED}", "pictures", encoder["size"])
        self.collate = self.prepare.collate
        self._shift = encoder.get("size", 0) // 16
        example = self.prepare(["."]) if "tokens" in encoder else _example(encoder)
        with explaining_failure(encoder):
            features = self.body(example)
        # Freeze the weights that the features do not use, such as BERT's pooler: DDP would wait for their gradients.
        weights = [weight for weight in self.body.parameters() if weight.requires_grad]
        if features.requires_grad:
            gradients = torch.autograd.grad(features.sum(), weights, allow_unused=True)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.requires_grad_(gradient is not None)
        self.head = nn.Linear(features.shape[1], num_classes)
        self.train()

    def forward(self, inputs: Tensor) -> Tensor:
        if self.training and self._shift:
            inputs = shift_at_random(inputs, self._shift)
            if len(inputs) == 1:
                # A last batch of one small picture would leave batch norm a single value.
                return self.head(self.body(inputs.expand(2, -1, -1, -1)))[:1]
        return self.head(self.body(inputs))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        is_whole = f"{prefix}head.weight" in state and any(key.startswith(f"{prefix}body.") for key in state)
        if is_whole and hasattr(self, "uses_processor") and f"{prefix}uses_processor" not in state:
            del self.uses_processor
            # In place, since loaders may hold its collate.
            self.prepare.__dict__ = vars(Preparation(self._stretched))
            warnings.warn(
                f"These weights were trained on stretched pictures, which prepare now makes. A FileDataModule makes "
                f"them with encoder={pinned_name(self._stretched)!r}.",
                stacklevel=2,
            )
        super()._load_from_state_dict(state, prefix, *others)


class OnFrozenFeatures(nn.Module):
    """A network that was trained on an encoder's standardised features, joined to that encoder."""

    def __init__(self, encoder: Mapping[str, Any], mean: Tensor, std: Tensor, network: nn.Module) -> None:
        super().__init__()
        self.prepare, self.body = Preparation(encoder), Encoder(encoder)
        self.head = nn.Sequential(_Standardise(mean, std), network)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs))


class _Standardise(nn.Module):
    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(mean), nn.Buffer(std)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


def _example(encoder: Mapping[str, Any]) -> Tensor:
    return torch.arange(4)[None] if "tokens" in encoder else torch.zeros(1, 3, encoder["size"], encoder["size"])


@contextmanager
def explaining_failure(encoder: Mapping[str, Any]) -> Iterator[None]:
    """Turn whatever a model raises on inputs that it cannot take into a ``ValueError`` with a remedy."""
    try:
        yield
    except (AssertionError, AttributeError, IndexError, TypeError, RuntimeError) as error:
        remedy = "Choose another, or leave out --image-size" if "size" in encoder else "Choose another"
        raise ValueError(f"The encoder {encoder['name']} failed on these inputs: {error}. {remedy}.") from error
