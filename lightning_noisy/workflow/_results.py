"""What a run found, as files and as a summary."""

import json
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._files import write_text
from lightning_noisy.audit import LabelAudit, MultiLabelAudit
from lightning_noisy.data import FileDataModule
from lightning_noisy.workflow._fit import Fit, validation_rows

# The prefix in metrics.json, and the caption, of each baseline.
_BASELINES = {
    "ce": ("baseline_", "plain cross-entropy"),
    "early-stopping": ("early_stopping_", "cross-entropy stopped early"),
}
_CAPTIONS = {"f1": "micro-F1"}
_LOOKS_CLEAN = (
    "A low estimate means that the labels are consistent, not that they are right. Mistakes made by a rule, or "
    "shared by most labellers, can only be found by checking a random sample."
)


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
    audit: LabelAudit | MultiLabelAudit = field(repr=False)
    metrics: dict[str, float]
    summary: str = field(repr=False)


class Findings:
    """Collects a run's audit, its curves, and each method's predictions."""

    def __init__(self, data: FileDataModule, method: str, audit: LabelAudit | MultiLabelAudit) -> None:
        self.data, self.source, self.method, self.audit = data, data._source, method, audit
        self.predictions: dict[str, dict[str, Tensor]] = {}
        self._curves: dict[str, list[float]] = {}

    def add_curve(self, name: str, fit: Fit) -> None:
        # Not the loss: against noisy labels, that of a good and confident model only grows.
        self._curves[f"{name}, validation accuracy"] = list(fit.best_epoch.accuracies)

    def write(self, folder: Path, keep: bool = False) -> Result:
        """Write issues.csv, report.html and metrics.json, or ``keep`` them if all are there."""
        audit, scores = self.audit, self._scores()
        facts = {caption: f"{value:.1%}" for caption, value in scores.values() if caption}
        metrics = {"estimated_noise_rate": audit.noise_rate, "flagged": int(audit.flagged.sum())}
        metrics |= {name: value for name, (_, value) in scores.items()}
        headline = {caption: value for caption, value in facts.items() if not caption.startswith("Noisy validation")}
        page: dict[str, Any] = {"facts": facts, "notes": self.data.description.splitlines(), "show": self._show}
        noise, caveats = f"{audit.noise_rate:.1%}", [_LOOKS_CLEAN if audit.noise_rate < 0.05 else None]
        if isinstance(audit, LabelAudit):
            page |= {"facts": headline, "curves": {**self._curves, **audit._curves}, "comparison": self._comparison()}
            noise += f" ({audit.noise_interval[0]:.0%} to {audit.noise_interval[1]:.0%})"
            caveats.insert(0, audit.caveat)
        if keep and all((folder / name).exists() for name in ("issues.csv", "report.html", "metrics.json")):
            metrics = json.loads((folder / "metrics.json").read_text(encoding="utf-8"))
        else:
            audit.to_csv(folder / "issues.csv")
            audit.to_html(folder / "report.html", title=f"Label audit: {Path(self.data.path).name}", **page)
            write_text(folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")
        lines = {
            **(headline if self.source.test else facts),
            "Estimated wrong labels": noise,
            "Labels to re-check": f"{metrics['flagged']:,}, ranked in {folder / 'issues.csv'}",
            "Report": str(folder / "report.html"),
            "Model": str(folder / "model.ckpt"),
        }
        width = max(map(len, lines)) + 3
        summary = "\n".join(f"{caption + ':':<{width}}{value}" for caption, value in lines.items())
        paragraphs = [summary, *(textwrap.fill(caveat, 100) for caveat in caveats if caveat)]
        return Result(folder, audit, metrics, "\n\n".join(paragraphs))

    def _scores(self) -> dict[str, tuple[str, float]]:
        """By its name in metrics.json, each figure's value, and its caption if it is shown."""
        source, scores = self.source, {}
        baselines = (name for name in _BASELINES if name in self.predictions and name != self.method)
        methods = {self.method: ("", self.method)} | {name: _BASELINES[name] for name in baselines}
        parts = [("validation", "Noisy validation", validation_rows(self.data))]
        parts += [("test", "Test", source.test)] if source.test else []
        for part, title, rows in parts:
            for method, (prefix, name) in methods.items():
                # A class that training never saw counts as a miss.
                figures = self.data.task.summarise(self.predictions[method][part], rows.labels)
                for place, (metric, value) in enumerate(figures.items()):
                    caption = "" if place else f"{title} {_CAPTIONS.get(metric, metric)}, {name}"
                    scores[f"{prefix}{part}_{metric}"] = (caption, value)
        if (truth := source.true_labels) is not None:
            known = (truth != NO_LABEL) & (self.audit.labels != NO_LABEL)
            wrong, flagged = (truth != self.audit.labels)[known], self.audit.flagged[known]
            # From the counts, since torchmetrics would round it to single precision.
            total = int(flagged.sum() + wrong.sum())
            f1 = 2 * int((flagged & wrong).sum()) / total if total else 1.0
            share = int(wrong.sum()) / max(len(wrong), 1)
            scores["true_noise_rate"] = (f"Wrong among {len(wrong):,} labels with a true one", share)
            scores["detection_f1"] = ("F1 of the flags, against true labels", f1)
        return scores

    def _comparison(self) -> dict[str, Tensor] | None:
        if self.method == "early-stopping" or "early-stopping" not in self.predictions:
            return None
        labels = validation_rows(self.data).labels
        names = {self.method: self.method, "early-stopping": _BASELINES["early-stopping"][1]}
        return {name: self.predictions[method]["validation"] == labels for method, name in names.items()}

    def _show(self, row: int) -> Any:
        try:
            return self.source.show(row) if self.source.show else self.source.train.inputs[row]
        except OSError:
            return "(The picture can no longer be read.)"
