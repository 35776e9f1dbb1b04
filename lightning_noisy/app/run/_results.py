"""What a run found, as files and as a summary."""

import json
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._files import write_text
from lightning_noisy.app.datasets import FileDataModule
from lightning_noisy.app.formats import listed
from lightning_noisy.app.run._by_class import rarest_class, scores_by_class
from lightning_noisy.app.run._fit import Fit
from lightning_noisy.app.run._folder import WORKERS_FILE
from lightning_noisy.app.run._reviewed import beside_true_labels
from lightning_noisy.audit import (
    CrowdAudit,
    LabelAudit,
    MultiLabelAudit,
    PositionAudit,
    how_bad,
    how_sure,
    what_next,
    with_accuracy,
    write_workers,
)

# The prefix in metrics.json of each baseline.
_BASELINES = {"frozen": "frozen_", "fine-tuned": "fine_tuned_", "ce": "baseline_", "early-stopping": "early_stopping_"}
NAMES = {"auto": "robust training", "ce": "ordinary training", "early-stopping": "ordinary training stopped early"}
NAMES |= {"frozen": "frozen features", "fine-tuned": "robust fine-tuning"}
_CAPTIONS = {"f1": "micro-F1"}
_CONSISTENCY = "This is an estimate from consistency alone: a mistake that most labellers share does not show in it."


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
    audit: LabelAudit | MultiLabelAudit | PositionAudit = field(repr=False)
    metrics: dict[str, float]
    summary: str = field(repr=False)


