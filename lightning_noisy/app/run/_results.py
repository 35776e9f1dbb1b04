"""What a run found, as files and as a summary."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_noisy.app.run._kind import Kind, Score
from lightning_noisy.audit import Audit, percent

# The prefix in metrics.json of each baseline.
_BASELINES = {"frozen": "frozen_", "fine-tuned": "fine_tuned_", "ce": "baseline_", "early-stopping": "early_stopping_"}
_NAMES = {"auto": "robust training", "ce": "ordinary training", "early-stopping": "ordinary training stopped early"}
_PARTS = {"validation": "Noisy validation", "test": "Test"}


@dataclass(frozen=True)
class Result:
    """What a run found.

    Attributes:
        folder: It holds ``model.ckpt``, ``issues.csv``, ``report.html``, ``metrics.json`` and ``config.yaml``.
        audit: Of every training row, in the file's order.
        metrics: The figures in ``metrics.json``.
        summary: What the command prints at the end.
    """

    folder: Path
    audit: Audit = field(repr=False)
    metrics: dict[str, float]
    summary: str = field(repr=False)


@dataclass
class Findings:
    """Collects a run's audit, its curves, and each method's predictions.

    Attributes:
        page: The arguments of the audit's ``to_html`` that the data module gave.
        predictions: By method, and then by part of the data.
        lines: More for the summary and the report, by caption.
        figures: More for ``metrics.json``.
        names: What each method is called in captions.
        cleaned: Where the cleaned dataset is and what changed in it, if one was written.
    """

    kind: Kind
    method: str
    audit: Any
    page: dict[str, Any]
    predictions: dict[str, dict[str, Any]] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=_NAMES.copy)
    cleaned: str = ""

    def add_curve(self, method: str, accuracies: Sequence[float]) -> None:
        # Not the loss: against noisy labels, that of a good and confident model only grows.
        self.curves[f"{self._name(method)}, accuracy on noisy validation labels"] = list(accuracies)

    def write(self, folder: Path, keep: bool = False) -> Result:
        """Write the audit's files, or ``keep`` them if all are there."""
        kind = self.kind
        audit = kind.complete_audit(self.audit, self.method, self.predictions[self.method])
        scores = self._model_scores() | self._flag_scores()
        facts = {score.caption: f"{score.value:.1%}" for score in scores.values() if score.caption}
        headline = {caption: value for caption, value in facts.items() if not caption.startswith(_PARTS["validation"])}
        if "test" in kind.data.scored_parts:
            facts = headline
        cautions = kind.cautions(self.method, has_baselines=len(self.predictions) > 1)

        if keep and all((folder / name).exists() for name in ("issues.csv", "report.html", "metrics.json")):
            metrics = json.loads((folder / "metrics.json").read_text(encoding="utf-8"))
        else:
            figures = {name: score.value for name, score in scores.items()} | self.figures
            if audit.num_counted:
                figures["consistency_noise_rate"] = self.audit.noise_rate
            notes = [*self.page["notes"], *(f"{caption}: {text}." for caption, text in self.lines.items()), *cautions]
            page = self.page | {"notes": notes, "facts": facts}
            if kind.has_charts:
                page |= {"facts": headline, "curves": self.curves | audit.curves, "comparison": self._comparison()}
            metrics = audit.write(folder, metrics=figures, **page)

        lines = facts | self.lines | _estimates(audit, folder)
        lines[f"{audit.wording.entries.capitalize()} to re-check"] = (
            f"{metrics['flagged']:,} disputed, ranked in {folder / 'issues.csv'}"
        )
        if self.cleaned:
            lines["Cleaned dataset"] = self.cleaned
        lines |= {"Report": str(folder / "report.html"), "Model": str(folder / "model.ckpt")}
        verdict = " ".join([*audit.summary()[:3], "The report has the examples."])
        return Result(folder, audit, metrics, _summary(lines, [verdict, audit.caveat or "", *cautions]))

    def _name(self, method: str) -> str:
        return self.names.get(method, method)

    def _model_scores(self) -> dict[str, Score]:
        """By their names in ``metrics.json``, those of the method and its baselines on each part of the data."""
        baselines = {name: prefix for name, prefix in _BASELINES.items() if name in self.predictions}
        baselines.pop(self.method, None)
        scores = {}
        for part, rows in self.kind.data.scored_parts.items():
            for method, prefix in ({self.method: ""} | baselines).items():
                for metric, score in self.kind.scores(self.predictions[method][part], rows).items():
                    is_shown = score.caption and (method == self.method or score.shown_for_baselines)
                    caption = f"{_PARTS[part]} {score.caption}, {self._name(method)}" if is_shown else ""
                    scores[f"{prefix}{part}_{metric}"] = Score(score.value, caption)
        return scores

    def _flag_scores(self) -> dict[str, Score]:
        """The given labels and the flags, scored against any true labels."""
        if self.kind.data.source.true_labels is None:
            return {}
        known, wrong = self.kind.count_mistakes(self.audit)
        size = int(known.sum())
        caption = f"Wrong among {size:,} {self.audit.wording.labels} with a true label"
        f1 = _f1(self.audit.flagged[known > 0], wrong[known > 0] > 0)
        return {
            "true_noise_rate": Score(int(wrong.sum()) / max(size, 1), caption),
            "detection_f1": Score(f1, "F1 of the flags, against true labels"),
        }

    def _comparison(self) -> dict[str, Tensor] | None:
        """For the method and for early stopping, whether each scored row was predicted rightly."""
        if self.method == "early-stopping" or "early-stopping" not in self.predictions:
            return None
        parts = self.kind.data.scored_parts
        # Prefer the test rows: the held-out ones chose each model's epoch, and their wrong labels hide a difference.
        has_enough = "test" in parts and 2 * int(parts["test"].labelled.sum()) >= len(parts["validation"].labels)
        part = "test" if has_enough else "validation"
        # The test scores stand above, under the same names.
        which = " (noisy validation)" if part == "validation" and "test" in parts else ""
        return {
            self._name(method) + which: self.kind.hits(self.predictions[method][part], parts[part])
            for method in (self.method, "early-stopping")
        }


def _estimates(audit: Any, folder: Path) -> dict[str, str]:
    """By caption, the lines of the summary that come from the audit."""
    metrics, lines = audit.metrics(), {}
    if "true_accuracy" in metrics:
        value, low, high = map(percent, (audit.accuracy, *audit.accuracy_interval))
        lines["True accuracy, by held-out checks"] = f"{value} ({low} to {high})"
    if "annotators" in metrics:
        poor = f"{doubted:,} no better than guessing; " if (doubted := metrics["doubted_annotators"]) else ""
        details = f"{metrics['annotators']:,}; {poor}see {folder / 'reliability.csv'}"
        lines["Rules" if audit.rules else "Annotators"] = details
    lines |= audit.overview()
    if "missing_rate" in metrics and audit.num_verified:
        lines["Left unmarked, in those checked"] = percent(audit.missing_rate)
    return lines


def _summary(lines: dict[str, str], paragraphs: Iterable[str]) -> str:
    width = max(map(len, lines)) + 3
    table = "\n".join(f"{caption + ':':<{width}}{value}" for caption, value in lines.items())
    return "\n\n".join([table, *(textwrap.fill(text, 100) for text in paragraphs if text)])


def _f1(flagged: Tensor, wrong: Tensor) -> float:
    """From the counts, since torchmetrics would round it to single precision."""
    total = int(flagged.sum() + wrong.sum())
    return 2 * int((flagged & wrong).sum()) / total if total else 1.0
