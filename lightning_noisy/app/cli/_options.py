"""The options of ``run`` and ``label``. Nothing here may load torch, since ``--help`` would wait for it."""

import argparse
from collections.abc import Callable

from lightning_noisy import __version__
from lightning_noisy.app.recipes import DEMO_EPOCHS, EPOCHS, FINE_TUNING_BATCH, FINE_TUNING_EPOCHS, METHODS

LIGHTNING_COMMANDS = ("fit", "validate", "test", "predict")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning-noisy", description="Train on labels that are partly wrong.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "from a dataset to a model, a noise estimate and the labels to re-check"
    # Options that are not given are left out, so that their defaults are those of Settings.
    _add_run_options(commands.add_parser("run", help=summary, description=summary, argument_default=argparse.SUPPRESS))
    summary = "predict the classes of new data with a run's model"
    add = commands.add_parser("label", help=summary, description=summary).add_argument
    add("run", metavar="RUN_DIR", help="the --out folder of a run, or its model.ckpt")
    add(
        "data",
        metavar="NEW_DATA",
        help="a table, folder, picture, array file or file of sentences; labels are not needed",
    )
    add(
        "--out",
        metavar="FILE",
        help="default: predictions.csv in RUN_DIR; for tags .conll or .jsonl, for masks a folder",
    )
    _add_reading_options(add)
    add("--accelerator", default="auto", choices=("auto", "cpu"), help="default: auto, which takes a GPU if it can")
    for name in LIGHTNING_COMMANDS:
        commands.add_parser(name, help=f"Lightning's {name}, from --config FILE")
    return parser


def _add_reading_options(add: Callable[..., object]) -> None:
    add("--input", dest="inputs", action="append", metavar="NAME", help="an input column; repeat it, or use commas")
    add("--encoding", metavar="NAME", help="such as cp1251, if the table is not UTF-8, UTF-16 or Windows-1252")
    add("--image-folder", metavar="DIR", help="what picture paths are relative to (default: the table's folder)")


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = (
        "a folder of class folders; a table of picture paths, texts or numbers (CSV, Parquet, JSON Lines, .xlsx, "
        "a saved Hugging Face dataset or a labelling tool's export); an .npz archive; tagged sentences as CoNLL or "
        "JSON Lines; a folder with images/ and masks/; or a demo, 'digits' or 'confused-digits'"
    )
    add("data", metavar="DATA", help=kinds)
    add("--out", required=True, metavar="DIR", help="the folder for the results; the same run resumes there")
    add("--corrections", action="append", metavar="FILE", help="decisions downloaded from a report; may be repeated")

    names = "NAME is also the number of a CoNLL column, a dotted field of JSON Lines, or a folder of masks."
    add = parser.add_argument_group("reading", names).add_argument
    add("--label", metavar="NAME", help="the column or array to train on (default: the obvious one, or y_train)")
    add("--true-label", metavar="NAME", help="a column or array of true labels, for scoring only")
    add("--verified", metavar="NAME", help="one with the true labels of a random sample: it sets the rate, and trains")
    add("--reviewed", metavar="NAME", help="one with the true labels of rows chosen in any other way: it trains")
    where = "annotators' columns, the column of who answered, a file of answers, or none (default: found)"
    add("--answers", action="append", metavar="NAME", help=where)
    add("--rules", action="store_true", help="the answers are the votes of labelling rules")
    _add_reading_options(add)
    add("--ignore", action="append", metavar="NAME", help="a column to leave out; repeat it, or use commas")
    add("--label-separator", metavar="TEXT", help="what joins several labels in a cell, or none (default: found)")
    add("--positive", metavar="CLASS", help="for positive-unlabelled data: the one class that was labelled")
    add("--background", metavar="CLASS", help="of words or pixels that are not marked (default: O, or the majority's)")
    add("--missing-rate", type=float, metavar="SHARE", help="of the other classes, left unmarked (default: estimated)")
    size = "default: the pictures' own up to 64 (128 with masks), or the model's"
    add("--image-size", type=int, metavar="PIXELS", help=size)
    add("--limit", type=int, metavar="N", help="use at most N training rows")

    add = parser.add_argument_group("training").add_argument
    add("--method", choices=METHODS, metavar="NAME", help=f"{', '.join(METHODS)} (default: auto)")
    add("--model", metavar="NAME", help="mlp, cnn or a torchvision name such as resnet18 (default: by the inputs)")
    add("--pretrained", action="store_true", help="start a torchvision model from its ImageNet weights")
    add("--encoder", metavar="NAME", help="a frozen Hugging Face or timm model, whose features are cached")
    add("--fine-tune", metavar="NAME", help="such a model, first frozen and then fine-tuned; the better stage is kept")
    epochs = f"default: {EPOCHS}; fine-tuning {FINE_TUNING_EPOCHS}; the demos {DEMO_EPOCHS}"
    add("--epochs", type=int, help=f"{epochs}; sentences 12 and masks 20, or more if few")
    sizes = f"default: 128; fine-tuning {FINE_TUNING_BATCH}, sentences 16, masks 8"
    add("--batch-size", type=int, help=f"summed over all devices ({sizes})")
    add(
        "--lr",
        type=float,
        help="Adam's learning rate (default: 0.001; sentences 0.002, masks 0.003; fine-tuning by the model)",
    )
    add("--seed", type=int, help="default: 0")
    add("--accelerator", help="as in Lightning, such as cpu or gpu (default: auto)")
    add("--devices", help="a count, a list of GPU numbers such as 0,1, or auto (default: 1)")
    add("--precision", help="as in Lightning, such as bf16-mixed (default: 32-true)")
    add("--workers", type=int, metavar="N", help="that read each batch from disk (default: up to 4, if it is there)")
    compare = "also train with plain cross-entropy and compare (default: yes)"
    add("--baseline", action=argparse.BooleanOptionalAction, help=compare)
