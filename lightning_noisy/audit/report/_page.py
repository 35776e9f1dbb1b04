"""Rendering an audit as one HTML page with nothing to fetch, whose size does not grow with the dataset."""

import base64
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, NamedTuple

from torch import Tensor

from lightning_noisy._files import escape_formula, write_text
from lightning_noisy.audit.report._charts import charts
from lightning_noisy.audit.report._comparison import compare
from lightning_noisy.audit.report._sections import Matrix, percent

#: The columns of ``corrections.csv``. With several labels per example, ``tag`` follows.
COLUMNS = ("index", "id", "given_label", "decision", "label", "queue")
#: The queue whose rows are drawn at random.
SPOT_CHECK = "spot check"
#: The queue of the flagged rows.
SUSPECTS = "suspects"
# A text of more characters than this gets a wide card.
_SHORT_TEXT = 40


class Summary(NamedTuple):
    """An audit in three plain sentences, and the report's queue in which to take the next step."""

    how_bad: str
    how_sure: str
    next_step: str
    queue: str


class Figure(NamedTuple):
    """A measured share with its 95% confidence interval, and its name in ``metrics.json`` if it has one."""

    caption: str
    value: float
    interval: tuple[float, float]
    metric: str | None = None


@dataclass(kw_only=True)
class Cards:
    """How one kind of label shows its examples, and lets a reviewer decide about them.

    Attributes:
        template: A file of this folder that extends ``page.html``, and fills its blocks ``example`` and ``caption``.
        script: A file of this folder that defines the ``task`` of ``review.js``. ``classes.js`` is the smallest, and
            says what each member is for.
        class_names: What the class numbers in ``for_script`` stand for.
        for_template: For each example, what the template reads as ``example``.
        for_script: For each example, what the script reads in ``rows``.
        template_values: More variables for the template.
        script_values: More entries of the script's ``data``.
        columns: Those of ``corrections.csv``.
    """

    template: str
    script: str
    class_names: list[str]
    for_template: list[dict[str, Any]]
    for_script: list[dict[str, Any]]
    template_values: dict[str, Any] = field(default_factory=dict)
    script_values: dict[str, Any] = field(default_factory=dict)
    columns: Sequence[str] = COLUMNS


def write_page(
    path: str | os.PathLike[str],
    cards: Cards,
    *,
    captions: Sequence[Mapping[str, Any]],
    queues: Mapping[str, list[int]],
    decisions: Sequence[Sequence[Any]],
    curves: Mapping[str, Sequence[float]],
    comparison: Mapping[str, Tensor] | None,
    **values: Any,
) -> None:
    """Render the page, escaping every value.

    Args:
        path: Where to write it.
        cards: The listed examples, the suspects first.
        captions: The ``index``, ``id`` and ``score`` of each.
        queues: By name, places among the listed examples.
        decisions: The lines of earlier rounds' corrections.
        curves: A value per epoch, by name.
        comparison: By name, the rows that each of two models got right.
        values: The other variables of ``page.html``.
    """
    examples = [{**card, **caption} for card, caption in zip(cards.for_template, captions, strict=True)]
    review = {
        "names": cards.class_names,
        "cells": list(map(_csv_cell, cards.class_names)),
        "rows": [
            row | {"index": caption["index"], "id": _csv_cell(caption["id"])}
            for row, caption in zip(cards.for_script, captions, strict=True)
        ],
        "queues": queues,
        "header": cards.columns,
        "earlier": [list(map(_csv_cell, line)) for line in decisions],
        **cards.script_values,
    }
    # The browser keeps decisions under this key, so that another report never loads them.
    digest = hashlib.sha256(json.dumps([review, examples], default=str).encode()).hexdigest()
    review["key"] = f"lightning-noisy-{digest[:32]}"
    is_later_round = bool(decisions) or values["audit"].checked is not None
    review["fileName"] = f"corrections-{digest[:6]}.csv" if is_later_round else "corrections.csv"
    scripts = ("decisions.js", cards.script, "review.js")
    script = "".join(files(__package__).joinpath(name).read_text("utf-8") for name in scripts)
    template = _environment().get_template(cards.template)
    page = template.render(
        examples=examples,
        review=review,
        has_long_texts=any(len(example.get("text", "")) > _SHORT_TEXT for example in examples),
        charts=charts(curves),
        comparison=None if comparison is None else compare(comparison),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **cards.template_values,
        **values,
    )
    # A file name that is not valid Unicode must not stop the report.
    write_text(path, page.encode(errors="replace").decode())


def _environment() -> Any:
    import jinja2

    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(percent="{:.1%}".format, roughly=percent, count="{:,}".format)
    environment.tests["matrix"] = lambda section: isinstance(section, Matrix)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _csv_cell(value: Any) -> str:
    return escape_formula(str(value))
