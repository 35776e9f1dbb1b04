"""The processes of one command on several devices. Nothing here loads torch."""

import os
import subprocess
import threading


def is_first_process() -> bool:
    """With several devices, Lightning or the cluster starts the same command once for each."""
    ranks = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    return not any(os.environ.get(name, "0") not in ("", "0") for name in ranks)


def take_over_ranks() -> list[subprocess.Popen[bytes]]:
    """The processes that Lightning has started, which the caller must now end.

    Lightning's thread then no longer watches them. It would answer the exit of one by killing this process.
    """
    observers = [thread for thread in threading.enumerate() if thread.name == "child-process-observer"]
    if not observers:
        return []
    # Lightning is loaded by now, or there would be no such thread.
    from lightning_noisy._lightning import take_child_processes

    return [process for observer in observers for process in take_child_processes(observer)]
