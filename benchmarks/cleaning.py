"""Training on a cleaned dataset, against training on the original.

OMP_NUM_THREADS=1 python benchmarks/cleaning.py DATA [classes] [hard] [crowds] [tags]
"""

import argparse
import logging
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lower_bound
import numpy as np
import sources
import torch
import torch.nn.functional as F
from architectures import mlp
from crowd_data import load_crowd
from lightning.pytorch import LightningModule, Trainer
from markdown_tables import cell, table
from protocol import QUIET, Rows
from results_file import read_saved, save
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy.audit import changes_of
from lightning_noisy.noise import corrupt_multilabel
from lightning_noisy.posterior import chance_wrong

RESULTS = Path(__file__).with_suffix(".json")
NOISY = [
    *("news crowd", "cifar worst", "cifar random1", "cifar aggregate", "labelme one", "labelme majority"),
    *("music one", "music majority", "banking llm", "fashion-h one"),
    *(f"{name} rules" for name in ("hausa", "trec", "youtube", "semeval", "jira")),
]
CLEAN = [f"{name} true" for name in dict.fromkeys(case.split()[0] for case in NOISY)]
# Every third class keeps a twentieth of its rows.
RARE = [f"{case} rare" for case in ("cifar random1", "fashion-h one", "cifar true", "banking true", "news true")]
CROWDS = ["labelme", "music", "cifar", "youtube", "semeval"]
TAGS = [f"{name} {noise}" for name in ("scene", "yeast", "emotions") for noise in ("planted", "true")]
# Clean labels that a model can hardly predict.
HARD = ["overlapping", "product", "checkerboard", "unrelated", "rare", "german", "diabetes", "music"]
# The policy was chosen on seeds up to 102.
SEEDS = (200, 201, 202)
ROWS, TEST_ROWS, HIDDEN, EPOCHS, STEPS = 3000, 4000, 96, 16, 24
Figures = dict[str, list[float]]


class Plain(LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 3e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs or 1)]


