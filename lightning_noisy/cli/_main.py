"""From the command line to a command. Each loads torch only once its options have been accepted."""

import logging
import sys
import warnings
from collections.abc import Sequence
from functools import partial

from lightning_noisy.cli._options import LIGHTNING_COMMANDS, make_parser


def main(args: Sequence[str] | None = None) -> None:
    """Run the command with ``args``, or with the process's own arguments."""
    words = list(sys.argv[1:] if args is None else args)
    if words and words[0] in LIGHTNING_COMMANDS:
        from lightning_noisy.workflow._lightning_cli import lightning_cli

        lightning_cli(None if args is None else words)
        return
    parser = make_parser()
    options, say = vars(parser.parse_args(words)), partial(print, flush=True)

    import torch
    from tqdm.auto import tqdm

    from lightning_noisy.workflow import Settings, label
    from lightning_noisy.workflow._run import make_job, without_lightning_advice

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with without_lightning_advice():
        warnings.filterwarnings("ignore", ".*decompression bomb.*")
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"Warning: {message}", sys.stderr)
        try:
            if options.pop("command") == "label":
                label(**options, say=say)
                return
            job = make_job(Settings(**options), say)
        except (ValueError, TypeError, OSError) as error:
            parser.exit(2, f"lightning-noisy: error: {error}\n")
        try:
            job.run()
        except (FloatingPointError, OSError, torch.OutOfMemoryError) as error:
            parser.exit(1, f"lightning-noisy: error: {error}\n")
