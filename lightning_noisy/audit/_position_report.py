"""The report of an audit of labels per token or pixel."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_noisy.audit._mask_cards import MaskCards
from lightning_noisy.audit._positions import PositionAudit
from lightning_noisy.audit._report import matrix_section, write_page
from lightning_noisy.audit._result import identify
from lightning_noisy.audit._review import COLUMNS, QUEUE_SIZE, SPOT_CHECK, Show, assemble_review, check_show
from lightning_noisy.audit._sentence_cards import SentenceCards
from lightning_noisy.audit._summary import ENOUGH_CHECKED, percent
from lightning_noisy.audit._words import align


def write_position_report(
    path: str | os.PathLike[str],
    audit: PositionAudit,
    show: Show,
    title: str,
    facts: Mapping[str, str] | None,
    top: int,
    notes: Sequence[str],
) -> None:
    """See :meth:`PositionAudit.to_html`."""
    check_show(show)
    suspects, drawn = (
        [row for row in audit.next_to_review(top) if audit.flagged[row]],
        audit.sample(min(top, QUEUE_SIZE)),
    )
    # A window lies around the most disputed word and gives no whole tags, so it cannot count in a random sample.
    too_long = [row for row in drawn if audit.positions(row).is_window]
    queues = {SPOT_CHECK: [row for row in drawn if row not in too_long], "suspects": suspects}
    places = {row: place for place, row in enumerate(dict.fromkeys([*suspects, *queues[SPOT_CHECK]]))}
    views, names = list(map(audit.positions, places)), list(map(audit._name, range(len(audit.transition_matrix))))
    # A generator, so that only one full-sized picture is held at a time.
    shown = (None if show is None else show(row) for row in places)
    values: dict[str, Any]
    if audit._snapshots.layouts[:, 0].any():
        masks = MaskCards(audit, names)
        cards = [(masks.card(view, own), dict[str, Any]()) for view, own in zip(views, shown, strict=True)]
        task, for_script = "masks", {}
        values = {"unit": "voxel" if masks.are_slices else "pixel", "noun": "volume" if masks.are_slices else "picture"}
    else:
        sentences, words = SentenceCards(audit, names), align(views, list(shown))
        cards = [sentences.card(view, own) for view, own in zip(views, words, strict=True)]
        task, for_script = "sentences", sentences.for_script()
        values = {"unit": "word", "noun": "sentence", "too_long": _identify(audit, too_long)}
        values |= {"has_words": show is not None, "unaligned": sum(bool(own.problem) for own in words)}
    examples = [
        card | own | {"score": float(audit.scores[row])}
        for (card, _), own, row in zip(cards, _identify(audit, list(places)), places, strict=True)
    ]
    listed = {name: [places[row] for row in own] for name, own in queues.items()}
    values |= assemble_review(
        examples, [own for _, own in cards], listed, names, audit._decisions, COLUMNS, **for_script
    )
    values |= matrix_section(audit) | {"summary": _summary(audit, values["unit"], values["noun"], queues)}
    write_page(path, "positions.html", audit, facts, notes, task, title=title, answers=f"{task}.html", **values)


def _identify(audit: PositionAudit, rows: list[int]) -> list[dict[str, Any]]:
    columns = identify(torch.tensor(rows, dtype=torch.long), audit._positions, audit.ids)
    return [{"index": index, "id": name} for index, name in zip(columns["index"], columns["id"], strict=True)]


def _summary(audit: PositionAudit, unit: str, noun: str, queues: Mapping[str, list[int]]) -> dict[str, str]:
    """How bad the labels are, how sure that is, what to do next, and the queue in which to do it."""
    share, span = f"{_about(audit.noise_rate)} of the labelled {unit}s", " to ".join(map(percent, audit.noise_interval))
    if audit.num_verified:
        checked = f"{audit.num_verified:,} {noun}{'s' * (audit.num_verified > 1)}"
        bad = f"{share.capitalize()} are wrong."
        sure = f"This rests on {checked} checked at random: the 95% confidence interval for the share wrong is {span}."
    else:
        bad = f"Judged by consistency alone, {share} look wrong."
        sure = f"The share wrong has not been counted on a random sample, so {span} is only a plausible range."
    if audit.missing_rate is not None and audit.background is not None:
        verb, background = "was" if audit.num_verified else "seems to be", audit._name(audit.background)
        bad += f" Of what should be marked, {_about(audit.missing_rate)} {verb} left unmarked, as “{background}”."
    if audit.num_verified < ENOUGH_CHECKED and queues[SPOT_CHECK]:
        queue, step = SPOT_CHECK, f"Next, do the spot check of random {noun}s: it measures the true share."
    elif queues["suspects"]:
        queue, step = "suspects", "Next, decide about the suspects, and train again with your decisions."
    else:
        queue, step = "suspects", f"No suspect {noun} is listed to decide about."
    return {"bad": bad, "sure": sure, "step": step, "queue": queue}


def _about(share: float) -> str:
    return "under 0.1%" if share < 0.001 else f"about {percent(share)}"
