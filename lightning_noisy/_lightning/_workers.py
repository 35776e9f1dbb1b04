"""Keeping loader workers alive through a scheduler's signals, which go to every process of a job."""

import copy
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import DataLoader


def with_patient_workers(loader: Any, rank: int, requeue: int | None) -> Any:
    """A copy whose workers leave SIGTERM and the requeue signal to their rank, which stops between two steps."""
    if not isinstance(loader, DataLoader) or not loader.num_workers or not hasattr(signal, "sigwaitinfo"):
        return loader
    initialise = loader.worker_init_fn
    if initialise is None and int(os.environ.get("PL_SEED_WORKERS", 0)):
        # Lightning adds this for seed_everything(workers=True), but only to a loader that has no function yet.
        initialise = partial(pl_worker_init_function, rank=rank)
    loader = copy.copy(loader)
    vars(loader).update(worker_init_fn=partial(_start, initialise, requeue), _iterator=None)
    return loader


def _start(initialise: Callable[[int], Any] | None, requeue: int | None, worker: int) -> None:
    if requeue is not None:
        # A forked worker has its rank's handler, and would save a checkpoint and requeue the job itself.
        signal.signal(requeue, lambda *_: None)
    # Before the user's function, so that any threads that it starts inherit the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=_end_when_the_parent_asks, daemon=True).start()
    if initialise is not None:
        initialise(worker)


def _end_when_the_parent_asks() -> None:
    """SIGTERM is also how Python ends the workers at exit, and torch one that is stuck."""
    parent: Any = multiprocessing.parent_process()
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)
