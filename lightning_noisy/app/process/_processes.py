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
    ranks: list[subprocess.Popen[bytes]] = []
    for thread in (own for own in threading.enumerate() if type(own).__module__.startswith("lightning.")):
        for name, own in list(vars(thread).items()):
            if isinstance(own, list) and own and isinstance(own[0], subprocess.Popen):
                ranks += own
                vars(thread)[name] = []
    return ranks
