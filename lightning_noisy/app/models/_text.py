"""Texts in any script as tf-idf vectors, projected onto their top singular subspace.

Saved models depend on exactly how :func:`terms_of` tokenises a text. To change that, add a version beside it.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_noisy.app.formats import UNSPACED

_MAX_TERMS = 20_000
_COMPONENTS = 512
#: While its features are made and copied.
BYTES_PER_TEXT = 3 * 4 * _COMPONENTS
# The vocabulary and the projection come from at most this many texts.
_MAX_FITTED = 50_000
_PREFIX_LENGTH = 4
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


class _Spacing(dict[int, str]):
    """For ``str.translate``. Regular expressions take vowel signs for punctuation, which breaks Indic words."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        kind = unicodedata.category(character)
        if kind[0] in "LMN":  # Letters, marks and numbers.
            self[code] = character
        elif kind[0] == "S":  # A symbol is a word.
            self[code] = f" {character} "
        else:  # Formatting characters, such as a soft hyphen, do not end a word.
            self[code] = "" if kind == "Cf" else " "
        return self[code]


_SPACING = _Spacing()


def terms_of(text: str) -> list[str]:
    """Word unigrams, bigrams and prefixes. In a script with no spaces each character is a word."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold().translate(_SPACING))
    prefixes = (f"{word[:_PREFIX_LENGTH]}-" for word in words if len(word) > _PREFIX_LENGTH)
    return [*words, *map(" ".join, pairwise(words)), *prefixes]


def fit_tfidf(texts: Sequence[str]) -> dict[str, Any]:
    """The terms that occur in several texts, their weights, and the projection."""
    texts = texts[:: -(-len(texts) // _MAX_FITTED)]
    try:
        fitted = _vectorizer(min_df=2).fit(texts)
    except ValueError:
        raise ValueError(
            "No word occurs in two of the texts, so they look like ids. Choose the inputs with --input."
        ) from None
    # Commonest first, and ties by spelling: resumed runs need this order, which max_features does not give.
    kept = fitted.idf_.argsort(kind="stable")[:_MAX_TERMS]
    terms, idf = fitted.get_feature_names_out()[kept].tolist(), torch.from_numpy(fitted.idf_[kept]).float()
    model: dict[str, Any] = {"terms": terms, "idf": idf, "projection": None}
    if len(terms) > _COMPONENTS:
        model["projection"] = _projection_basis(_tfidf_matrix(texts, model)).half()
    return model


def apply_tfidf(texts: Sequence[str], model: Mapping[str, Any]) -> Tensor:
    """``[n, features]``, each row of length 1 unless none of its terms is known."""
    matrix = _tfidf_matrix(texts, model).astype(np.float32)
    dense = matrix.toarray() if model["projection"] is None else matrix @ model["projection"].float().numpy()
    return torch.nn.functional.normalize(torch.from_numpy(dense))


def _vectorizer(**options: Any) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer=terms_of, sublinear_tf=True, **options)


def _tfidf_matrix(texts: Sequence[str], model: Mapping[str, Any]) -> Any:
    vectorizer = _vectorizer(vocabulary=model["terms"])
    vectorizer.idf_ = model["idf"].numpy()
    return vectorizer.transform(texts)


def _projection_basis(matrix: Any) -> Tensor:
    """An orthonormal basis near the top singular vectors' span, by subspace iteration.

    Singular vectors themselves can swap or flip with rounding. This basis cannot, so every process gets the same
    one. Its directions also have similar variances, so standardising does not amplify the smallest.
    """
    basis = np.random.RandomState(0).standard_normal((matrix.shape[1], _COMPONENTS))
    for _ in range(2):
        basis = matrix.T @ (matrix @ basis)
        values, vectors = np.linalg.eigh(basis.T @ basis)
        kept = values > 1e-11 * values[-1]
        basis = basis @ (vectors[:, kept] / np.sqrt(values[kept]) @ vectors[:, kept].T)
    return torch.from_numpy(basis)
