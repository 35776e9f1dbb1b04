"""Two classical rivals on the noisy labels: LDA with Ledoit and Wolf's shrinkage, and 40 neighbours by cosine.

python benchmarks/rivals.py DATA
"""

import argparse
import json
from pathlib import Path
from statistics import mean

from data import FASHION, load
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier
from suites import NOISY

from lightning_noisy._files import write_text

RESULTS = Path(__file__).with_suffix(".json")


def measure(name: str, seed: int, folder: Path) -> list[float]:
    data = load(name, seed, folder, FASHION)
    rivals = LinearDiscriminantAnalysis("lsqr", "auto"), KNeighborsClassifier(40, metric="cosine")
    return [100 * rival.fit(data.x, data.y).score(data.x_test, data.y_test) for rival in rivals]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder, results = parser.parse_args().data, json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in (name for name in NOISY if name not in results):
        runs = [measure(name, seed, folder) for seed in range(10 if name.startswith("music") else 1)]
        results[name] = [round(mean(own), 1) for own in zip(*runs, strict=True)]
        write_text(RESULTS, json.dumps(results) + "\n")
