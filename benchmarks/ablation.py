"""What some of the judge's cases lose when a part of robust training is removed.

    python benchmarks/ablation.py DATA [--removed NAME ...]

Results are saved as they arrive, and those saved are skipped.
"""

import argparse
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import judge
import torch
import verdict
from cases import Case
from data import Data
from families import FAMILIES
from markdown_tables import table

import lightning_noisy as ln
from lightning_noisy.parts import LabelPosterior, _label_posterior, _probing, _tracking
from lightning_noisy.posterior import _trust

RESULTS = Path(__file__).with_name("ablation.jsonl")
_LED_BY_NETWORK = _trust.Predictions.led_by_network
# Each part's name in the table, and what stands in for it.
REMOVED = {
    "nothing": ("", nullcontext()),
    "weights": ("The weights and targets", patch.object(LabelPosterior, "decide", lambda *_: (None, None))),
    "averaging": (
        "The average of the weights",
        patch.dict(ln.RobustTrainingCallback.__init__.__kwdefaults__, average_weights=False),
    ),
    "probe": ("The probe", patch.object(_probing, "rows_to_fit", lambda *_: 0)),
    "teaching": ("The probe's lead on tables", patch.object(_tracking.NoiseTracker, "table_verdict", None)),
    "withheld": ("The withheld labels", patch.object(_label_posterior, "WITHHELD", 0)),
    "strength": (
        "The strength, where the network leads",
        patch.object(_trust.Predictions, "led_by_network", lambda *given: (_LED_BY_NETWORK(*given)[0], 1.0)),
    ),
    "youth": ("The allowance for a young network", patch.object(_trust, "YOUTH", 0)),
    "bias": (
        "The classes' shares of the prior",
        patch.object(_trust, "aligning_bias", lambda *given: torch.zeros_like(given[2])),
    ),
    "mass": ("The classes' shares of the loss", patch.object(_trust.Predictions, "_restoring_factors", lambda *_: 1)),
}
# How many cases of each family. Two parts act only on tables, so pictures and texts are not run for them.
CASES = {"photographs": 1, "memorisers": 6, "tables": 16, "slow": 4, "generated": 6}
FIRST = dict.fromkeys(CASES, 60_000) | {"generated": 70_000}
ONLY_TABLES, PICTURES = ("teaching", "withheld"), ("photographs", "memorisers")


def robust(case: Case, data: Data, seed: int) -> dict[str, Any]:
    return judge.score(case, data, judge.fit(case, data, seed, [ln.RobustTrainingCallback()]))


def losses() -> str:
    lines, families = verdict.lines(RESULTS), list(CASES)
    whole = {(line["family"], line["seed"]): line["accuracy"] for line in lines if line["part"] == "nothing"}
    changes: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        changes[line["part"]][line["family"]].append(100 * (line["accuracy"] - whole[line["family"], line["seed"]]))
    rows = (
        [
            title,
            *(verdict.signed(changes[part][family]) for family in families),
            f"{min(value for own in changes[part].values() for value in own):+.1f}",
        ]
        for part, (title, _) in REMOVED.items()
        if title and part in changes
    )
    return table(["Without", *map(str.capitalize, families), "Worst case"], rows)


TABLES = {"ablation": losses}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--removed", nargs="+", choices=REMOVED, default=list(REMOVED))
    options = parser.parse_args()
    judge.quiet()
    for part in options.removed:
        for family in (own for own in CASES if part not in ONLY_TABLES or own not in PICTURES):
            for seed in judge.seeds(family, "full", FIRST[family])[: CASES[family]]:
                with REMOVED[part][1]:
                    key = {"family": family, "seed": seed, "part": part, "repeat": 0}
                    judge.measure(RESULTS, key, FAMILIES[family](seed, options.data), robust)
    print(losses())
