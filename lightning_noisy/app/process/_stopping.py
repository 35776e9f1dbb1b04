"""Stopping on SIGTERM or Ctrl-C, at any stage, with a status that says so and no process left behind."""

import _thread
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from lightning_noisy.app.process._processes import is_first_process, take_over_ranks

RESUME_RUN = "Run the same command again to resume from the last finished epoch."
_NAMES: dict[int, str] = {signal.SIGTERM: "SIGTERM", signal.SIGINT: "Ctrl-C"}
# In seconds: for the main thread to take the signal, for it to clean up, and for other ranks to save and end.
_TO_NOTICE, _TO_UNWIND, _TO_SAVE = 2, 15, 20
# The signals that are being listened for, and their usual handlers.
_TAKEN: dict[int, Any] = {}


@contextmanager
def stoppable(advice: str, *, command: bool = False, between_steps: bool = False) -> Iterator[None]:
    """End the block on SIGTERM with ``advice`` and ``SystemExit(143)``. Lightning alone would exit with 0.

    Args:
        advice: How to resume.
        command: Whether the block is the whole program. Ctrl-C then ends it in the same way, with 130, and any
            failure ends the other ranks.
        between_steps: Let a Trainer finish its step and save, as it does for a user's own script.
    """
    stop = _Stop(advice, between_steps)
    try:
        with stop.listening(command):
            yield
    except BaseException as error:
        # Lightning answers Ctrl-C with sys.exit(1).
        cause = error.__context__ if isinstance(error, SystemExit) else error
        if isinstance(cause, KeyboardInterrupt) and not stop.number:
            if not command:
                raise cause from None
            stop.number = signal.SIGINT
        elif type(error).__name__ == "SIGTERMException":
            stop.number = signal.SIGTERM
        if not stop.number:
            if command:
                stop.end_others(_TO_NOTICE)
            raise
    if stop.number:
        stop.announce()
        with suppress(RuntimeError):  # torch's, about loader workers that the signal has killed too.
            stop.end_others(_TO_SAVE if between_steps else _TO_NOTICE)
        raise SystemExit(128 + stop.number)


class _Stop:
    """A signal handler, which raises an exception in the main thread.

    A watcher thread ends the process if the main thread cannot react in time, as while it waits for a rank that died.
    """

    def __init__(self, advice: str, between_steps: bool) -> None:
        #: Of the signal that has arrived, or 0.
        self.number = 0
        self._raised = False
        self._advice, self._between_steps = advice, between_steps
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._earlier_children = set(multiprocessing.active_children())
        self._over = threading.Event()
        self._numbers: list[int] = []

    @contextmanager
    def listening(self, command: bool) -> Iterator[None]:
        """Install the handler and its watcher. A signal that the program already handles or ignores is left to it."""
        usual: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL}
        usual |= {signal.SIGINT: signal.default_int_handler} if command else {}
        if threading.current_thread() is threading.main_thread():
            self._numbers = [number for number in usual if signal.getsignal(number) == usual[number]]
        with ExitStack() as undo:
            if self._numbers:
                inbox, outbox = map(undo.enter_context, socket.socketpair())
                outbox.setblocking(False)
                watcher = threading.Thread(target=self._watch, args=(inbox,), daemon=True)
                watcher.start()
                undo.callback(watcher.join)
                undo.callback(outbox.shutdown, socket.SHUT_WR)
                if (earlier := signal.set_wakeup_fd(outbox.fileno())) != -1:
                    signal.set_wakeup_fd(earlier)  # An event loop is using it, so put it back.
                undo.callback(signal.set_wakeup_fd, earlier)
            for number in self._numbers:
                _TAKEN[number] = usual[number]
                undo.callback(_TAKEN.pop, number, None)
                undo.callback(signal.signal, number, usual[number])
                signal.signal(number, self)
            undo.callback(self._over.set)
            yield

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.number = self.number or number
        if self._raised or self._over.is_set() or (number == signal.SIGTERM and self._left_to_trainer()):
            return
        # An exception within the import of an extension may abort the process.
        if not any(caller.f_code.co_name == "_find_and_load" for caller, _ in traceback.walk_stack(frame)):
            self._raised = True
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def announce(self) -> None:
        if is_first_process():
            print(f"\nlightning-noisy: stopped by {_NAMES[self.number]}. {self._advice}", file=sys.stderr, flush=True)

    def end_others(self, patience: float) -> None:
        """End the ranks and loader workers that this process started."""
        ranks = self._ranks + take_over_ranks()
        forks = set(multiprocessing.active_children()) - self._earlier_children
        everyone: list[Any] = [*ranks, *forks]
        for process in everyone:
            process.terminate()
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            if all(rank.poll() is not None for rank in ranks) and not any(fork.is_alive() for fork in forks):
                break
            time.sleep(0.02)
        for process in everyone:
            process.kill()
        for rank in ranks:
            rank.wait()

    def _left_to_trainer(self) -> bool:
        """For the length of a fit, Lightning puts a handler of its own in front of this one."""
        return self._between_steps and signal.getsignal(signal.SIGTERM) not in (self, signal.SIG_DFL)

    def _watch(self, inbox: socket.socket) -> None:
        while (received := inbox.recv(1)) and received[0] not in self._numbers:
            pass
        if not received:
            return
        self.number = self.number or received[0]
        self._ranks += take_over_ranks()
        waited = 0.0
        while not self._over.wait(0.1):
            if (is_left := self._left_to_trainer()) and not _reads_before_first_step():
                continue
            waited += 0.1
            # The other ranks write nothing, and are often waiting in a collective.
            if waited > ((_TO_UNWIND if self._raised else _TO_NOTICE) if is_first_process() else 0):
                self.announce()
                with suppress(Exception):
                    self.end_others(_TO_NOTICE)
                os._exit(128 + self.number)
            if not (self._raised or is_left):
                _thread.interrupt_main(signal.Signals(self.number))


def _reads_before_first_step() -> bool:
    """Reading and encoding may take minutes, and until then a Trainer has nothing to save."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    calls = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
    return "setup_data" in calls and not any("advance" in name for name in calls)


def _forget_in_fork() -> None:
    """Restore the usual handlers in a forked child, whose signals must not wake its parent's watcher."""
    while _TAKEN:
        signal.set_wakeup_fd(-1)
        signal.signal(*_TAKEN.popitem())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_fork)
