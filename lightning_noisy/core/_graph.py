"""Walking the autograd graph."""

from collections import deque
from collections.abc import Container, Iterator
from typing import Any


def graph_nodes(start: Any, ends: Container[Any] = ()) -> Iterator[Any]:
    """``start`` and the nodes that its gradient flows to, nearest first. The walk stops short of ``ends``."""
    queue, seen = deque([start]), set()
    while queue:
        node = queue.popleft()
        if node is not None and node not in seen and node not in ends:
            seen.add(node)
            yield node
            queue.extend(following for following, _ in node.next_functions)
