"""What a copy of a user's table changes, whatever its format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

#: By column, a value for each row of the table, in the order in which it was read.
Columns = dict[str, list[Any]]


class Revision(NamedTuple):
    """New values for some cells, and new columns after the last.

    Attributes:
        columns: Those whose cells may change.
        edits: From the values of one of those, as the file stores them, to the new ones by row. ``None`` is empty.
        copies: By the name of a new column, the one of ``columns`` that it repeats as it was.
        added: More new columns, of text.
    """

    columns: Sequence[str]
    edits: Callable[[str, list[Any]], Mapping[int, Any]]
    copies: Mapping[str, str]
    added: Columns

    def of(self, stored: Columns) -> tuple[dict[str, Mapping[int, Any]], Columns]:
        """The edits of each stored column, and all the new columns."""
        edits = {name: self.edits(name, stored[name]) for name in self.columns}
        return edits, {name: stored[old] for name, old in self.copies.items()} | self.added


class NotRewritable(Exception):
    """The labels are stored in a way that a copy cannot repeat, such as in the names of folders."""
