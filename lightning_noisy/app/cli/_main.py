"""From the command line to a command. Each loads torch only once its options have been accepted."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lightning_noisy.app.cli._failures import explain
from lightning_noisy.app.cli._from_config import answer_at_once, from_config
from lightning_noisy.app.cli._options import LIGHTNING_COMMANDS, make_parser
from lightning_noisy.app.cli._streams import forgiving_output
from lightning_noisy.app.process import RESUME_RUN, only_run_in, stage, stoppable

_AGAIN = "Run the same command again to start it over."
_RESUME_FIT = "To resume, run the same command with --ckpt_path and the newest checkpoint, if it saved one."
_say = partial(print, flush=True)


def main(args: Sequence[str] | None = None) -> None:
    """Run the command with ``args``, or with the process's own arguments."""
    words = list(sys.argv[1:] if args is None else args)
    with forgiving_output():
        if words and words[0] in LIGHTNING_COMMANDS:
            answer_at_once(words[0], words[1:])
            with _command(_RESUME_FIT if words[0] == "fit" else _AGAIN, words[0]):
                from_config(words)
            return
        options = vars(make_parser().parse_args(words))
        (_label if options.pop("command") == "label" else _run)(options)


def _run(options: dict[str, Any]) -> None:
    # The folder stays locked until the other processes have been ended.
    with ExitStack() as held, _command(RESUME_RUN, "run") as state:
        held.enter_context(only_run_in(Path(options["out"]).expanduser()))
        with _starting():
            from lightning_noisy.app.run import Job, Settings

        with _plain_warnings():
            job = Job(Settings(**options), _say)
            state["started"] = True
            job.run()


def _label(options: dict[str, Any]) -> None:
    with _command(_AGAIN, "label"):
        with _starting():
            from lightning_noisy.app.run import label

        with _plain_warnings():
            label(**options, say=_say)


def _starting() -> AbstractContextManager[None]:
    """Loading torch takes seconds, which is of no interest in a log."""
    return stage("Starting") if sys.stderr.isatty() else nullcontext()


@contextmanager
def _command(advice: str, name: str) -> Iterator[dict[str, bool]]:
    """Ends with a message and a status on a signal, or on a failure that is not a bug.

    It yields the keyword arguments of :func:`explain`, in which the command notes that it has started.
    """
    state = {"started": False, "user_code": name in LIGHTNING_COMMANDS}
    try:
        with stoppable(advice, command=True, between_steps=name == "fit"):
            yield state
    except Exception as error:
        if (found := explain(error, advice, **state)) is None:
            raise
        if found[1]:
            print(f"lightning-noisy: error: {found[1]}", file=sys.stderr, flush=True)
        raise SystemExit(found[0]) from None


@contextmanager
def _plain_warnings() -> Iterator[None]:
    from tqdm.auto import tqdm

    from lightning_noisy.app.run import without_lightning_advice

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with without_lightning_advice():
        warnings.filterwarnings("ignore", ".*decompression bomb.*")
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"Warning: {message}", sys.stderr)
        yield
