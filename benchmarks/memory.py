"""The peak memory of ``run`` on 100,000 generated pictures of 224 pixels, as files and as one array. Linux only.

python benchmarks/memory.py FOLDER [--only NAME ...]

The folder needs 16 GB. Each run is stopped once its progress bar shows a few steps.
"""

import argparse
import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
from markdown_tables import table
from PIL import Image

RESULTS = Path(__file__).with_suffix(".json")
COUNT, SIDE, CLASSES = 100_000, 224, 4
RUNS = {
    "files": ("Files, the default network", "pictures", (), 2),
    "two": ("The same on two devices", "pictures", ("--devices", "2"), 2),
    "two-64": ("On two devices, with `--batch-size 64`", "pictures", ("--devices", "2", "--batch-size", "64"), 2),
    "array": ("An `.npz`, the default network", "pictures.npz", (), 2),
}


def picture(row: int) -> np.ndarray:
    blocks = np.random.default_rng(row).integers(0, 150, (7, 7, 3), dtype=np.uint8) + np.uint8(30 * (row % CLASSES))
    return blocks.repeat(SIDE // 7, 0).repeat(SIDE // 7, 1)


def write(path: Path) -> None:
    if path.suffix != ".npz":
        for row in range(COUNT):
            (folder := path / str(row % CLASSES)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture(row)).save(folder / f"{row}.jpg")
        return
    np.save(labels := io.BytesIO(), np.arange(COUNT) % CLASSES)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("y_train.npy", labels.getvalue())
        with archive.open("x_train.npy", "w", force_zip64=True) as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": (COUNT, SIDE, SIDE, 3)}
            np.lib.format.write_array_header_1_0(member, header)
            for row in range(COUNT):
                member.write(picture(row).tobytes())


def peak(data: Path, options: tuple[str, ...], steps: int) -> float:
    """In GiB, over all the processes, with each shared page counted once."""
    shutil.rmtree(out := data.parent / "run", ignore_errors=True)
    command = ["run", data, "--out", out, "--image-size", str(SIDE), "--accelerator", "cpu", *options]
    with (log := data.parent / "log.txt").open("w") as file:
        process, most = psutil.Popen([sys.executable, "-m", "lightning_noisy", *command], stderr=file), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            most = max(most, sum(own.memory_full_info().pss for own in (process, *process.children(recursive=True))))
        if any(int(done) >= steps for done in re.findall(r"auto:.*?(\d+)/\d+ \[", log.read_text())):
            process.terminate()
            process.wait()
            return most / 2**30
        time.sleep(0.25)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return most / 2**30


def memory_table() -> str:
    results = json.loads(RESULTS.read_text())
    return table(
        ["Run", "Peak, GiB"], ([own[0], f"{results[name]:.1f}"] for name, own in RUNS.items() if name in results)
    )


TABLES = {"large-inputs": memory_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options, results = parser.parse_args(), json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in (name for name in options.only if name not in results):
        _, file, extra, steps = RUNS[name]
        if not (data := options.folder / file).exists():
            write(data)
        results[name] = round(peak(data, extra, steps), 2)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
