"""A command's process: its memory, its lock, its ranks and its signals. Nothing here loads torch."""

from lightning_noisy.app.process._lock import only_run_in
from lightning_noisy.app.process._processes import is_first_process
from lightning_noisy.app.process._progress import progress, say_escaped, stage
from lightning_noisy.app.process._stopping import RESUME_RUN, stoppable
