"""Fits whose checkpoints are stored, each taken within an epoch while the method is at work.

Run this file to store the cases that have no checkpoint yet, with the results of resuming them. After a change of
format, also name the cases whose state it changed: ``python tests/stored_fits.py robust crowd``.
"""

import contextlib
import logging
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_noisy as ln
from lightning_noisy._migrations import STATE_FORMAT
from lightning_noisy.app.cli import main
from lightning_noisy.losses import GCELoss
from lightning_noisy.testing import Subject
from lightning_noisy.testing._problems import Problem, TokenProblem
from lightning_noisy.testing._resume import _SeedEachEpoch

STORED = Path(__file__).parent / "stored"
CHECKPOINTS = sorted(STORED.glob("*/active/*.ckpt"))
SMALL = Problem(size=96, num_classes=3, batch_size=16, dtype=torch.float64)
LARGER = Problem(size=480, num_classes=3, batch_size=16, dtype=torch.float64)
TRUE_LABELS = SMALL.draw(96, 1)[2]
TRUE_TAGS = {row: TokenProblem(**vars(SMALL)).draw(96, 1)[2][row] for row in (1, 2, 4, 5)}
T = [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.2, 0.2, 0.6]]
# The settings of the first release.
REWEIGHTED = {"correction": "reweighting", "sharpening": 1}


@dataclass
class Case:
    method: type
    arguments: dict = field(default_factory=dict)
    stop: int = 6
    epochs: int = 10
    problem: Problem = field(default_factory=lambda: SMALL)
    hidden: int = 6
    audited: bool = False
    labels: str = "examples"
    #: Whether it trains by one of our own recipes or estimates, which a later release may improve. If not, a paper
    #: defines the weights that it reaches.
    automatic: bool = False

    def build(self):
        return Subject(self.method, self.arguments, hidden=self.hidden, labels=self.labels).build(self.problem)

    def run(self, *callbacks, **options):
        audits = [ln.LabelAuditCallback()] * self.audited
        return self.build().run([_SeedEachEpoch(), *callbacks, *audits], max_epochs=self.epochs, **options)


def results_of(fit):
    """Everything that a fit leaves, by name."""
    results = dict(fit.module.state_dict()) | {f"log/{k}": v for k, v in fit.trainer.callback_metrics.items()}
    for callback in fit.trainer.callbacks:
        if isinstance(callback, ln.LabelAuditCallback):
            audit = callback.result
            results |= {"audit/scores": audit.scores, "audit/noise_rate": torch.tensor(audit.noise_rate)}
    return results


def answers_of(audit):
    """What a finished audit tells its user, as tensors and builtins."""
    fields = ("scores", "flagged", "ranking", "noise_rate", "noise_interval", "caveat")
    return {name: getattr(audit, name) for name in fields} | {"table": audit.to_frame().to_dict("list")}


