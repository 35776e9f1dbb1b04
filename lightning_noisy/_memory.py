"""How much memory this process may still take, so that what cannot fit is refused before it is read."""

import errno
import math
from contextlib import suppress
from pathlib import Path

import psutil

# A container's or a scheduler's limit, in the two versions of Linux's control groups.
_GROUP_LIMITS = {"": ("/sys/fs/cgroup", "memory.max"), "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes")}
_SIGNS_OF_NO_MEMORY = (
    "can't allocate memory",
    "Cannot allocate memory",
    "out of memory",
    "bad_alloc",
    "failed to map segment",
    "can't start new thread",
)


def memory_limit() -> float:
    """The bytes that the processes on this machine share: its memory, or a container's or a job's lower limit."""
    return min(psutil.virtual_memory().total, _group_limit())


def free_memory() -> float:
    """The bytes of :func:`memory_limit`, or of a lower ``ulimit``, that this process has not yet taken."""
    process = psutil.Process()
    used = process.memory_info()
    # Pages of mapped files are given up when memory is short.
    free = [memory_limit() - used.rss + getattr(used, "shared", 0)]
    for name, taken in (("RLIMIT_AS", used.vms), ("RLIMIT_DATA", getattr(used, "data", 0))):
        if hasattr(psutil, name) and (limit := process.rlimit(getattr(psutil, name))[0]) != psutil.RLIM_INFINITY:
            free.append(limit - taken)
    return max(min(free), 0)


def check_memory(size: float, what: str, remedy: str) -> None:
    """Refuse ``what`` if its ``size`` in bytes would leave too little for the rest. ``remedy`` is a sentence."""
    if (size := 1.25 * size) > (free := free_memory()):
        raise ValueError(
            f"{what} would need about {size / 2**30:,.2f} GiB of memory, and {free / 2**30:,.2f} GiB is left to this "
            f"process. {remedy}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. On a CPU, torch tells that only in the text of a ``RuntimeError``."""
    if isinstance(error, RuntimeError | ImportError):
        return any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def _group_limit() -> float:
    limits = [math.inf]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _GROUP_LIMITS:
                root, name = _GROUP_LIMITS[controller]
                for folder in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError):
                        limits.append(int(Path(f"{root}{folder}", name).read_text()))
    return min(limits)
