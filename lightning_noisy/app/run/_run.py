"""The main job: from a dataset to a model, a noise estimate and the labels to re-check."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning.pytorch.utilities import disable_possible_user_warnings

from lightning_noisy._checks import worded_for_run
from lightning_noisy.app.process import RESUME_RUN, only_run_in, stoppable
from lightning_noisy.app.run._job import Job
from lightning_noisy.app.run._results import Result
from lightning_noisy.app.run._settings import Settings


def run(settings: Settings, say: Callable[[str], object] = print) -> Result | None:
    """Do what ``lightning-noisy run`` does. It seeds the global random state.

    Args:
        settings: The data, the folder and the options.
        say: Is given what the command prints.

    Returns:
        What was found; ``None`` in the extra processes of a run on several devices.

    Raises:
        ValueError: For bad input, or if another run is using the folder.
        SystemExit: With the status 143, after SIGTERM. The same call resumes.
    """
    if not isinstance(settings, Settings):
        raise TypeError(f"settings must be a Settings, got {settings!r:.60}. Call run(Settings(data, out)).")
    with only_run_in(Path(settings.out).expanduser()), stoppable(RESUME_RUN), without_lightning_advice():
        return Job(settings, say).run()


@contextmanager
def without_lightning_advice() -> Iterator[None]:
    """Hide Lightning's warnings about Trainer settings, which the user of a run cannot change.

    Our own then name the run's options.
    """
    with warnings.catch_warnings(), worded_for_run():
        disable_possible_user_warnings()
        warnings.filterwarnings("ignore", ".*(exists and is not empty|LeafSpec|Using `DistributedSampler`).*")
        yield