CASES = {
    "robust": Case(ln.RobustTrainingCallback, problem=LARGER, stop=18, epochs=22, audited=True, automatic=True),
    "crowd": Case(ln.CrowdCallback, stop=3, audited=True, automatic=True),
    "audit": Case(ln.LabelAuditCallback, stop=3),
    "robust-loss": Case(ln.RobustLossCallback, {"loss": GCELoss(), "warmup_epochs": 2}),
    "elr": Case(ln.ELRCallback),
    "elr-top": Case(ln.ELRCallback, {"top_classes": 2}),
    "joint-optimization": Case(ln.JointOptimizationCallback, {"history": 3}, stop=4),
    "selfie": Case(ln.SELFIECallback, {"restarts": 1, "warmup_epochs": 3}, stop=4, epochs=12, automatic=True),
    "selfie-restarted": Case(
        ln.SELFIECallback, {"restarts": 1, "warmup_epochs": 3}, stop=10, epochs=12, automatic=True
    ),
    "pes-frozen": Case(ln.PESCallback, {"epochs": [3, 2]}, stop=3),
    "pes": Case(ln.PESCallback, {"true_labels": TRUE_LABELS}),
    "self-paced": Case(ln.SelfPacedCallback, stop=3, automatic=True),
    "self-paced-geometric": Case(ln.SelfPacedCallback, {"pacing": "geometric", "noise_rate": 0.4}),
    "forward": Case(ln.LossCorrectionCallback),
    "backward-given": Case(ln.LossCorrectionCallback, {"transition": T, "correction": "backward"}),
    "dual-t": Case(ln.DualTCallback),
    "classifier": Case(ln.NoisyClassifier, {"loss": GCELoss()}),
    "decoupling": Case(ln.DecouplingModule),
    "co-teaching": Case(ln.CoTeachingModule, {"true_labels": TRUE_LABELS}, audited=True, automatic=True),
    "co-teaching-plus": Case(ln.CoTeachingPlusModule, {"noise_rate": 0.4}),
    "jocor": Case(ln.JoCoRModule, automatic=True),
    "co-teaching-given": Case(ln.CoTeachingModule, {"noise_rate": 0.4}),
    "jocor-given": Case(ln.JoCoRModule, {"noise_rate": 0.4}),
    "selfie-given": Case(ln.SELFIECallback, {"noise_rate": 0.4, "restarts": 1, "warmup_epochs": 3}, stop=4, epochs=12),
    "self-paced-given": Case(ln.SelfPacedCallback, {"noise_rate": 0.4}, stop=3),
    "binary-given": Case(ln.BinaryNoisyClassifier, {"positive_rate": 0.4, "negative_rate": 0.2}),
    "multi-label-given": Case(ln.MultiLabelNoisyClassifier, {"positive_rate": 0.4, "negative_rate": 0.2}),
    "mentornet": Case(ln.MentorNetModule),
    "mentornet-spade": Case(ln.MentorNetModule, {"curriculum": "spade"}),
    "mentornet-data-driven": Case(ln.MentorNetModule, {"trusted_labels": TRUE_LABELS, "refit_epochs": [7]}),
    "pes-semi": Case(ln.PESSemiModule),
    "dividemix": Case(ln.DivideMixModule, {"loss_history": 2, "distrust_disputed": False}, stop=4),
    "dividemix-disputed": Case(ln.DivideMixModule, {"distrust_disputed": True}, stop=4, automatic=True),
    "elr-plus": Case(ln.ELRPlusModule, {"ramp_strength": True}, stop=3),
    "t-revision": Case(ln.TRevisionModule, REWEIGHTED, stop=7),
    "t-revision-reweighting": Case(ln.TRevisionModule, REWEIGHTED, stop=4),
    "ptd": Case(ln.PTDModule, {"parts": 3, **REWEIGHTED}, stop=4),
    "t-revision-forward": Case(ln.TRevisionModule, stop=7, automatic=True),
    "ptd-forward": Case(ln.PTDModule, {"parts": 3}, stop=7, automatic=True),
    "sop": Case(ln.SOPCallback, {"consistency": 0.9, "balance": 0.1, "warm_up": False}),
    "sop-warming-up": Case(ln.SOPCallback, stop=1, automatic=True),
    "promix": Case(ln.ProMixModule, stop=4),
    "fine-tuning": Case(ln.FineTuningModule, stop=1, epochs=4, automatic=True),
    "volminnet": Case(ln.VolMinNetModule),
    "binary": Case(ln.BinaryNoisyClassifier, problem=LARGER, stop=3, epochs=8, audited=True, automatic=True),
    "positive-unlabelled": Case(
        ln.BinaryNoisyClassifier, {"noise": "positive-unlabelled", "class_prior": 0.6, "separate_sets": True}
    ),
    "multi-label": Case(ln.MultiLabelNoisyClassifier, problem=LARGER, stop=3, epochs=8, audited=True, automatic=True),
    "tokens-robust": Case(
        ln.RobustTrainingCallback, {"verified": TRUE_TAGS}, audited=True, labels="tokens", automatic=True
    ),
    "pixels-co-teaching": Case(ln.CoTeachingModule, audited=True, labels="pixels", automatic=True),
    "pixels-forward": Case(ln.LossCorrectionCallback, labels="pixels", automatic=True),
}
#: A case for each kind of audit, whose checkpoint at the end of the fit is stored too, and the callback that reads it.
FINISHED = {
    "audit": ln.LabelAuditCallback,
    "multi-label": ln.LabelAuditCallback,
    "tokens-robust": ln.LabelAuditCallback,
    "pixels-co-teaching": ln.LabelAuditCallback,
    "crowd": lambda: CASES["crowd"].build().method,
}
#: The commands of the stored run folders, each of which was interrupted after three epochs.
RUNS = {
    "reviewed": ["run", "classes.csv", "--out", "reviewed", "--epochs", "6", "--corrections", "corrections.csv"],
    "tags": ["run", "tags.csv", "--out", "tags", "--epochs", "6"],
}


