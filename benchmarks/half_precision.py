"""Accuracy in half precision less that in full, seed by seed, on the small problem of the GPU tests.

python benchmarks/half_precision.py [--device cuda] [--seeds 10]
"""

import argparse
import logging
import warnings
from statistics import mean, stdev

import torch

import lightning_noisy as ln
from lightning_noisy.testing import Subject
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import adam


def accuracies(method: type, precision: str, device: str, seeds: int) -> list[float]:
    fits = (Subject(method).build(Problem(size=800, batch_size=64), adam, seed) for seed in range(seeds))
    return [100 * fit.run(max_epochs=12, accelerator=device, precision=precision).accuracy for fit in fits]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    # On a CPU, Lightning runs 16-mixed as bf16-mixed.
    halves = ["bf16-mixed", "16-mixed"] if options.device == "cuda" else ["bf16-mixed"]
    for method in (ln.CoTeachingPlusModule, ln.MultiLabelNoisyClassifier):
        full = accuracies(method, "32-true", options.device, options.seeds)
        print(f"{method.__name__}, 32-true: {mean(full):.1f} ± {stdev(full):.1f}", flush=True)
        for precision in halves:
            half = accuracies(method, precision, options.device, options.seeds)
            gains = [own - other for own, other in zip(half, full, strict=True)]
            print(f"    {precision}: {mean(gains):+.1f} ± {stdev(gains):.1f}, at worst {min(gains):+.1f}", flush=True)
