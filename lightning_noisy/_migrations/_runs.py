"""``run.json`` and ``model.ckpt`` of every earlier format, converted to the present one as they are loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

#: Of a run folder's layout and its ``run.json``.
FOLDER_VERSION = 4
#: Of ``model.ckpt``. Raise it when an entry is added that a reader must not ignore.
MODEL_VERSION = 4


def new_run_record() -> dict[str, Any]:
    """The ``run.json`` of a folder that no run has used yet."""
    return {"format_version": FOLDER_VERSION, "settings": {}}


def upgrade_run_record(stored: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The recorded ``settings``, and the ``options`` with which the run goes on as it began.

    The options are the arguments of ``RunOptions``. A run of the present format has none.
    """
    version = _checked_version(stored, FOLDER_VERSION, path)
    settings = stored["settings"] and {"labels": None, "fine_tune": None} | stored["settings"]
    options: dict[str, Any] = {}
    if version < 4:
        # The hold-out was drawn row by row.
        options["data_arguments"] = {"group_copies": False}
    if version < 4 and not settings.get("labels"):
        # Codes were numbers, and what the inputs tell of the labels was not measured.
        options["data_arguments"] |= {"inspect_values": False}
    if version < 3 and not settings.get("labels"):
        # `auto` trained a network alone, and -1 or a folder called no_label was a class.
        options["blend"] = False
        options["data_arguments"] |= {"literal": True}
    if version < 2:
        # Reviewed rows left the hold-out, each line of a table was an example, and a row with no id was known by its
        # position. The checkpoints lack what the present estimator needs to rank the rows as they were ranked then.
        options["data_arguments"] |= {"keep_given_labels": False, "answers": ["none"]}
        options |= {"hash_ids": False, "keep_results": True}
    return {"settings": settings, "options": options}


def upgrade_model(stored: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """``model.ckpt`` with ``labels``, the name of its kind of label. Raises ``KeyError`` for any other checkpoint."""
    if "format_version" in stored:
        _checked_version(stored, MODEL_VERSION, path)
    model = dict(stored)
    if "labels" not in model:
        model["labels"] = model["preprocessing"].get("kind") or ("multi-label" if model["multi_label"] else "classes")
    return model


def stamp_model(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a ``model.ckpt``, with the earliest format version that can hold them."""
    features = entries["preprocessing"].get("features") or {}
    picture_encoder = features.get("pictures", {}).get("encoder") or {}
    if picture_encoder.get("processor"):
        version = 4
    elif entries["network"]["class"] in ("BlendedMLP", "PretrainedNetwork") or picture_encoder:
        version = 3
    else:
        version = {"classes": 1, "multi-label": 1, "sentences": 2, "masks": 2}.get(entries["labels"], MODEL_VERSION)
    return {**entries, "format_version": version, "multi_label": entries["labels"] == "multi-label"}


def _checked_version(stored: Mapping[str, Any], newest: int, path: Path) -> int:
    if (version := stored.get("format_version")) not in range(1, newest + 1):
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade lightning-noisy."
        )
    return stored["format_version"]
