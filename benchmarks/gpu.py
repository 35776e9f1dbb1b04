"""All that only a GPU can show, in under ten minutes.

    python benchmarks/gpu.py DATA [--out FOLDER]

First, side by side: the GPU tests; half precision for the two methods that have lost accuracy in it; and a shortened
CIFAR-10N recipe, with and without robust training. Then the speed ratios, with the card to themselves. Each part saves
its results as they arrive and is stopped at its time limit, and summary.md gathers them. Of DATA it needs cifar10n.zip.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
#: In seconds, of the two rounds.
LIMITS = (330, 240)


def rounds(data: Path, out: Path, device: str) -> list[dict[str, list[object]]]:
    """For each round, the arguments to Python of each of its parts."""
    tests = ["-m", "pytest", "-m", "gpu", "-v", "--tb=short", "-n", min(8, os.cpu_count() or 1), "tests/test_gpu.py"]
    recipe = ["benchmarks/run.py", data, "--datasets", "photos-worst-whole", "--network", "resnet", "--device", device]
    speed = ["benchmarks/speed.py", "operations", "mlp", "resnet", "--epochs", 30, "--repeats", 3, "--device", device]
    speed += ["--methods", "ce, again", "audit", "audit and robust", "co-teaching"]
    return [
        {
            "tests": tests,
            "half-precision": ["benchmarks/half_precision.py", "--device", device],
            "cifar10n": [*recipe, "--results", out / "cifar10n.jsonl"],
        },
        {"speed": [*speed, "--results", out / "speed.json"]},
    ]


def run_round(parts: dict[str, list[object]], out: Path, seconds: float) -> dict[str, str]:
    """How each part ended."""
    deadline, processes, endings = time.monotonic() + seconds, {}, {}
    for name, arguments in parts.items():
        with (out / f"{name}.log").open("w") as log:
            command = [sys.executable, "-u", *map(str, arguments)]
            processes[name] = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
    try:
        for name, process in processes.items():
            try:
                code = process.wait(max(deadline - time.monotonic(), 0))
                endings[name] = f"failed with status {code}" if code else "finished"
            except subprocess.TimeoutExpired:
                endings[name] = f"stopped after {seconds} seconds"
    finally:
        # Lightning catches SIGTERM, and the parts have workers of their own.
        for process in (process for process in processes.values() if process.poll() is None):
            os.killpg(process.pid, signal.SIGKILL)
    return endings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="a CPU only tries this script")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. Install a build of it for CUDA, on a machine with one.")
    if not (options.data / "cifar10n.zip").is_file():
        parser.error(f"{options.data} has no cifar10n.zip; docs/benchmarks/protocol.md describes it.")
    (out := options.out.resolve()).mkdir(parents=True, exist_ok=True)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    summary, endings = [f"# {hardware}, torch {torch.__version__}"], {}
    for parts, seconds in zip(rounds(options.data.resolve(), out, options.device), LIMITS, strict=True):
        endings |= run_round(parts, out, seconds)
        for name in parts:
            last = "\n".join((out / f"{name}.log").read_text().splitlines()[-20:])
            summary.append(f"## {name}: {endings[name]}\n\n```\n{last}\n```")
        (out / "summary.md").write_text("\n\n".join(summary) + "\n")
    print(*summary, sep="\n\n")
    sys.exit(set(endings.values()) != {"finished"})


if __name__ == "__main__":
    main()
