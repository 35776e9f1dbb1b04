"""Run benchmarks, saving each result as it arrives and skipping those already saved.

python benchmarks/run.py DATA_FOLDER --suite robust
python benchmarks/run.py DATA_FOLDER --datasets music-crowd --methods ce auto --seeds 3
"""

import argparse
import json
import logging
import multiprocessing
import traceback
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import data
import protocol
import torch
from suites import SUITES, Job, jobs

RESULTS = Path(__file__).with_name("results.jsonl")


def read_results(path: Path = RESULTS) -> dict[Job, dict[str, Any]]:
    """Saved results by job. A line cut off by a crash is skipped, so its job runs again."""
    results = {}
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        try:
            result = json.loads(line)
        except ValueError:
            continue
        results[Job(*(result[field] for field in Job._fields))] = result
    return results


def work(job: Job, options: argparse.Namespace) -> dict[str, Any] | None:
    torch.set_num_threads(1)
    # Adam's state for dead units decays into denormal numbers, which a CPU handles slowly.
    torch.set_flush_denormal(True)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    loaded = data.load(job.dataset, job.seed, options.data, options.fashion).to(options.device)
    hardware = "cpu" if options.device == "cpu" else torch.cuda.get_device_name()
    try:
        return job._asdict() | protocol.run(loaded, job.method, job.seed, job.network) | {"hardware": hardware}
    except Exception:
        print(f"{job} failed:\n{traceback.format_exc()}", flush=True)
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the files listed in docs/benchmarks/protocol.md")
    parser.add_argument("--fashion", type=Path, default=data.FASHION, help="its four .gz files")
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=[])
    parser.add_argument("--datasets", nargs="+", default=[])
    parser.add_argument("--methods", nargs="+", default=["ce", "auto"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--network", default="mlp")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    wanted = [job for suite in options.suite for job in SUITES[suite]]
    wanted += jobs(options.datasets, options.methods, options.seeds, options.network)
    if not wanted:
        parser.error("give --suite or --datasets")
    if not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    done = read_results(options.results)
    todo = [job for job in dict.fromkeys(wanted) if job not in done]
    print(f"{len(todo)} to run")
    with multiprocessing.get_context("spawn").Pool(options.workers) as pool:
        for result in filter(None, pool.imap_unordered(partial(work, options=options), todo)):
            torn = options.results.exists() and options.results.read_bytes()[-1:] not in b"\n"
            with options.results.open("a", encoding="utf-8") as file:
                file.write("\n" * torn + json.dumps(result) + "\n")
            print(*(result[key] for key in (*Job._fields, "best", "last")), flush=True)


if __name__ == "__main__":
    main()
