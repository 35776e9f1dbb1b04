"""What a run on tagged sentences or masks found, as files and as a summary."""

import json
from pathlib import Path
from typing import Any

import torch

from lightning_noisy._checks import NO_LABEL
from lightning_noisy._files import write_text
from lightning_noisy.app.datasets import CAPTIONS, MASKS, score
from lightning_noisy.app.formats import open_picture
from lightning_noisy.app.run._results import NAMES, Findings, Result, flag_f1, interval_ends, summarise

_NOISY_VALIDATION = (
    "The validation labels are as noisy as the rest, and favour a model that copies their mistakes. To compare the "
    "methods, add a test split with true labels."
)
_NOT_COUNTED = "Only --method auto counts the noise in verified examples. Here their true labels were trained on."


class PositionFindings(Findings):
    data: Any
    source: Any
    audit: Any

    def write(self, folder: Path, keep: bool = False) -> Result:
        audit, source, review = self.audit, self.source, self.data._review
        examples, positions = ("Pictures", "pixels") if source.kind == MASKS else ("Sentences", "tags")
        scores = self._scores() | self._against_truth(positions)
        metrics = {"estimated_noise_rate": audit.noise_rate, "flagged": int(audit.flagged.sum())}
        metrics |= {name: value for name, (_, value) in scores.items()}
        if audit.num_verified:
            metrics |= {"verified": audit.num_verified, **interval_ends("estimated_noise_rate", audit.noise_interval)}
        if corrected := sum(map(review.is_changed, review.decided)):
            metrics["corrected"] = corrected
        hidden = ("Noisy validation",) if source.parts["test"] else ()
        facts = {caption: f"{value:.1%}" for caption, value in scores.values() if not caption.startswith(hidden)}
        lines = facts | {
            f"Estimated wrong {positions}": "{:.1%} ({:.1%} to {:.1%})".format(audit.noise_rate, *audit.noise_interval)
        }
        if audit.missing_rate is not None:
            metrics["missing_rate"] = audit.missing_rate
            lines["Estimated share left unmarked"] = f"{audit.missing_rate:.0%}"
        lines[f"{examples} to re-check"] = f"{metrics['flagged']:,}, ranked in {folder / 'issues.csv'}"
        words = [_NOISY_VALIDATION * (not source.parts["test"] and len(self.predictions) > 1)]
        words.append(_NOT_COUNTED * bool(review.verified and self.method != "auto"))
        notes = [*self.data.description.splitlines(), *filter(None, words)]
        audit.to_csv(folder / "issues.csv")
        title = f"Label audit: {Path(self.data.path).name}"
        audit.to_html(folder / "report.html", show=self._show, title=title, facts=facts, notes=notes)
        write_text(folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")
        caveat = (audit.caveat or "").replace("pass them as verified=", "pass them as --verified")
        return Result(folder, audit, metrics, summarise(folder, lines, [caveat, *words]))

    def _scores(self) -> dict[str, tuple[str, float]]:
        data, source, scores = self.data, self.source, {}
        names, metric = source.class_names + source.unseen_names, data.metric
        parts = {"validation": ("Noisy validation", data._validation_rows), "test": ("Test", source.parts["test"])}
        for part, (title, rows) in parts.items():
            labels = [source.labels[row] for row in rows]
            for method, prefix in self._prefixes().items() if rows else ():
                value = score(metric, self.predictions[method][part], labels, names, data.background)
                scores[f"{prefix}{part}_{metric}"] = f"{title} {CAPTIONS[metric]}, {NAMES.get(method, method)}", value
        return scores

    def _against_truth(self, positions: str) -> dict[str, tuple[str, float]]:
        """The given labels and the flags, where there are true labels and no file has decided."""
        source, decided = self.source, self.data._review.decided
        truth = {row: own for row, own in source.truths.get("true-label", {}).items() if row not in decided}
        if not truth:
            return {}
        known = {row: (own != NO_LABEL) & (source.labels[row] != NO_LABEL) for row, own in truth.items()}
        wrong = torch.stack([(own != source.labels[row])[known[row]].sum() for row, own in truth.items()])
        size, flagged = sum(int(own.sum()) for own in known.values()), self.audit.flagged[list(truth)]
        return {
            "true_noise_rate": (f"Wrong among {size:,} {positions} with a true label", int(wrong.sum()) / max(size, 1)),
            "detection_f1": ("F1 of the flags, against true labels", flag_f1(flagged, wrong > 0)),
        }

    def _show(self, row: int) -> Any:
        item = self.source.items[row]
        try:
            return open_picture(item, 384) if self.source.kind == MASKS else item
        except OSError:
            return None
