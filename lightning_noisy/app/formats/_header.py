"""Telling a table's header from the titles above it and the data below."""

from collections import Counter
from collections.abc import Collection, Sequence

from lightning_noisy._spelling import name_key
from lightning_noisy.app.formats._cells import count_words, looks_like_picture
from lightning_noisy.app.formats._numbers import is_missing, is_number

#: A row's last line in the file, and its cells.
Row = tuple[int, list[str]]

LABEL_NAMES = (
    *("label", "labels", "class", "classes", "classname", "category", "categories"),
    *("target", "y", "tags", "noisylabel", "givenlabel"),
)
TEXT_NAMES = ("text", "sentence", "title", "headline", "body", "content", "review", "message", "question", "tweet")
PATH_NAMES = ("path", "file", "filename", "filepath", "image", "imagepath", "imagename", "img", "picture", "photo")
_USUAL_NAMES = {*LABEL_NAMES, *TEXT_NAMES, *PATH_NAMES, "id", "split"}
_TOP = 30


def filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


class _Column:
    """A column's type, inferred from rows below any titles and header."""

    def __init__(self, cells: list[str]) -> None:
        self.counts = Counter(cells)
        some = [cell for cell in cells[:40] if not is_missing(cell)]
        self.numbers = 2 * sum(map(is_number, some)) > len(some)
        self.pictures = 2 * sum(map(looks_like_picture, some)) > len(some)
        self.repeats = 0 < 2 * len(self.counts) <= len(cells) + 1

    def vote(self, cell: str) -> int:
        """1 if the cell looks like this column's heading, and -1 if like one of its values."""
        if not cell or (self.numbers and is_missing(cell)):
            return 0
        if self.numbers or self.pictures:
            return -1 if is_number(cell) or looks_like_picture(cell) else 1
        if cell in self.counts or count_words(cell) >= 5:
            return -1
        return int(self.repeats)


def find_header(rows: Sequence[Row], asked: Collection[str]) -> tuple[list[str], int]:
    """The header, which is empty if there is none, and the position of the first row of data.

    Args:
        rows: The rows that are not blank.
        asked: Names that the header is expected to have.
    """
    top = [cells for _, cells in rows[:_TOP]]
    body = [cells for _, cells in rows[min(_TOP, (len(rows) + 1) // 2) :][:400]]
    columns = [
        _Column([cells[i] for cells in body if i < len(cells) and cells[i] and cells not in top[:1]])
        for i in range(min(max(map(len, top)), 2000))
    ]
    votes = [[column.vote(cell) for column, cell in zip(columns, cells, strict=False)] for cells in top]
    after_gap = [i > 0 and rows[i][0] > rows[i - 1][0] + 1 + "".join(top[i]).count("\n") for i in range(len(top))]
    single_column = max(filled(cells) for cells in top + body) == 1
    expected = {name_key(name) for name in asked} | {"label", "labels"}

    def known_names(i: int) -> int:
        known = expected | _USUAL_NAMES if sum(votes[i]) >= 0 else expected
        return sum(
            name_key(cell) in known and not any(cells[j : j + 1] == [cell] and cells != top[i] for cells in body)
            for j, cell in enumerate(top[i])
        )

    candidates: list[int] = []
    data_seen = 0
    for i, cells in enumerate(top):
        if filled(cells) > 1 or single_column:
            numbered = i == 0 and len(cells) > 2 and cells == [str(j) for j in range(len(cells))]
            unclear = not candidates and not single_column and not any(votes[i]) and not any(map(is_number, cells))
            # Details of an export can look like data, but a blank line follows them.
            may_begin = not data_seen or (after_gap[i] and data_seen < 10)
            if (known_names(i) and data_seen < 10) or (may_begin and (sum(votes[i]) > 0 or numbered or unclear)):
                candidates.append(i)
            elif sum(votes[i]) < 0:
                data_seen += 1
    if not candidates:
        is_title = [filled(cells) == 1 and (len(cells) == 1 or sum(votes[i]) >= 0) for i, cells in enumerate(top)]
        return [], 0 if single_column or all(is_title) else is_title.index(False)
    best = max(candidates, key=lambda i: (known_names(i), filled(list(set(top[i]))), after_gap[i], -i))
    below = votes[best + 1] if best + 1 < len(top) else []
    units = -1 not in below and any(vote > 0 and column.numbers for vote, column in zip(below, columns, strict=False))
    dashes = bool(below) and not "".join(top[best + 1]).strip("-–—=: ")
    return top[best], best + 1 + (units or dashes)
