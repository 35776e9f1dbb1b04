"""The judge's saved results, held against the gates and summed up in tables."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

from markdown_tables import table

RESULTS = Path(__file__).with_name("judge.jsonl")
# The points that robust training may lose to plain training's last epoch, with noisy labels and with clean ones.
MOST_LOST, MOST_LOST_IF_CLEAN = 2, 1
# A class is lost if its recall falls from at least the first of these to under the second.
LEARNED, LOST = 30, 5


@dataclass
class Trial:
    """One case. ``rivals`` and ``robust`` hold the first run and any repeats, by their numbers."""

    rivals: dict[int, dict[str, Any]] = field(default_factory=dict)
    robust: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def is_clean(self) -> bool:
        return self.rivals[0]["labels"] == "clean"

    def lead(self, *rivals: str, repeat: int = 0) -> float:
        """Robust training's, in points, over the best of these."""
        return 100 * (self.robust[repeat]["accuracy"] - max(self.rivals[repeat][name] for name in rivals))

    def fails(self, repeats: Iterable[int]) -> bool:
        """On the mean of these runs."""
        lead = mean(self.lead("accuracy", repeat=own) for own in repeats)
        theirs, ours = (
            [mean(recalls) for recalls in zip(*(runs[own]["recalls"] for own in repeats), strict=True)]
            for runs in (self.rivals, self.robust)
        )
        loses_class = any(before >= LEARNED and after < LOST for before, after in zip(theirs, ours, strict=True))
        return loses_class or round(lead, 2) < -(MOST_LOST_IF_CLEAN if self.is_clean else MOST_LOST)

    @property
    def first_fails(self) -> bool:
        return self.fails([0])

    @property
    def repeats(self) -> list[int]:
        return sorted((self.rivals.keys() & self.robust.keys()) - {0})


def lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def read(path: Path = RESULTS) -> dict[tuple[str, int], Trial]:
    """By family and seed, the cases that have both a rivals' and a robust run."""
    trials: dict[tuple[str, int], Trial] = defaultdict(Trial)
    for line in lines(path):
        if line["part"] in ("rivals", "robust"):
            getattr(trials[line["family"], line["seed"]], line["part"])[line["repeat"]] = line
    return {key: trial for key, trial in trials.items() if 0 in trial.rivals and 0 in trial.robust}


def signed(values: Iterable[float]) -> str:
    return f"{mean(own):+.1f}" if (own := list(values)) else "-"


def grouped(path: Path, by_labels: bool) -> dict[str, list[Trial]]:
    groups = defaultdict(list)
    for (family, _), trial in read(path).items():
        groups[f"{family}, {trial.rivals[0]['labels']}" if by_labels else family].append(trial)
    return dict(sorted(groups.items()))


def gains(path: Path = RESULTS) -> str:
    header = ["Family and labels", "Cases", "Gain", "Over the last epoch", "At worst", "Over averaging"]
    rows = (
        [
            name,
            len(trials),
            f"**{signed(own.lead('accuracy', 'stopped') for own in trials)}**",
            signed(own.lead("accuracy") for own in trials),
            f"{min(own.lead('accuracy') for own in trials):+.1f}",
            signed(own.lead("averaged") for own in trials),
            signed(own.lead("dropped") for own in trials if "dropped" in own.rivals[0]),
            signed(min(own.robust[0]["recalls"]) - min(own.rivals[0]["recalls"]) for own in trials),
        ]
        for name, trials in grouped(path, True).items()
    )
    return table([*header, "Over dropping", "Worst class"], rows)


def gates(path: Path = RESULTS) -> str:
    def holds(trials: list[Trial], key: str) -> str:
        return f"{sum(own.robust[0][key] <= own.robust[0]['true_rate'] for own in trials)} of {len(trials)}"

    def precision(runs: Iterable[dict[str, Any]]) -> str:
        return f"{100 * mean([own['ap'] for own in runs if 'ap' in own] or [0]):.1f}"

    header = ["Family", "Fail once", "Fail on three more seeds", "Low end holds, robust", "Low end holds, audit"]
    rows = (
        [
            name,
            f"{sum(own.first_fails for own in trials)} of {len(trials)}",
            sum(own.fails(own.repeats or [0]) for own in trials),
            holds(trials, "own_low"),
            holds(trials, "low"),
            precision(own.rivals[0] for own in trials),
            precision(own.robust[0] for own in trials),
        ]
        for name, trials in grouped(path, False).items()
    )
    return table([*header, "AP beside CE", "AP beside robust"], rows)


def failures(path: Path = RESULTS) -> str:
    rows = (
        [
            f"{family} {seed}",
            trial.rivals[0]["case"],
            f"{trial.lead('accuracy'):+.1f}",
            signed(trial.lead("accuracy", repeat=own) for own in trial.repeats),
        ]
        for (family, seed), trial in sorted(read(path).items())
        if trial.first_fails
    )
    return table(["Case", "Data and training", "First run", "Three more seeds"], rows)


def report(path: Path) -> str:
    return "\n\n".join(own(path) for own in (gains, gates, failures))


TABLES = {"judge": gains, "judge-gates": gates, "judge-failures": failures}
