"""Which inputs of real tables are found to give the labels away, and how long that takes.

OMP_NUM_THREADS=1 python benchmarks/leaks.py DATA [TABLE.csv:LABEL ...]
"""

import argparse
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from markdown_tables import table
from sklearn import datasets

from lightning_noisy._files import write_text
from lightning_noisy.app.columns import choose_roles
from lightning_noisy.app.formats import Request, Table, read_table, table_of_frame

RESULTS = Path(__file__).with_suffix(".json")
ARCHIVES = ("binary_*.npz", "jira_defects.npz", "music_genre.npz", "crowd_labelme.npz")


def tables(data: Path, files: list[str]) -> Iterator[tuple[str, Table, str]]:
    def of(inputs: Any, labels: Any) -> Table:
        return table_of_frame(pd.DataFrame(inputs).add_prefix("x").assign(label=labels))

    for name in ("iris", "wine", "breast_cancer", "digits"):
        yield f"scikit-learn's {name}", of(*getattr(datasets, f"load_{name}")(return_X_y=True)), "label"
    for path in (path for pattern in ARCHIVES for path in sorted(data.glob(pattern))):
        with np.load(path) as arrays:
            yield path.stem, of(arrays["x_train"], arrays["y_train"]), "label"
    for file, _, label in (file.rpartition(":") for file in files):
        yield Path(file).stem, read_table(Path(file)), label
    for rows, columns in ((200_000, 10), (500, 5000)):
        inputs = np.random.default_rng(0).normal(size=(rows, columns)).round(2)
        yield "Normal numbers", of(inputs, (inputs[:, :10].sum(1) > 0) ^ (np.arange(rows) % 10 == 0)), "label"


def measure(source: Table, label: str) -> dict[str, Any]:
    times, roles = [time.process_time()], []
    for inspect in (False, True):
        roles.append(choose_roles(source, Request(label=label, inspect_values=inspect), None))
        times.append(time.process_time())
    before, after = (found.inputs for found in roles)
    warning = re.search(r"follows from (.*?)\. If", "".join(roles[1].notes))
    return {
        "shape": f"{len(source.lines):,} × {len(before):,}",
        "left out": [name for name in before if name not in after],
        "codes": [name for name in after if after[name] != before.get(name)],
        "warned": warning[1] if warning else "",
        "seconds": round(max(times[2] - 2 * times[1] + times[0], 0), 1),
    }


def summary() -> str:
    rows = [
        [r["name"], r["shape"], ", ".join(r["left out"]), ", ".join(r["codes"]), r["warned"], f"{r['seconds']:.1f}"]
        for r in json.loads(RESULTS.read_text())
    ]
    return table(["Table", "Rows × inputs", "Left out", "Taken for codes", "Warned of", "Added seconds"], rows)


TABLES = {"leaks": summary}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("files", nargs="*")
    arguments, results = parser.parse_args(), []
    for name, source, label in tables(arguments.data, arguments.files):
        results.append({"name": name} | measure(source, label))
        write_text(RESULTS, json.dumps(results, indent=1) + "\n")
    print(summary())
