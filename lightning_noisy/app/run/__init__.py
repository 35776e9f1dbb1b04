"""From a data module through a job to the files of a run folder, and from those to predictions."""

from lightning_noisy.app.run._job import Job
from lightning_noisy.app.run._label import label
from lightning_noisy.app.run._model_file import Model, load
from lightning_noisy.app.run._results import Result
from lightning_noisy.app.run._run import run, without_lightning_advice
from lightning_noisy.app.run._settings import Settings
