"""Progress that suits a terminal, a log file and several processes."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from tqdm.auto import tqdm

from lightning_noisy.app.process._processes import is_first_process

# In seconds: until a stage shows itself, and between its looks at the clock.
_DELAY, _TICK = 1.5, 0.5
# In the order in which they were made.
_BARS: WeakValueDictionary[object, Any] = WeakValueDictionary()


def progress(title: str, total: float | None, **options: Any) -> Any:
    """A bar. It takes the line of any stage or bar that it is part of."""
    options |= {"mininterval": _TICK if sys.stderr.isatty() else 15, "miniters": 0, "position": 0}
    with tqdm.get_lock():
        _BARS[object()] = bar = tqdm(desc=title, total=total, disable=not is_first_process(), **options)
    return bar


@contextmanager
def stage(title: str) -> Iterator[None]:
    """Show a running clock if the block takes long: beside ``title``, or in a bar that the block has open."""
    over = threading.Event()

    def tick() -> None:
        while not over.wait(_TICK):
            # Output that cannot be written is for the main thread to report.
            with tqdm.get_lock(), suppress(OSError, ValueError):
                for bar in [bar for bar in _BARS.values() if not bar.disable][-1:]:
                    bar.update(0)

    with progress(title, None, bar_format="{desc} [{elapsed}]", delay=_DELAY, leave=False):
        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            over.set()


def say_escaped(say: Callable[[str], object], text: str) -> None:
    """Characters that standard output cannot encode are said as escapes, if ``say`` fails on them."""
    try:
        say(text)
    except UnicodeEncodeError:
        encoding = getattr(sys.stdout, "encoding", None) or "ascii"
        say(text.encode(encoding, "backslashreplace").decode(encoding))
