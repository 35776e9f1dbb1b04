"""What a sentence is called in the report and in its corrections."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lightning_noisy.app.datasets._source import id_of_content
from lightning_noisy.app.formats import Sentence


def hash_of(words: Sequence[str]) -> str:
    return id_of_content(json.dumps(words).encode())


def names_of(sentences: Sequence[Sentence]) -> list[str]:
    """The id that each came with, or else its file and line, and a hash that finds it again if it has moved."""
    sharing, seen = Counter(sentence.where for sentence in sentences), Counter[str]()
    names = []
    for sentence in sentences:
        path, _, place = sentence.where.rpartition(", ")
        place = f"{Path(path).name} {place.removeprefix('sentence at ')}"
        seen[sentence.where] += 1
        # A JSON array may stand on one line.
        if sharing[sentence.where] > 1:
            place += f" sentence {seen[sentence.where]}"
        names.append(sentence.id or f"{place} ({hash_of(sentence.words)})")
    return names


def hash_in(name: str) -> str | None:
    """The hash that ends a name, or that is all of it."""
    found = re.fullmatch(r"(?:.* \()?(r[0-9a-f]{10})\)?", name)
    return found[1] if found else None
