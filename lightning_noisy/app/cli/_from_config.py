"""``fit``, ``validate``, ``test`` and ``predict``: LightningCLI, and what can be answered without waiting for it."""

import difflib
import importlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

#: The first part of every flag that LightningCLI takes. A test compares them with its parser's.
FLAGS = ("help", "config", "print_config", "seed_everything", "trainer", "model", "data", "ckpt_path", "weights_only")
FLAGS_OF = {"fit": (), "validate": ("verbose",), "test": ("verbose",), "predict": ("return_predictions",)}
_USAGE = "usage: lightning-noisy {0} --config FILE [--ckpt_path FILE] [--SECTION.NAME VALUE ...]"
_HELP = """

Lightning's {0}, for any module, data module and callback. Classes in the working directory are found.

options:
  -h, --help             show this message
  --help-all             list every option, which takes some seconds
  -c, --config FILE      a YAML or JSON file, such as a run's config.yaml; may be repeated
  --print_config         print the whole configuration and exit
  --ckpt_path FILE       a checkpoint to start from, or last
  --seed_everything N    the seed
  --model CLASS          the module; --model.NAME VALUE sets an argument, and --model.help CLASS lists them
  --data CLASS           the data module; likewise --data.NAME VALUE and --data.help CLASS
  --trainer.NAME VALUE   an argument of the Trainer, such as --trainer.max_epochs 10 or --trainer.devices 2

To write issues.csv, report.html and metrics.json at the end of a fit, add:
  --trainer.callbacks+=lightning_noisy.LabelAuditCallback --trainer.callbacks.out DIR"""


def answer_at_once(command: str, words: Sequence[str]) -> None:
    """Exit after the short help, or on what LightningCLI would be sure to refuse."""
    if list(words) in (["-h"], ["--help"]):
        print((_USAGE + _HELP).format(command))
        raise SystemExit(0)
    if not words and "JSONARGPARSE_DEFAULT_ENV" not in os.environ:
        _refuse(command, "Give a configuration with --config FILE.")
    flags = (*FLAGS, *FLAGS_OF[command], "help-all")
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        # The parser accepts any prefix of a flag.
        found = re.fullmatch(r"--([\w-]+)[\w.+-]*", flag)
        if found and not any(known.startswith(found[1]) for known in flags):
            close = difflib.get_close_matches(found[1], flags, 1)
            advice = f"Did you mean --{close[0]}?" if close else "See --help."
            _refuse(command, f"{flag} is not an option. {advice}")
        # --config also takes a URL, the configuration itself, or - for standard input.
        path = value if equals else following
        names_a_file = flag in ("-c", "--config") and re.fullmatch(r"[^-:{][^:{]*", path)
        if names_a_file and not os.path.exists(os.path.expanduser(path)):
            _refuse(command, f"--config {path} does not exist. Check the path.")


def from_config(words: Sequence[str]) -> None:
    """Run LightningCLI with the working directory on the path, as ``python -m`` has it."""
    # Import before the path changes, so that no file in the working directory shadows a module that torch needs.
    from lightning_noisy._lightning import lightning_cli

    sys.path.insert(0, here := os.getcwd())
    importlib.invalidate_caches()
    try:
        lightning_cli(["--help" if word == "--help-all" else word for word in _as_trained(words)])
    finally:
        sys.path.remove(here)


def _as_trained(words: Sequence[str]) -> Iterator[str]:
    """The ``config.yaml`` of a run that did not use its encoder's image processor still means that training."""
    import yaml

    from lightning_noisy.app.models import STRETCHED

    for before, word in zip(["", *words], words, strict=False):
        yield word
        config = Path(word.removeprefix("--config=")).expanduser()
        if (before in ("-c", "--config") or word.startswith("--config=")) and config.name == "config.yaml":
            with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
                encoder = yaml.safe_load(config.read_bytes())["data"]["init_args"]["encoder"]
                if encoder and "processor" not in json.loads(config.with_name("run.json").read_bytes())["settings"]:
                    yield f"--data.encoder={encoder.removesuffix(STRETCHED)}{STRETCHED}"


def _refuse(command: str, reason: str) -> NoReturn:
    print(_USAGE.format(command), f"lightning-noisy: error: {reason}", sep="\n", file=sys.stderr)
    raise SystemExit(2)
