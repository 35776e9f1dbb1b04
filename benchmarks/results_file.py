"""A benchmark's results so far, as JSON with a line for each."""

import json
from pathlib import Path
from typing import Any

from lightning_noisy._files import write_text


def read_saved(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, results: dict[str, Any]) -> None:
    lines = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in results.items())
    write_text(path, f"{{\n{lines}\n}}\n")
