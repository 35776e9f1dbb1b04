"""From words to a tagger's inputs, by a description that goes into ``model.ckpt``."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_noisy._spelling import tidy
from lightning_noisy.app.models._encoders import device_or_best, encode_cached
from lightning_noisy.app.models._hub import describe_encoder, load_tokenizer
from lightning_noisy.app.models._pretrained import Encoder

# The fewest and the most rows of the table of hashes.
_BUCKETS = (1 << 8, 1 << 17)
# How many windows of tokens the encoder reads at once.
_WINDOWS = 32
# An encoder's states are scaled to this root mean square, and a capital letter is marked by this value.
_SCALE, _CAPITAL = 0.4, 3.0

Words = Sequence[Sequence[str]]


def fit_words(sentences: Words, encoder: str | None) -> dict[str, Any]:
    """An encoder; or a table with room for twice the keys of these sentences, so that few share a row."""
    if encoder:
        return {"encoder": describe_encoder(encoder, "text", None) | {"per_word": True}}
    count = len({key for word in {word for words in sentences for word in words} for key in _keys(word)})
    return {"encoder": None, "buckets": min(max(1 << (2 * count).bit_length(), _BUCKETS[0]), _BUCKETS[1])}


def word_inputs(sentences: Words, features: Mapping[str, Any], device: torch.device | None) -> list[Tensor]:
    """For each sentence, ``[words, 5]`` hashes or ``[words, features]``. No word's are all zero, as padding's are."""
    if features["encoder"]:
        return _encode_words(sentences, features["encoder"], device)

    @cache
    def hashes(word: str) -> list[int]:
        return [1 + zlib.crc32(key.encode()) % (features["buckets"] - 1) for key in _keys(word)]

    return [torch.tensor(list(map(hashes, words)), dtype=torch.int32) for words in sentences]


def _keys(word: str) -> tuple[str, ...]:
    """The word, its beginning, two endings, and its shape, such as ``Xxx`` or ``dd.d``."""
    lower = (word := tidy(word)).casefold()
    shape = "".join("X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in word)
    shape = re.sub(r"(.)\1{2,}", r"\1\1", shape)
    return f"w{lower}", f"p{lower[:3]}", f"s{lower[-3:]}", f"e{lower[-2:]}", f"h{shape}"


def _encode_words(sentences: Words, encoder: Mapping[str, Any], device: torch.device | None) -> list[Tensor]:
    """The normalised sum of a word's pieces. A long sentence is encoded in windows that overlap by a quarter."""

    def start(rows: list[int]) -> tuple[list[int], Callable[[list[int]], Sequence[Tensor]]]:
        tokenizer = load_tokenizer(encoder, add_prefix_space=True)
        place = device_or_best(device)
        model = Encoder(encoder).model.to(place)
        if not tokenizer.is_fast:
            raise ValueError(f"The tokenizer of --encoder {encoder['name']} cannot trace words. Choose another.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        limit = min(encoder["tokens"], tokenizer.model_max_length)
        options = {"max_length": limit, "stride": limit // 4, "return_overflowing_tokens": True, "return_tensors": "pt"}

        def encode(rows: list[int]) -> list[Tensor]:
            batch = [list(map(tidy, sentences[row])) for row in rows]
            pieces = tokenizer(batch, is_split_into_words=True, padding=True, truncation=True, **options)
            ids, mask = (pieces[name].to(place).split(_WINDOWS) for name in ("input_ids", "attention_mask"))
            states = [model(input_ids=i, attention_mask=m).last_hidden_state for i, m in zip(ids, mask, strict=True)]
            # One row more, for the tokens of no word.
            sums = [torch.zeros(len(words) + 1, states[0].shape[2]) for words in batch]
            for window, vectors in enumerate(torch.cat(states).float().cpu()):
                total = sums[int(pieces["overflow_to_sample_mapping"][window])]
                owners = [len(total) - 1 if word is None else word for word in pieces.word_ids(window)]
                total.index_add_(0, torch.tensor(owners), vectors)
            return [F.normalize(total[:-1]) * _SCALE * total.shape[1] ** 0.5 for total in sums]

        return sorted(rows, key=lambda row: -len(sentences[row])), encode

    keys = [hashlib.sha256(json.dumps(words).encode()).digest() for words in sentences]
    inputs = []
    for words, states in zip(sentences, encode_cached(keys, encoder, start), strict=True):
        # Many encoders cannot see capitals.
        marks = torch.tensor([[_CAPITAL * word[:1].isupper(), _CAPITAL * word.isupper(), 1] for word in words])
        inputs.append(torch.cat([torch.tensor(states).view(len(words), -1), marks], 1).half())
    return inputs
