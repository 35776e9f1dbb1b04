"""The consensus of drawn crowds and rules, against their majority vote.

    python benchmarks/consensus.py DATA [--first SEED] [--cases 200]

A seed draws a case's settings and its answers. A case that is over a point behind the majority keeps its settings, and
has its answers drawn three more times. The majority breaks ties at random.
"""

import argparse
import json
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from crowd_data import load_crowd
from markdown_tables import table
from numpy.random import Generator, default_rng

import lightning_noisy as ln

RESULTS = Path(__file__).with_name("consensus.json")
#: ``[items, workers]`` answers, with -1 for none, and the true classes.
Drawn = tuple[np.ndarray, np.ndarray]
# Half of the cases have no features. The others' classes are Gaussian, and so far from the origin along their own axis.
SEPARATIONS = (None, 0, None, 0.5, None, 1.5)
loaded = cache(load_crowd)


def classes(settings: Generator, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    shares = settings.choice([1, 3, 10]) ** settings.random(settings.choice([2, 2, 3, 4, 6, 10]))
    shares /= shares.sum()
    return shares, rng.choice(len(shares), settings.choice([300, 1000, 3000]), p=shares)


def made_up_crowd(settings: Generator, rng: Generator, folder: Path) -> Drawn:
    """Annotators of uneven skill, some of whom guess. On a hard item they may share one mistake."""
    shares, true = classes(settings, rng)
    workers, count = settings.choice([3, 5, 10, 30, 100]), len(shares)
    least = settings.uniform(0.3, 0.8)
    skill = settings.uniform(least, settings.uniform(least, 0.98), workers)
    skill[settings.random(workers) < settings.choice([0, 0.2])] = 0
    guesses = rng.integers(count, size=(len(true), workers))
    shared = rng.random(guesses.shape) < settings.choice([0, 0.3, 0.6])
    guesses = np.where(shared, rng.integers(count, size=(len(true), 1)), guesses)
    ease = rng.lognormal(0, settings.choice([0, 0.5, 1]), (len(true), 1))
    said = np.where(rng.random(guesses.shape) < skill**ease, true[:, None], guesses)
    turn = (rng.exponential(size=said.shape) / settings.lognormal(0, 1, workers)).argsort(1).argsort(1)
    return np.where(turn < settings.choice([2, 3, 3, 5, 7]), said, -1), true


def made_up_rules(settings: Generator, rng: Generator, folder: Path) -> Drawn:
    """Some choose between the classes, and the others fire for one. A few may be narrower versions of another."""
    (shares, true), columns = classes(settings, rng), []
    size, count, choosing = len(true), len(shares), settings.choice([0, 0, 2, 5])
    for accuracy, coverage in settings.uniform([0.65, 0.2], [0.95, 0.9], (choosing, 2)):
        said = np.where(rng.random(size) < accuracy, true, (true + rng.integers(1, count, size)) % count)
        columns.append(np.where(rng.random(size) < coverage, said, -1))
    firing = settings.integers(0 if choosing > 2 else count, 4 * count)
    for own, (recall, precision) in enumerate(settings.uniform([0.05, 0.65], [0.7, 0.98], (firing, 2))):
        own %= count
        strays = recall * shares[own] / (1 - shares[own]) * (1 / precision - 1)
        columns.append(np.where(rng.random(size) < np.where(true == own, recall, strays), own, -1))
    for other in settings.integers(len(columns), size=settings.choice([0, 0, 2])):
        columns.append(np.where(rng.random(size) < 0.7, columns[other], -1))
    return np.stack(columns, 1), true


def part_of(*names: str) -> Callable[[Generator, Generator, Path], Drawn]:
    def draw(settings: Generator, rng: Generator, folder: Path) -> Drawn:
        """Some of a real set's annotators or rules, on a sample of its items."""
        data = loaded(settings.choice(names), folder)
        said = np.full(data.answers[["task", "worker"]].max() + 1, -1, np.int16)
        said[data.answers.task, data.answers.worker] = data.answers.label
        kept = settings.random(said.shape[1]) < settings.uniform(0.5, 1)
        kept[(said >= 0).sum(0).argmax()] |= not kept.any()
        rows = rng.permutation(len(said))[: min(int(settings.uniform(0.5, 0.9) * len(said)), 3000)]
        return said[rows][:, kept], data.true.numpy()[rows]

    return draw


FAMILIES = {
    "Made-up crowds": made_up_crowd,
    "Parts of real crowds": part_of("music", "labelme", "duck", "dog", "face", "rte", "product", "reuters"),
    "Made-up rules": made_up_rules,
    "Parts of real sets of rules": part_of("trec", "youtube", "semeval"),
}


def lead(family: str, folder: Path, seed: int, repeat: int = 0) -> float:
    """In points, on the items that have an answer."""
    said, true = FAMILIES[family](default_rng(seed), default_rng([seed, repeat, 1]), folder)
    names, apart = list(range(max(said.max(), true.max()) + 1)), SEPARATIONS[seed % len(SEPARATIONS)]
    scatter = default_rng([seed, repeat, 2]).normal(size=(len(true), 16))
    features = None if apart is None else scatter + apart * np.eye(16)[true]
    result = ln.aggregate_labels(np.where(said < 0, -100, said), None, features, "rules" in family, class_names=names)
    ours, majority = ((own.numpy() == true)[(said >= 0).any(1)].mean() for own in (result.consensus, result.labels))
    return round(100 * float(ours - majority), 2)


def leads() -> str:
    rows = []
    for family, cases in json.loads(RESULTS.read_text()).items():
        first, again = [own[0] for own in cases.values()], [mean(own[1:]) for own in cases.values() if own[1:]]
        failing = [sum(own < -1 for own in values) for values in (first, again)]
        rows.append([family, len(cases), f"{mean(first):+.1f}", f"{min(first):+.1f}", *failing])
    return table(["", "Cases", "Lead", "At worst", "Over a point behind", "Also on three more draws"], rows)


TABLES = {"consensus": leads}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--first", type=int, default=100_000)
    parser.add_argument("--cases", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    results: dict[str, dict[int, list[float]]] = {family: {} for family in FAMILIES}
    for family, cases in results.items():
        for seed in range(options.first, options.first + options.cases):
            cases[seed] = [lead(family, options.data, seed)]
            if cases[seed][0] < -1:
                cases[seed] += [lead(family, options.data, seed, repeat) for repeat in (1, 2, 3)]
        RESULTS.write_text(json.dumps({name: own for name, own in results.items() if own}) + "\n")
    print(leads())
