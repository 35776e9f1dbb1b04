"""The main job: from a dataset to a model, a noise estimate and the labels to re-check."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning.pytorch.utilities import disable_possible_user_warnings

from lightning_noisy.app.columns import Request
from lightning_noisy.app.datasets import Kind, find_kind
from lightning_noisy.app.formats import is_frame
from lightning_noisy.app.process import RESUME_RUN, is_first_process, only_run_in, stoppable
from lightning_noisy.app.run._fine_tune import FineTuningJob
from lightning_noisy.app.run._folder import holds_classes
from lightning_noisy.app.run._job import Job
from lightning_noisy.app.run._position_run import PositionJob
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
        return make_job(settings, say).run()


def make_job(settings: Settings, say: Callable[[str], object]) -> Job:
    """The job for this kind of data, which has read and checked everything."""
    kind, path = Kind(), Path("DataFrame" if is_frame(settings.data) else settings.data).expanduser()
    if not (settings._is_demo or is_frame(settings.data)):
        checked = {role: name for role in ("verified", "reviewed") if (name := getattr(settings, role))}
        names = {"label": settings.label, "true_label": settings.true_label, "encoding": settings.encoding}
        kind = find_kind(path, Request(**names, checked=checked, inputs=settings.inputs or ()))  # type: ignore[arg-type]
    # A run that read the data as a table or as class folders goes on doing so, unless the file is JSON.
    if kind.name and (".json" in path.name.lower() or not holds_classes(Path(settings.out).expanduser())):
        return PositionJob(settings, say, kind.name)
    if kind.hint and is_first_process():
        say(kind.hint)
    for flag, value in (("background", settings.background), ("missing-rate", settings.missing_rate)):
        if value is not None:
            raise ValueError(
                f"--{flag} is for tagged sentences or masks, and {path} has a label for each example. Leave it out."
            )
    return (FineTuningJob if settings.fine_tune else Job)(settings, say)


@contextmanager
def without_lightning_advice() -> Iterator[None]:
    """Hide Lightning's warnings about Trainer settings, which the user of a run cannot change."""
    with warnings.catch_warnings():
        disable_possible_user_warnings()
        warnings.filterwarnings("ignore", ".*(exists and is not empty|LeafSpec|Using `DistributedSampler`).*")
        yield