class Findings:
    """Collects a run's audit, its curves, and each method's predictions."""

    def __init__(self, data: FileDataModule, method: str, audit: LabelAudit | MultiLabelAudit) -> None:
        self.data, self.source, self.method, self.audit = data, data.source, method, audit
        #: Logits, by method and by part of the data.
        self.predictions: dict[str, dict[str, Any]] = {}
        #: More for the summary and the report, by caption.
        self.lines: dict[str, str] = {}
        #: More for metrics.json.
        self.figures: dict[str, float] = {}
        self.names = dict(NAMES)
        self.curves: dict[str, list[float]] = {}

    def add_curve(self, name: str, fit: Fit) -> None:
        # Not the loss: against noisy labels, that of a good and confident model only grows.
        self.curves[f"{self.names.get(name, name)}, validation accuracy"] = list(fit.best_epoch.accuracies)

    def write(self, folder: Path, keep: bool = False) -> Result:
        """Write issues.csv, report.html and metrics.json, or ``keep`` them if all are there."""
        audit, scores = beside_true_labels(self._with_accuracy(), self.source.true_labels), self._scores()
        facts = {caption: f"{value:.1%}" for caption, value in scores.values() if caption}
        metrics = {"estimated_noise_rate": audit.noise_rate, "flagged": int(audit.flagged.sum())}
        metrics |= {name: value for name, (_, value) in scores.items()} | self.figures
        headline = {caption: value for caption, value in facts.items() if not caption.startswith("Noisy validation")}
        notes = [*self.data.description.splitlines(), *(f"{caption}: {text}." for caption, text in self.lines.items())]
        page: dict[str, Any] = {"facts": facts, "notes": notes, "show": self._show}
        noise, words, measured = f"{audit.noise_rate:.1%}", [_CONSISTENCY, audit.caveat], {}
        if isinstance(audit, LabelAudit):
            page |= {"facts": headline, "curves": {**self.curves, **audit._curves}, "comparison": self._comparison()}
            noise += f" ({audit.noise_interval[0]:.0%} to {audit.noise_interval[1]:.0%})"
            words[0] = " ".join([how_bad(audit), how_sure(audit), what_next(audit)[0], "The report has the examples."])
            metrics |= _checked_metrics(audit, self.audit.noise_rate)
            if (span := audit.accuracy_interval) is not None:
                measured["True accuracy, by held-out checks"] = f"{audit.accuracy:.1%} ({span[0]:.0%} to {span[1]:.0%})"
        if isinstance(audit, CrowdAudit):
            metrics |= write_workers(folder / WORKERS_FILE, audit)
            workers, doubted = audit.workers, metrics["doubted_annotators"]
            poor = f"{doubted:,} no better than guessing; " * bool(doubted)
            measured["Rules" if audit.rules else "Annotators"] = f"{len(workers):,}; {poor}see {folder / WORKERS_FILE}"
        if keep and all((folder / name).exists() for name in ("issues.csv", "report.html", "metrics.json")):
            metrics = json.loads((folder / "metrics.json").read_text(encoding="utf-8"))
        else:
            audit.to_csv(folder / "issues.csv")
            audit.to_html(folder / "report.html", title=f"Label audit: {Path(self.data.path).name}", **page)
            write_text(folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")
        lines = {
            **(headline if self.source.test else facts),
            **measured,
            **self.lines,
            "Estimated wrong labels": noise,
            "Labels to re-check": f"{metrics['flagged']:,}, ranked in {folder / 'issues.csv'}",
        }
        return Result(folder, audit, metrics, summarise(folder, lines, words))

    def _predicted(self, method: str, part: str) -> Tensor:
        return self.data.task.predict(self.predictions[method][part])[0]

    def _prefixes(self) -> dict[str, str]:
        """In metrics.json, of the method and each baseline."""
        baselines = (name for name in _BASELINES if name in self.predictions and name != self.method)
        return {self.method: ""} | {name: _BASELINES[name] for name in baselines}

    def _scores(self) -> dict[str, tuple[str, float]]:
        """By its name in metrics.json, each figure's value, and its caption if it is shown."""
        source, scores, methods = self.source, {}, self._prefixes()
        rarest = rarest_class(source.train.labels)
        parts = [("validation", "Noisy validation", self.data._validation_rows)]
        parts += [("test", "Test", source.test)] if source.test else []
        for part, title, rows in parts:
            for method, prefix in methods.items():
                # A class that training never saw counts as a miss.
                figures = self.data.task.summarise(self._predicted(method, part), rows.labels)
                for place, (metric, value) in enumerate(figures.items()):
                    caption = (
                        "" if place else f"{title} {_CAPTIONS.get(metric, metric)}, {self.names.get(method, method)}"
                    )
                    scores[f"{prefix}{part}_{metric}"] = (caption, value)
                if rarest is not None:
                    probs, name = self.predictions[method][part].softmax(1), listed([source.class_names[rarest]])
                    for metric, (words, value) in scores_by_class(probs, rows.labels, rarest, name).items():
                        is_shown = not prefix or metric == "balanced_accuracy"
                        scores[f"{prefix}{part}_{metric}"] = (
                            f"{title} {words}, {self.names.get(method, method)}" * is_shown,
                            value,
                        )
        if (truth := source.true_labels) is not None:
            known = (truth != NO_LABEL) & (self.audit.labels != NO_LABEL)
            wrong, flagged = (truth != self.audit.labels)[known], self.audit.flagged[known]
            share = int(wrong.sum()) / max(len(wrong), 1)
            scores["true_noise_rate"] = (f"Wrong among {len(wrong):,} labels with a true one", share)
            scores["detection_f1"] = ("F1 of the flags, against true labels", flag_f1(flagged, wrong))
        return scores

    def _comparison(self) -> dict[str, Tensor] | None:
        if self.method == "early-stopping" or "early-stopping" not in self.predictions:
            return None
        part, labels, test = "validation", self.data._validation_rows.labels, self.source.test
        # The held-out rows chose each model's epoch, and their wrong labels hide a difference.
        if test is not None and 2 * int((test.labels != NO_LABEL).sum()) >= len(labels):
            part, labels = "test", test.labels
        right = {name: self._predicted(name, part) == labels for name in (self.method, "early-stopping")}
        return {self.names.get(name, name): own[labels != NO_LABEL] for name, own in right.items()}

    def _with_accuracy(self) -> Any:
        if not isinstance(self.audit, LabelAudit) or self.source.validation is not None:
            return self.audit
        # As given, since a corrected label would be a guess that has seen the answer.
        given = replace(self.audit, labels=self.data._as_given.labels)
        audit = with_accuracy(given, self.data.split[1], self._predicted(self.method, "validation"))
        return replace(audit, labels=self.audit.labels)

    def _show(self, row: int) -> Any:
        try:
            return self.source.show(row) if self.source.show else self.source.values(row)
        except OSError:
            return "(The picture can no longer be read.)"


def summarise(folder: Path, lines: dict[str, str], paragraphs: Iterable[str | None]) -> str:
    """What the command prints at the end."""
    lines = lines | {"Report": str(folder / "report.html"), "Model": str(folder / "model.ckpt")}
    width = max(map(len, lines)) + 3
    table = "\n".join(f"{caption + ':':<{width}}{value}" for caption, value in lines.items())
    return "\n\n".join([table, *(textwrap.fill(text, 100) for text in paragraphs if text)])


def _checked_metrics(audit: LabelAudit, unaided: float) -> dict[str, float]:
    metrics = {"consistency_noise_rate": unaided} if audit._counted else {}
    if audit._corrected:
        metrics["corrected"] = audit._corrected
    if audit.num_verified:
        metrics |= {"verified": audit.num_verified, **interval_ends("estimated_noise_rate", audit.noise_interval)}
    measures = (
        ("flag_precision", audit.precision, audit.precision_interval),
        ("true_accuracy", audit.accuracy, audit.accuracy_interval),
    )
    for name, value, interval in measures:
        if value is not None and interval is not None:
            metrics |= {name: value, **interval_ends(name, interval)}
    return metrics


def flag_f1(flagged: Tensor, wrong: Tensor) -> float:
    """From the counts, since torchmetrics would round it to single precision."""
    total = int(flagged.sum() + wrong.sum())
    return 2 * int((flagged & wrong).sum()) / total if total else 1.0


def interval_ends(name: str, interval: tuple[float, float]) -> dict[str, float]:
    return {f"{name}_low": interval[0], f"{name}_high": interval[1]}
