"""Tables with a column for each annotator or rule."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from lightning_noisy._spelling import WORKER_NAMES, class_key, name_key
from lightning_noisy.app.columns._answer_rows import ANSWER_NAMES, RULE_WORDS
from lightning_noisy.app.columns._answers import Found
from lightning_noisy.app.columns._columns import chosen_columns
from lightning_noisy.app.formats import LABEL_NAMES, Request, Table, kind_of, listed, name_words

_ANNOTATOR_WORDS = {*WORKER_NAMES, "annotation", "ann", "judge", "vote", "reviewer", "turker"}
_DERIVED_WORDS = {"majority", "consensus", "final", "gold", "true", "truth", "adjudicated", "aggregate", "predicted"}


def in_columns(table: Table, columns: list[str]) -> Found | None:
    if not columns:
        return None
    answers = [(row, name, cell) for name in columns for row, cell in enumerate(table.columns[name]) if cell]
    if not answers:
        raise ValueError(f"The columns {listed(columns)} of {table.path} are empty. Name others with --answers.")
    rules = all(name_words(name) & RULE_WORDS for name in columns)
    rows, workers, cells = map(list, zip(*answers, strict=True))
    return Found(table.without(columns), rows, workers, cells, f"a column for each ({listed(columns)})", rules)


def in_pairs(table: Table, request: Request) -> Found | None:
    """Pairs of columns such as annotator_1 and label_1."""
    numbered = {
        match.groups(): name for name in table.columns if (match := re.fullmatch(r"(\D+)(\d+)", name_key(name)))
    }
    answers = {number: name for (word, number), name in numbered.items() if word in ANSWER_NAMES}
    pairs = [(name, answers[n]) for (word, n), name in numbered.items() if word in WORKER_NAMES and n in answers]
    if len(pairs) < 2 or request.label:
        return None
    workers, cells = ([cell for name in names for cell in table.columns[name]] for names in zip(*pairs, strict=True))
    rest = table.without({name for pair in pairs for name in pair})
    rows = [*range(len(table.lines))] * len(pairs)
    return Found(rest, rows, workers, cells, f"pairs of columns such as {listed(pairs[0])}")


def annotator_columns(table: Table, request: Request, reserved: Sequence[str]) -> list[str]:
    """The columns of annotators or rules, unless one is named as labels are.

    They are known by their names, or else as columns of categories that agree beyond chance.
    """
    if request.label:
        return []
    left_out = {*reserved, *chosen_columns(table, request)}
    kinds = {name: kind_of(name, cells) for name, cells in table.columns.items() if name not in left_out}
    derived = [name for name in kinds if name_words(name) & _DERIVED_WORDS]
    values = {
        name: set(map(class_key, distinct)) - {""}
        for name, kind in kinds.items()
        if name not in derived
        if kind in ("categories", "numbers", "empty") or name_words(name) & _ANNOTATOR_WORDS
        if 2 * len(distinct := set(table.columns[name])) <= len(table.lines) + 2
    }
    named = [name for name in values if name_words(name) & RULE_WORDS]
    if len(named) < 2:
        named = [name for name in values if name_words(name) & _ANNOTATOR_WORDS]
        others = Counter(value for name in named for value in values[name])
        odd = [name for name in named if 2 * sum(others[value] > 1 for value in values[name]) < len(values[name])]
        named = [name for name in named if name not in odd]
        if odd and len(named) > 1:
            table.notes.append(f"Left {listed(odd)} out of the answers: the values are not the other annotators'.")
    if labels := [name for name in table.find(*LABEL_NAMES) if name not in left_out]:
        if len(named) > 1:
            table.notes.append(
                f"{listed(named, 4)} look like annotators. To learn from them and not from {labels[0]}, list them in "
                "--answers."
            )
        return []
    if len(named) > 1:
        return named
    # Columns of 0 and 1, or of yes and no, are as likely to be tags or features.
    words = [name for name in values if kinds[name] == "categories"]
    if len(words) < 2 or set().union(*(values[name] for name in words)) & {"0", "yes", "y", "true", "t"}:
        return []
    return words if len(words) < len(kinds) and _agree(table, words) else []


def _agree(table: Table, columns: list[str]) -> bool:
    """Whether every column agrees with the others beyond chance."""
    keys = {name: [class_key(cell) for cell in table.columns[name][:2000]] for name in columns[:20]}
    surplus, total = Counter[str](), Counter[str]()
    for first, second in combinations(keys, 2):
        pairs = [pair for pair in zip(keys[first], keys[second], strict=True) if all(pair)]
        ours, theirs = Counter(pair[0] for pair in pairs), Counter(pair[1] for pair in pairs)
        chance = sum(count * theirs[value] for value, count in ours.items()) / max(len(pairs), 1)
        for name in (first, second):
            surplus[name] += sum(a == b for a, b in pairs) - round(chance)
            total[name] += len(pairs) * bool(chance)
    return all(total[name] for name in keys) and surplus.total() > 0.1 * total.total()