def name_of(path):
    return f"{path.parts[-3]}-{path.stem}"


class SaveWithinEpoch(Callback):
    def __init__(self, path, epoch):
        self.path, self.epoch = path, epoch

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (self.epoch, 2):
            trainer.save_checkpoint(self.path)


def store_fits(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (path := folder / f"{name}.ckpt").exists():
            CASES[name].run(SaveWithinEpoch(path, CASES[name].stop))
            torch.save(results_of(CASES[name].run(resume=path)), path.with_suffix(".pt"))


def store_audits(folder):
    """Each checkpoint, and beside it what the audit said when the fit ended."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, reader in FINISHED.items():
        if not (path := folder / f"{name}.ckpt").exists():
            trainer = CASES[name].run().trainer
            trainer.save_checkpoint(path)
            (callback,) = (callback for callback in trainer.callbacks if callback.state_key == reader().state_key)
            torch.save(answers_of(callback.result), path.with_suffix(".pt"))


def write_tables():
    inputs, labels, truth = Problem(num_classes=3, noise_rate=0.3).draw(120, 1)
    table = pd.DataFrame(inputs[:, :3].double().numpy().round(2), columns=["a", "b", "c"])
    names = ["ash", "beech", "cedar"]
    table.assign(label=[names[label] for label in labels]).to_csv("classes.csv", index=False)
    tags = [";".join(sorted({names[first], names[second]})) for first, second in zip(labels, truth, strict=True)]
    table.assign(label=tags).to_csv("tags.csv", index=False)
    given, right = ([names[label] for label in column[:12]] for column in (labels, truth))
    decisions = {"index": range(12), "id": range(12), "given_label": given, "decision": "change", "label": right}
    pd.DataFrame(decisions).to_csv("corrections.csv", index=False)


def store_runs(folder):
    """Each run as it stood when interrupted, and under ``finished`` what resuming it wrote."""

    def interrupt(self, trainer, module):
        if trainer.current_epoch == 3:
            raise InterruptedError

    # A run records where it was made, which should not be anyone's checkout.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_tables()
        for command in RUNS.values():
            with mock.patch.object(ModelCheckpoint, "on_train_epoch_start", interrupt), contextlib.suppress(SystemExit):
                main(command)
        shutil.copytree(scratch, folder)
        for name, command in RUNS.items():
            main(command)
            (folder / "finished" / name).mkdir(parents=True)
            for file in ("issues.csv", "metrics.json"):
                shutil.copy(Path(name, file), folder / "finished" / name)


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    version = STORED.resolve() / str(STATE_FORMAT)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        new_cases = CASES.keys() - {path.stem for path in CHECKPOINTS}
        store_fits(version / "active", sorted({*new_cases, *sys.argv[1:]}))
        store_audits(version / "finished")
    if not (version / "interrupted").exists():
        store_runs(version / "interrupted")