def audited_fit(module: LightningModule, x: Tensor, labels: Tensor, epochs: int) -> Any:
    audit = ln.LabelAuditCallback()
    trainer = Trainer(max_epochs=epochs, callbacks=[audit], accelerator="cpu", **QUIET)
    trainer.fit(module, DataLoader(Rows(x, labels), -(-len(x) // STEPS), shuffle=True, collate_fn=tuple))
    return audit.result


def train_each(
    x: Tensor, versions: dict[str, Tensor], truth: Tensor, x_test: Tensor, y_test: Tensor, seed: int
) -> Figures:
    """An MLP for each version of the labels, all from the same weights and on the same batches.

    Returns, in percent, the share of wrong labels left and the test accuracy (for tags, micro-F1) of the last epoch
    and of the best.
    """
    labels, count = torch.stack(list(versions.values())), len(versions)
    torch.manual_seed(seed)
    first, _, second = mlp([x.shape[1], HIDDEN, truth.shape[1] if truth.ndim == 2 else int(y_test.max()) + 1])
    weights = [first.weight.T.repeat(1, count), first.bias.repeat(count)]
    weights += [second.weight.T.repeat(count, 1, 1), second.bias.repeat(count, 1, 1)]
    weights = [weight.detach().requires_grad_() for weight in weights]

    def forward(inputs: Tensor) -> Tensor:
        hidden = torch.addmm(weights[1], inputs, weights[0]).relu().view(len(inputs), count, HIDDEN)
        return torch.baddbmm(weights[3], hidden.transpose(0, 1), weights[2])

    optimizer, scores = torch.optim.Adam(weights, 2e-3, fused=True), []
    for epoch in range(1, EPOCHS + 1):
        for rows in torch.randperm(len(x)).chunk(STEPS):
            logits, targets = forward(x[rows]), labels[:, rows]
            if truth.ndim == 2:
                loss = F.binary_cross_entropy_with_logits(logits, targets.float(), targets >= 0, reduction="sum")
            else:
                loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
            optimizer.zero_grad()
            (loss / len(rows)).backward()
            optimizer.step()
        if epoch in (3, 4, 5, 7, 10, EPOCHS):
            with torch.no_grad():
                logits = forward(x_test)
            if truth.ndim == 2:
                scores.append(2 * ((logits > 0) * y_test).sum((1, 2)) / ((logits > 0).sum((1, 2)) + y_test.sum()))
            else:
                scores.append((logits.argmax(2) == y_test).float().mean(1))
    wrong = ((labels != truth) & (labels >= 0)).flatten(1).sum(1) / (labels >= 0).flatten(1).sum(1)
    figures = 100 * torch.stack([wrong, scores[-1], torch.stack(scores).amax(0)], 1)
    return dict(zip(versions, figures.tolist(), strict=True))


def drawn(source: sources.Source, case: str, seed: int) -> tuple[Tensor, ...]:
    """The inputs, given labels and true labels of some training rows, and some test rows with their labels."""
    _, labels, *rare = case.split()
    torch.manual_seed(seed)
    rows, test = torch.randperm(len(source.x))[:ROWS], torch.randperm(len(source.x_test))[:TEST_ROWS]
    if rare:
        rows = rows[(source.labels["true"][rows] % 3 != 1) | (torch.rand(len(rows)) < 0.05)]
    given, truth = (source.labels[name][rows].long() for name in (labels, "true"))
    return source.x[rows].float(), given, truth, source.x_test[test].float(), source.y_test[test]


def cleaned(audit: Any, policy: str = "auto") -> Tensor:
    return changes_of(audit, policy).cleaned


def classes(folder: Path, case: str, seed: int) -> Figures:
    source = sources.table(case.split()[0], folder)
    x, given, truth, *test = drawn(source, case, seed)
    audit = ln.find_label_issues(given, features=x)
    versions = {"given": given} | {policy: cleaned(audit, policy) for policy in ("auto", "relabel", "drop")}
    versions["sure"] = audit.suggested.where(chance_wrong(audit.scores) > 0.95, versions["auto"])
    if seed == SEEDS[0]:
        versions["fit"] = cleaned(audited_fit(Plain(mlp([x.shape[1], HIDDEN, source.num_classes])), x, given, 10))
        verified = {row: truth[row] for row in audit.sample(100, seed)}
        versions["checked"] = cleaned(ln.find_label_issues(given, features=x, verified=verified))
    return train_each(x, versions, truth, *test, seed)


def hard(folder: Path, case: str, seed: int) -> Figures:
    """The share of the labels that is changed, for each way to audit them."""
    x, labels, _ = lower_bound.load(case, folder, seed)
    audits = {title: lower_bound.audit_by(way, x, labels, seed) for way, title in lower_bound.WAYS.items()}
    for title, model in (("Naive Bayes", GaussianNB()), ("One tree", DecisionTreeClassifier(random_state=seed))):
        audits[title] = ln.find_label_issues(labels, cross_val_predict(model, x, labels, method="predict_proba"))
    verified = {row: labels[row] for row in audits["`features`"].sample(10, seed)}
    audits["10 checks"] = ln.find_label_issues(labels, features=(x - x.mean(0)) / (x.std(0) + 1e-6), verified=verified)
    return {title: [100 * float((cleaned(audit) != audit.labels).float().mean())] for title, audit in audits.items()}


def crowds(folder: Path, case: str, seed: int) -> Figures:
    data = load_crowd(case, folder)
    assert data.x is not None and data.x_test is not None and data.y_test is not None
    rows = torch.randperm(len(data.x), generator=torch.Generator().manual_seed(seed))[:ROWS]
    tasks = data.answers.task.map(dict(zip(rows.tolist(), range(len(rows)), strict=True))).dropna().astype(int)
    answers, x = data.answers.loc[tasks.index].assign(task=tasks), data.x[rows].float()
    audit = ln.aggregate_labels(answers, features=x, rules=case in ("youtube", "semeval"))
    test = data.x_test[:TEST_ROWS].float(), data.y_test[:TEST_ROWS]
    return train_each(x, {"given": audit.labels, "auto": cleaned(audit)}, data.true[rows], *test, seed)


def tags(folder: Path, case: str, seed: int) -> Figures:
    name, noise = case.split()
    with np.load(folder / f"multilabel_{name}.npz") as data:
        x, truth, x_test, y_test = (torch.from_numpy(data[key]) for key in ("x_train", "y_train", "x_test", "y_test"))
    x, x_test = (((each - x.mean(0)) / x.std(0).clamp_min(1e-6)).float() for each in (x, x_test))
    given = corrupt_multilabel(truth.long(), 0.3, 0.1, seed=seed) if noise == "planted" else truth.long()
    torch.manual_seed(seed)
    module = ln.MultiLabelNoisyClassifier(mlp([x.shape[1], HIDDEN, given.shape[1]]), given.shape[1])
    audit = audited_fit(module, x, given, EPOCHS)
    return train_each(x, {"given": given, "auto": cleaned(audit)}, truth, x_test, y_test, seed)


PARTS: dict[str, tuple[Callable[[Path, str, int], Figures], list[str], tuple[int, ...]]] = {
    "classes": (classes, NOISY + CLEAN + RARE, SEEDS),
    "hard": (hard, HARD, SEEDS[:1]),
    "crowds": (crowds, CROWDS, SEEDS),
    "tags": (tags, TAGS, SEEDS),
}
WRONG, LAST, BEST = range(3)


def saved() -> dict[str, Figures]:
    return read_saved(RESULTS)


def runs(part: str, case: str, version: str) -> list[Figures]:
    return [run for key, run in saved().items() if key.startswith(f"{part}/{case}/") and version in run]


def values(part: str, case: str, version: str, figure: int) -> list[float]:
    return [run[version][figure] for run in runs(part, case, version)]


def gains(part: str, case: str, version: str, figure: int = LAST) -> list[float]:
    return [run[version][figure] - run["given"][figure] for run in runs(part, case, version)]


def signed(differences: list[float], error: bool = False) -> str:
    """The mean, perhaps with its standard error."""
    spread = f" ± {statistics.stdev(differences) / len(differences) ** 0.5:.1f}" if error else ""
    return f"{round(statistics.mean(differences), 1) + 0.0:+.1f}{spread}"


def accuracy_table() -> str:
    rows = [
        [
            case,
            cell(values("classes", case, "given", LAST)),
            signed(gains("classes", case, "auto"), error=True),
            signed(gains("classes", case, "auto", BEST)),
            *(signed(gains("classes", case, version)) for version in ("fit", "checked", "sure", "relabel", "drop")),
        ]
        for case in NOISY + CLEAN + RARE
    ]
    header = [
        "Data",
        "Original",
        "`auto`",
        "at the best epoch",
        "from a fit",
        "after 100 checks",
        "Also the surest",
        "`relabel`",
        "`drop`",
    ]
    return table(header, rows)


def wrong_table() -> str:
    versions = ("given", "auto", "fit", "checked", "sure", "relabel", "drop")
    rows = [[case, *(cell(values("classes", case, name, WRONG)) for name in versions)] for case in NOISY + CLEAN]
    return table(
        ["Data", "Original", "`auto`", "from a fit", "after 100 checks", "Also the surest", "`relabel`", "`drop`"], rows
    )


def hard_table() -> str:
    ways = list(saved()[f"hard/{HARD[0]}/{SEEDS[0]}"])
    return table(["Data", *ways], [[case, *(cell(values("hard", case, way, WRONG)) for way in ways)] for case in HARD])


def others_table() -> str:
    rows = [
        [
            f"{title}: {case}",
            *(cell(values(part, case, name, WRONG)) for name in ("given", "auto")),
            cell(values(part, case, "given", LAST)),
            signed(gains(part, case, "auto"), error=True),
        ]
        for part, title in (("crowds", "Crowd"), ("tags", "Tags"))
        for case in PARTS[part][1]
    ]
    return table(["Data", "Wrong, original", "Wrong, cleaned", "Score, original", "Gain"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "cleaning-accuracy": accuracy_table,
    "cleaning-wrong": wrong_table,
    "cleaning-hard": hard_table,
    "cleaning-others": others_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments, results = parser.parse_args(), saved()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_flush_denormal(True)
    for part in arguments.parts:
        measure, cases, seeds = PARTS[part]
        for case, seed in ((case, seed) for seed in seeds for case in cases):
            if (key := f"{part}/{case}/{seed}") not in results:
                figures = measure(arguments.data, case, seed)
                results[key] = {name: list(map(partial(round, ndigits=2), each)) for name, each in figures.items()}
                save(RESULTS, results)
                print(key, results[key], flush=True)


if __name__ == "__main__":
    main()
