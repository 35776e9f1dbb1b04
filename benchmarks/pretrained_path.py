"""``run --fine-tune`` against the frozen features and against ordinary fine-tuning stopped early.

python benchmarks/pretrained_path.py DATA [--out RUNS] [--only NAME ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from markdown_tables import table
from real_files import MINILM, PHOTOGRAPHS, unpack_photographs

RESULTS = Path(__file__).with_suffix(".jsonl")
RESNET = ("--fine-tune", "timm/resnet18.a1_in1k", "--image-size", "64", "--limit", "5000")
TEXT_MODEL = ("--fine-tune", MINILM[1], "--precision", "bf16-mixed")
RUNS = {
    "news": ("NoisyAG-News, MiniLM", "noisy_ag_news.csv.gz", TEXT_MODEL),
    "photos": ("CIFAR-10N worst, ResNet-18", PHOTOGRAPHS, RESNET),
}
COLUMNS = {
    "Frozen": "frozen_test_accuracy",
    "Ordinary fine-tuning, stopped early": "early_stopping_test_accuracy",
    "Its last epoch": "baseline_test_accuracy",
    "`--fine-tune`": "test_accuracy",
}


def saved() -> dict[str, dict[str, float]]:
    return dict(map(json.loads, RESULTS.read_text().splitlines())) if RESULTS.exists() else {}


def pretrained_table() -> str:
    results = saved()
    rows = (
        [
            title,
            *(f"{100 * own[key]:.1f}" for key in COLUMNS.values()),
            "fine-tuned" if own["kept_fine_tuned"] else "frozen",
        ]
        for name, (title, _, _) in RUNS.items()
        if (own := results.get(name))
    )
    return table(["Data", *COLUMNS, "Kept"], rows)


TABLES = {"pretrained-path": pretrained_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, help="keep the runs in this folder, where they resume")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        for name in (name for name in options.only if name not in saved()):
            _, file, extra = RUNS[name]
            data = (folder if file == PHOTOGRAPHS else options.data) / file
            if file == PHOTOGRAPHS and not data.exists():
                unpack_photographs(options.data / "cifar10n.zip", folder)
            command = ["run", data, "--true-label", "true_label", "--out", folder / name, *extra]
            subprocess.run([sys.executable, "-m", "lightning_noisy", *command], check=True)
            with RESULTS.open("a") as file:
                print(json.dumps([name, json.loads((folder / name / "metrics.json").read_text())]), file=file)
