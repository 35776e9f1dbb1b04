"""From an exception to a message and an exit status. A fault in the code keeps its traceback."""

import errno
import re
import traceback
from itertools import pairwise
from pathlib import Path

from lightning_noisy._memory import is_out_of_memory
from lightning_noisy.app.process import is_first_process

BAD_INPUT, FAILED = 2, 1
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LESS = "Free some memory, or use a smaller batch, smaller pictures, fewer loader workers or fewer rows."
# torch raises a plain RuntimeError for each of these, so only the text tells them apart.
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*(killed|exited)")
_SHARED_MEMORY = re.compile(r"unable to .*(</torch_|shared memory)")
_RANK_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Connection was likely closed|remote process exited"
)
# A loader worker's error as the main process repeats it: the file that raised it, and its message.
_FROM_WORKER = re.compile(r"Caught \w+ in DataLoader worker.*^  File \"(.*?)\".*?^[\w.]+: (.*)", re.S | re.M)


def explain(error: Exception, advice: str, *, started: bool, user_code: bool = False) -> tuple[int, str] | None:
    """The status and the message, or ``None`` for what was not foreseen.

    Args:
        error: What ended the command.
        advice: How to resume.
        started: Whether the input had been accepted.
        user_code: Whether the user's classes ran, whose errors they will want to trace.
    """
    text, places = str(error), _files(error)
    if relayed := _FROM_WORKER.match(text):
        places, text = [*places, relayed[1]], relayed[2].strip()
    if _WORKER_DIED.search(text):
        return FAILED, f"A loader worker was killed, most likely for want of memory. {_LESS} {advice}"
    if _SHARED_MEMORY.search(text):
        return FAILED, f"The loader workers ran out of shared memory. Enlarge /dev/shm, or use fewer. {advice}"
    if is_out_of_memory(error) or type(error).__name__ == "OutOfMemoryError":
        detail = f" ({_first_line(text)})" if text else ""
        return FAILED, f"Out of memory{detail}. {_LESS}"
    if isinstance(error, RuntimeError) and _RANK_GONE.search(text):
        gone = f"Another process of this command has failed or was killed. {advice}"
        return FAILED, gone if is_first_process() else ""
    # torch.save wraps the OSError in a RuntimeError.
    cause = error.__context__ if isinstance(error, RuntimeError) else error
    if isinstance(cause, OSError) and cause.errno in _FULL:
        return FAILED, f"{_described(cause)} Make room on that disk. {advice}"
    if user_code and _while_loading_checkpoint(error):
        return BAD_INPUT, (
            f"The checkpoint is truncated, damaged or not one of weights ({_first_line(text) or 'it is empty'}). "
            "Give --ckpt_path another, or leave it out to start again."
        )
    if isinstance(error, OSError):
        return FAILED if started else BAD_INPUT, text if relayed else _described(error)
    if isinstance(error, FloatingPointError):
        return FAILED, text
    if user_code:
        return _of_config(error, text, places[-1])
    is_input = isinstance(error, ValueError) or (isinstance(error, TypeError) and not started)
    return (BAD_INPUT, text) if is_input else None


def _of_config(error: BaseException, text: str, place: str) -> tuple[int, str] | None:
    """What this package, Lightning or the parser refuses, as opposed to a fault in the user's classes."""
    package = next((name for name in ("jsonargparse", "lightning_noisy") if name in Path(place).parts[-3:]), None)
    # The parser wraps what a constructor raises.
    if package == "jsonargparse" and (cause := error.__cause__) and cause.__traceback__:
        return _of_config(cause, str(cause), _files(cause)[-1])
    if isinstance(error, UnicodeDecodeError) and any("jsonargparse" in file for file in _files(error)[-2:]):
        return BAD_INPUT, "The configuration is not UTF-8 text. Check the path, or save it again."
    if isinstance(error, KeyError) and "checkpoint contains only the model" in text:
        return BAD_INPUT, "--ckpt_path holds only weights. To resume a fit, give a whole checkpoint such as last.ckpt."
    refused = package and isinstance(error, ValueError | TypeError)
    return (BAD_INPUT, text) if refused or type(error).__name__ == "MisconfigurationException" else None


def _files(error: BaseException) -> list[str]:
    return [frame.filename for frame in traceback.extract_tb(error.__traceback__)]


def _while_loading_checkpoint(error: Exception) -> bool:
    calls = [
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if (
        ("lightning_noisy._lightning._cli", "load_checkpoint"),
        ("lightning_noisy._files", "check_archive"),
    ) in pairwise(calls):
        return True
    if ("torch.serialization", "load") not in calls or isinstance(error, FileNotFoundError | PermissionError):
        return False
    return str(calls[calls.index(("torch.serialization", "load")) - 1][0]).startswith("lightning.")


def _described(error: OSError) -> str:
    if not error.strerror:
        return str(error)
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror.rstrip('.')}."


def _first_line(text: str) -> str:
    return re.sub(r"^\[enforce fail.*DefaultCPUAllocator: ", "", text.partition("\n")[0]).split(". ")[0].rstrip(".")
