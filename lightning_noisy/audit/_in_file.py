"""From the audit of a data module's training loader to the rows of the user's file."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lightning_noisy.audit._position_audit import PositionAudit, level_with_fitted


def reads_a_file(data: Any) -> bool:
    """Whether it is a FileDataModule or a PositionDataModule, which this layer cannot import."""
    return any(base.__module__.startswith("lightning_noisy.data") for base in type(data).__mro__)


def in_file(audit: Any, data: Any) -> tuple[Any, Callable[[int], Any]] | None:
    """The audit with the file's row numbers and ids, and what shows an example; ``None`` if the rows are not known."""
    source, (fitted, held_out), count = data._source, data._split, len(audit.scores)
    # Held-out sentences and pictures may pass through training with no weight.
    rows = list(range(count)) if count == len(source.index) else torch.as_tensor(fitted).tolist()
    if len(rows) != count or not data.train_dataloader.__module__.startswith("lightning_noisy."):
        return None
    ids = source.ids and [source.ids[row] for row in rows]
    if isinstance(audit, PositionAudit):
        # The audit has kept a small copy of each suspect picture.
        review, show = data._review, source.items.__getitem__ if source.kind != "masks" else lambda row: None
        audit = level_with_fitted(audit, fitted, held_out) if count > len(fitted) else audit
        is_open = torch.tensor([row not in review.decided for row in rows])
        audit = replace(audit, scores=audit.scores * is_open, flagged=audit.flagged & is_open)
    else:
        review, show = source.review, source.show or source.values
        if ids is None and not data._is_demo:
            ids = list(map(source.content_id, rows))
        if data._index is not None:
            audit = replace(audit, frame_index=data._index[rows])

    def shown(row: int) -> Any:
        try:
            return show(rows[row])
        except OSError:
            return None

    if review is not None and review.lines:
        audit = replace(audit, decisions=list(review.lines.values()))
    return replace(audit, ids=audit.ids or ids, file_rows=source.index[rows]), shown


_OWN_LOADER = (
    "The training loader is not the data module's own, so the audit's index counts that loader's rows, not the file's."
)


def locate_in_file(audit: Any, data: Any) -> tuple[Any, dict[str, Any]]:
    if not reads_a_file(data):
        return audit, {}
    audit = replace(audit, class_names=audit.class_names or data.class_names)
    page = {"title": f"Label audit: {Path(str(data.path)).name}", "notes": data.description.splitlines()}
    if (found := in_file(audit, data)) is None:
        warnings.warn(_OWN_LOADER, stacklevel=2)
        page["notes"].append(_OWN_LOADER)
        return audit, page
    return found[0], page | {"show": found[1]}
