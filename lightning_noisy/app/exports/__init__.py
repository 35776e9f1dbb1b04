"""Exports of labelling tools, as plain tables. Each tool has a file, and ``_export`` has what they share."""

from lightning_noisy.app.exports._class_folders import as_exported
from lightning_noisy.app.exports._export import Export
from lightning_noisy.app.exports._label_studio import with_choices_rejoined
from lightning_noisy.app.exports._recognise import export_at, export_in_table, without_bookkeeping
from lightning_noisy.app.exports._roboflow import are_renamed, keep_copies_together
