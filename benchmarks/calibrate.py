"""Fit the constants of ``lightning_noisy/posterior/_noise.py`` on development problems.

    python benchmarks/calibrate.py DATA [--count 100]

Each problem is fitted with cross-entropy under the audit. The two allowances leave one problem in twenty outside each
end of the range, the caveat falls on three in ten, and the flags have the best mean F1.
"""

import argparse
from pathlib import Path

import judge
import numpy as np
import problems

import lightning_noisy as ln
from lightning_noisy.posterior import sampling_error

SHARES = np.linspace(0, 1, 11)


def measure(seed: int, folder: Path) -> dict[str, float | list[float]]:
    case, audit = problems.case(seed, folder), ln.LabelAuditCallback()
    judge.fit(case, data := case.data(), seed, [audit])
    estimate, wrong = audit.tracker.estimate, data.y != data.true
    rate, (low, high), size = estimate.rate, estimate.interval, len(wrong)
    mistakes, error = max(estimate.disagreement - rate, 1e-3), sampling_error(rate, min(size, 8192))
    found = wrong[audit.result.ranking].cumsum(0)
    counts = [min(max(round((rate + share * mistakes) * size), 1), size) for share in SHARES]
    return {
        "TOO_HIGH": (rate - error - data.noise_rate) * (1 - estimate.disagreement) / mistakes,
        "TOO_LOW": (data.noise_rate - rate - error) / mistakes,
        "WIDEST": max(rate - low, high - rate),
        "f1": [float(2 * found[count - 1] / (count + wrong.sum())) for count in counts],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    judge.quiet()
    results = [measure(seed, options.data) for seed in range(options.count)]
    for name, share in (("TOO_HIGH", 0.95), ("TOO_LOW", 0.95), ("WIDEST", 0.7)):
        print(f"{name} = {np.quantile([result[name] for result in results], share):.2f}")
    print(f"FLAGGED = {SHARES[np.mean([result['f1'] for result in results], 0).argmax()]:.1f}")
