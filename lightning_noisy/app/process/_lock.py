"""One run at a time in a folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_noisy.app.process._processes import is_first_process

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def only_run_in(folder: Path) -> Iterator[None]:
    """Refuse if another run is using the folder. Folders made for the lock are removed again if they stay empty."""
    if not is_first_process():
        yield
        return
    ancestry = (folder, *folder.parents)
    if file := next((path for path in ancestry if path.exists() and not path.is_dir()), None):
        raise ValueError(f"--out {file} is a file. Give a folder.")
    made = [path for path in ancestry if not path.exists()]
    # The system's lock ends with its process. The fallback, a file that only has to exist, would outlive a killed run.
    lock = FileLock(folder / ".run.lock", blocking=False, fallback_to_soft=False)
    try:
        _acquire(lock, folder)
        try:
            yield
        finally:
            # Delete it before releasing it, or the next run might lock a file that is about to go.
            with suppress(OSError):
                Path(lock.lock_file).unlink()
    finally:
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


def _acquire(lock: FileLock, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise ValueError(f"Another run is using {folder}. Wait for it to end, or choose another --out.") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise OSError(error.errno, f"Cannot write in {folder}: {error.strerror}") from None
