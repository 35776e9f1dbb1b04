"""The kinds of label that a run takes, and reading the data as one of them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_noisy.app.datasets import MASKS, SENTENCES, find_kind, find_stray_masks
from lightning_noisy.app.formats import Request
from lightning_noisy.app.run._class_kinds import OneClass, SeveralLabels
from lightning_noisy.app.run._fit import make_trainer
from lightning_noisy.app.run._folder import RunFolder
from lightning_noisy.app.run._kind import Kind, Say
from lightning_noisy.app.run._position_kinds import Masks, Sentences
from lightning_noisy.app.run._settings import Settings, is_file_or_folder

#: By the name that a data module's ``label_kind`` gives, and that ``model.ckpt`` stores.
KINDS: dict[str, type[Kind]] = {"classes": OneClass, "multi-label": SeveralLabels, SENTENCES: Sentences, MASKS: Masks}


def find_layout(settings: Settings, folder: RunFolder, say: Say) -> str | None:
    """``SENTENCES`` or ``MASKS`` if the files are laid out as those; ``None`` if each example is a row."""
    if not is_file_or_folder(settings.data):
        return None
    path = Path(settings.data).expanduser()
    request = Request(
        label=settings.label,
        true_label=settings.true_label,
        checked={role: name for role in ("verified", "reviewed") if (name := getattr(settings, role))},
        inputs=settings.inputs or (),
        encoding=settings.encoding,
        label_separator=settings.label_separator,
    )
    layout = find_kind(path, request)
    # A run that read the data as a table or as class folders goes on doing so, unless the file is JSON.
    began_as_rows = bool(folder.recorded) and not folder.recorded["labels"]
    if layout.name and (".json" in path.name.lower() or not began_as_rows):
        return layout.name
    if began_as_rows and not settings.label_separator and (layout.name or find_stray_masks(path)):
        folder.options = replace(folder.options, data_arguments={**folder.options.data_arguments, "literal": True})
    if layout.hint:
        say(layout.hint)
    return None


def read_data(expected: type[Kind], settings: Settings, **more_arguments: Any) -> Kind:
    """Read the data with the data module of the ``expected`` kind. Its labels then say which kind it is."""
    arguments = expected.data_arguments(settings) | more_arguments
    data = expected.data_module(**arguments)
    # Reading asks the Trainer where an encoder runs, and how many processes share the memory.
    data.trainer = make_trainer(settings, [])
    return KINDS[data.label_kind](data, arguments)
