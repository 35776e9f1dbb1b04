"""Output that cannot be written must not cost a training."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from typing import Any

from lightning_noisy.app.process import say_escaped


class _Forgiving:
    """A stream that notes the first failure, as of a closed pipe or a full disk, and drops what follows."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        say_escaped(partial(self._attempt, "write"), text)
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def _attempt(self, name: str, *arguments: str) -> None:
        if self.failure or self._stream is None:
            return
        try:
            getattr(self._stream, name)(*arguments)
        except OSError as error:
            self.failure = error
            # Python flushes once more as it exits, and would complain.
            with suppress(OSError, AttributeError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()


@contextmanager
def forgiving_output() -> Iterator[None]:
    """Finish the block whatever becomes of its output, and then exit with 1 if standard output was lost."""
    out: Any = _Forgiving(sys.stdout)
    err: Any = _Forgiving(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        except SystemExit as stop:
            out.flush()
            if stop.code or not out.failure:
                raise
        finally:
            out.flush()
        if out.failure:
            lost = f"Cannot write to standard output: {out.failure.strerror}"
            print(f"lightning-noisy: error: {lost}. The command itself has finished.", file=err, flush=True)
            raise SystemExit(1)
