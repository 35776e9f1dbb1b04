"""A store of encoded examples, keyed by their content, so that it survives edits to the dataset."""

import sqlite3
import warnings
import zlib
from collections.abc import Iterable, Mapping
from contextlib import closing

import numpy as np

from lightning_noisy.app.formats import cache_folder
from lightning_noisy.app.process import is_first_process


class FeatureCache:
    """One SQLite file for each encoder and setting. If it cannot be used, encoding goes on without it.

    Each value ends in a checksum of itself and its key, since SQLite keeps none. One that fails it counts as missing.
    """

    def __init__(self, name: str) -> None:
        self.path = cache_folder() / f"{name}.sqlite"
        self._usable = True

    def read(self, keys: Iterable[bytes]) -> dict[bytes, np.ndarray]:
        """The features of those keys that are stored."""
        try:
            if not self.path.exists():
                return {}
            with closing(sqlite3.connect(self.path, timeout=60)) as store:
                rows = (store.execute("SELECT * FROM features WHERE key = ?", (key,)).fetchone() for key in keys)
                whole = (row for row in rows if row and row[1] == _with_checksum(row[0], row[1][:-4]))
                return {key: np.frombuffer(value, "<f4")[:-1] for key, value in whole}
        except (sqlite3.Error, OSError, TypeError, ValueError) as error:
            self._disable(error)
            return {}

    def write(self, features: Mapping[bytes, np.ndarray]) -> None:
        if not (self._usable and is_first_process()):
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as store, store:
                store.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
                rows = ((key, _with_checksum(key, value.astype("<f4").tobytes())) for key, value in features.items())
                store.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)
        except (sqlite3.Error, OSError) as error:
            self._disable(error)

    def _disable(self, error: Exception) -> None:
        self._usable = False
        warnings.warn(
            f"Features are not cached, because {self.path} cannot be used ({error}). Delete it, or set "
            "LIGHTNING_NOISY_CACHE to another folder.",
            stacklevel=2,
        )


def _with_checksum(key: bytes, value: bytes) -> bytes:
    return value + zlib.crc32(key + value).to_bytes(4)
