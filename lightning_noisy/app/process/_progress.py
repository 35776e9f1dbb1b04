"""Progress bars that suit a terminal, a log file and several processes."""

import sys
from typing import Any

from tqdm.auto import tqdm

from lightning_noisy.app.process._processes import is_first_process


def progress(title: str, total: float, **options: Any) -> Any:
    interval = 0.5 if sys.stderr.isatty() else 15
    return tqdm(
        desc=title, total=total, mininterval=interval, maxinterval=60, disable=not is_first_process(), **options
    )
