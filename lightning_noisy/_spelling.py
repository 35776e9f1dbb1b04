"""One form for the spellings of a name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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
#: Digits that no quantity is written with, such as 00417 or V58.67.
PADDED, LETTERED = re.compile(r"0\d+(\.\d+)?"), re.compile(r"[A-Za-z]\d+(\.\d+)*")
# 250.01 or 1.2.3, but no whole number, half or share.
_DOTTED = re.compile(r"[1-9]\d*(?!\.(0+|50*)$)(\.\d+)+")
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
def code_key(label: str) -> str:
    """The normalised label, with its digits as they were written."""
    label = unicodedata.normalize("NFKC", tidy(label)).replace("−", "-")
    return (label.removesuffix(".") or label).casefold()


@lru_cache(4096)
def class_key(label: str) -> str:
    """The normalised label, equal for all spellings of one class."""
    if _EXPONENT.fullmatch(label := code_key(label)) and float(label).is_integer():
        return str(int(float(label)))
    return match[1].removeprefix("+") if (match := WHOLE_NUMBER.fullmatch(label)) else label


def are_codes(values: Iterable[str]) -> bool:
    """Whether the digits in a column of classes or categories are text, so that 250 is not 250.0.

    >>> [are_codes(values.split()) for values in ("1 1.0 2 2.5 cat", "1 1.0 1.10", "250 250.0 250.00", "01 02")]
    [False, True, True, True]
    """
    keys = set(map(code_key, set(values)))
    return any(
        any(pattern.fullmatch(key) for pattern in (PADDED, LETTERED, _DOTTED))
        or (re.fullmatch(r"\d{3,}\.00", key) is not None and key[:-1] in keys)
        for key in keys
    )


def key_among(values: Iterable[str]) -> Callable[[str], str]:
    """What is equal for the spellings of one class in this column."""
    return code_key if are_codes(values) else class_key


def place_finder(names: Sequence[str]) -> Callable[[str], int | None]:
    """From a label to its place among the names. Its zeros count only where they tell two of the names apart.

    >>> place_finder(["250", "250.0"])("250.0"), place_finder(["250", "250.0"])("250.00"), place_finder(["007"])("7.0")
    (1, None, 0)
    """

    def unpadded(label: str) -> str:
        return re.sub(r"^0+(?=\d)", "", class_key(label))

    places = {key: {key(name): place for place, name in enumerate(names)} for key in (code_key, class_key, unpadded)}
    places[code_key] |= {name: place for place, name in enumerate(names)}
    usable = [key for key in places if len(places[key]) >= len(names)]
    return lambda label: next((places[key][key(label)] for key in usable if key(label) in places[key]), None)


def minus_one_is_class(keys: Collection[str]) -> bool:
    """Among labels with these keys, -1 is one of two classes, or a point on a scale around 0. Else the inputs may tell.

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
