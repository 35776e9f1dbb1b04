"""Worker processes in one process group, started once and shared by all distributed checks."""

import atexit
import logging
import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any

import torch

WORLD = 2
_TIMEOUT_SECONDS = 180
_pools: dict[int, list[tuple[Any, Any]]] = {}


def closure_pickler() -> Callable[[Any], bytes]:
    """``cloudpickle.dumps``, since ``pickle`` cannot send a closure or a class defined in a function or notebook."""
    try:
        import cloudpickle
    except ImportError:
        raise ImportError(
            "Checking a method on two processes needs cloudpickle. Run: pip install 'lightning-noisy[testing]'"
        ) from None
    return cloudpickle.dumps


def on_each_rank(function: Callable[[], Any], world: int = WORLD, *, may_fail: bool = False) -> list[Any]:
    """Call a function in every worker, where ``Trainer(devices=world, strategy="ddp")`` joins their group.

    With ``may_fail``, a rank that raises or dies gives an ``AssertionError`` as its result. A hang still raises.
    """
    message = closure_pickler()(function)
    if world not in _pools:
        _start(world)
    waiting = {connection: rank for rank, (_, connection) in enumerate(_pools[world])}
    results: list[Any] = [None] * world
    intact = False
    try:
        for connection in waiting:
            connection.send_bytes(message)
        while waiting:
            ready: list[Any] = wait(list(waiting), _TIMEOUT_SECONDS)
            if not ready:
                raise AssertionError(f"Ranks {list(waiting.values())} hung.")
            for connection in ready:
                rank = waiting.pop(connection)
                failure = "The process died."
                with suppress(EOFError, ConnectionError):
                    failure, results[rank] = connection.recv()
                if failure:
                    results[rank] = AssertionError(f"Rank {rank} failed:\n{failure}")
                    if not may_fail:
                        raise results[rank]
        intact = not any(isinstance(result, AssertionError) for result in results)
    finally:
        # Another rank may be waiting in a collective, so the group cannot be used again.
        if not intact:
            _stop(world)
    return results


def _start(world: int) -> None:
    context: Any = multiprocessing.get_context("spawn")
    if "forkserver" in multiprocessing.get_all_start_methods():
        # The imports are then paid for once, however often workers are replaced.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo"])
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    atexit.register(_stop, world)
    _pools[world] = []
    for rank in range(world):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, world, os.path.join(folder.name, "group"), theirs))
        process.start()
        theirs.close()
        _pools[world].append((process, ours))


def _stop(world: int) -> None:
    for process, _ in _pools.pop(world, []):
        process.kill()
        process.join()


def _serve(rank: int, world: int, meeting_file: str, connection: Any) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.chdir(os.path.dirname(meeting_file))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    store = torch.distributed.FileStore(meeting_file, world)
    timeout = timedelta(seconds=_TIMEOUT_SECONDS)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    while True:
        try:
            message = connection.recv_bytes()
        except (EOFError, KeyboardInterrupt):
            return
        try:
            reply: tuple[str | None, Any] = (None, pickle.loads(message)())
        except Exception:
            reply = (traceback.format_exc(), None)
        connection.send_bytes(closure_pickler()(reply))
