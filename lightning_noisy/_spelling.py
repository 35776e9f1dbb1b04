"""One form for the spellings of a name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

#: The usual names of the columns in a table with a row for each answer.
ITEM_NAMES = ("task", "taskid", "item", "itemid", "exampleid", "row", "unitid", "hitid")
WORKER_NAMES = tuple(
    name + suffix
    for name in ("worker", "annotator", "rater", "labeler", "labeller", "coder")
    for suffix in ("", "id", "name")
)
#: What people write for no answer. An annotator may choose "none" or -1, so those are ``SILENCE`` only from a rule.
NO_ANSWER = frozenset(
    {"", "na", "n/a", "n.a", "#n/a", "nan", "<na>", "null", "?", "-", "--", "–", "—", "abstain", "-100"}
)
SILENCE = NO_ANSWER | {"none", "-1"}
WHOLE_NUMBER = re.compile(r"([+-]?\d{1,100})(?:[.,]0{1,2})?")
_EXPONENT = re.compile(r"[+-]?\d(\.\d+)?[eE][+-]0\d")
#: The names of splits, as on the Hugging Face hub.
SPLITS = dict.fromkeys(("train", "training"), "train")
SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
SPLITS |= dict.fromkeys(("test", "testing", "evaluation", "eval"), "test")


def tidy(text: str) -> str:
    """One form for text that looks the same: composed accents, single spaces, nothing invisible."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())


def name_key(name: str) -> str:
    """Column names match whatever their case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", tidy(name).casefold())


@lru_cache(4096)
def class_key(label: str) -> str:
    """The normalised label, equal for all spellings of one class."""
    label = unicodedata.normalize("NFKC", tidy(label)).replace("−", "-")
    if _EXPONENT.fullmatch(label) and float(label).is_integer():
        return str(int(float(label)))
    label = label.removesuffix(".") or label
    return match[1].removeprefix("+") if (match := WHOLE_NUMBER.fullmatch(label)) else label.casefold()


def minus_one_is_class(keys: Collection[str]) -> bool:
    """Among labels with these keys, -1 is one of two classes, or a point on a scale around 0. Otherwise it is no label.

    >>> [minus_one_is_class(keys.split()) for keys in ("-1 1", "-1 0 1", "-2 -1 2", "-1 0 1 2", "-1 cat dog")]
    [True, True, True, False, False]
    """
    numbers = {int(key) for key in keys if key != "-1" and WHOLE_NUMBER.fullmatch(key)}
    return len(keys) < 3 or (bool(numbers) and (min(numbers) < 0 or max(numbers) < 2))


def group_spellings(counts: Mapping[Any, int], key: Callable[[Any], Any] = class_key) -> dict[Any, Counter[Any]]:
    """For each name, how often each of its spellings occurs. Values whose key is empty or ``None`` are left out.

    Whole numbers have one spelling, their key.

    >>> group_spellings({"Cat": 2, "cat ": 1, "1.0": 1, "": 5})
    {'cat': Counter({'Cat': 2, 'cat': 1}), '1': Counter({'1': 1})}
    """
    groups: dict[Any, Counter[Any]] = {}
    for value, count in counts.items():
        if (name := key(value)) not in ("", None):
            is_word = isinstance(name, str) and not WHOLE_NUMBER.fullmatch(name)
            groups.setdefault(name, Counter())[tidy(value) if is_word else name] += count
    return groups
