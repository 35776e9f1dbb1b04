"""The judge's families of cases. A seed draws the rows, the labels, the network and its training.

Every family has clean versions. Seeds before ``judge.FIRST`` are for choosing defaults.
"""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import architectures
import problems
import sources
import torch
from cases import Case
from data import Data
from torch import Tensor

from lightning_noisy import noise

# For each source of pictures, texts or tables: its sets of labels, and who made each.
PICTURES = {"cifar": {"worst": "people", "random1": "people", "aggregate": "people"}, "fashion-h": {"one": "people"}}
TEXTS = {"news": {"crowd": "people"}, "banking": {"llm": "model"}}
TABLES = {
    "labelme": {"one": "people", "majority": "people"},
    "music": {"one": "people", "majority": "people"},
    **PICTURES,
    **TEXTS,
    **{name: {"rules": "rules"} for name in ("jira", "hausa", "trec", "youtube", "semeval")},
}
# Rows times epochs, so that a fit takes a minute or two.
MOST_PICTURES, MOST_TUNED = 200_000, 5000
TEST_ROWS = 4000


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_labels(rng: random.Random, label_sets: dict[str, str], seed: int) -> tuple[str, str]:
    """A set of labels, and who made it. Every fourth case is clean."""
    return ("true", "clean") if seed % 4 == 3 else rng.choice(list(label_sets.items()))


def sample(read: Callable[[], sources.Source], labels: str, rows: int, seed: int, tested: int = TEST_ROWS) -> Data:
    """Up to so many rows. A ninth as many again are held out, with noisy labels, for stopping early."""
    source, generator = read(), torch.Generator().manual_seed(seed)
    order = torch.randperm(len(source.x), generator=generator)[: rows + rows // 9]
    test = torch.randperm(len(source.x_test), generator=generator)[:tested]
    held, fitted, y = order[: len(order) // 10], order[len(order) // 10 :], source.labels[labels]
    training = source.x[fitted], y[fitted], source.labels["true"][fitted]
    return Data(*training, source.x[held], y[held], source.x_test[test], source.y_test[test], source.num_classes)


def pictures(seed: int, folder: Path) -> Case:
    """A CNN or a small ResNet from nothing, with augmentation. Half of the noisy cases are CIFAR-10N worst."""
    rng = random.Random(seed)
    name = "cifar" if seed % 2 == 0 else rng.choice(list(PICTURES))
    labels, maker = ("worst", "people") if seed % 2 == 0 else draw_labels(rng, PICTURES[name], seed)
    kind, width = rng.choice(["cnn", "cnn", "resnet"]), rng.choice([16, 24, 32])
    while True:
        rows, epochs = round(log_uniform(rng, 2000, 10_000)), rng.choice([10, 15, 20, 30, 40, 60, 100])
        if rows * epochs <= MOST_PICTURES:
            break
    optimizer = rng.choice(["sgd", "adamw"])
    return Case(
        f"{name} {labels} {rows}, {kind} {width}",
        maker,
        partial(sample, partial(sources.pictures, name, folder), labels, rows, seed),
        partial(getattr(architectures, kind), 3 if name == "cifar" else 1, width, 10),
        optimizer,
        log_uniform(rng, 0.02, 0.1) if optimizer == "sgd" else log_uniform(rng, 1e-3, 5e-3),
        rng.choice(["cosine", "cosine", "one-cycle", "step", "constant"]),
        rng.choice([32, 64, 64, 128]),
        epochs,
        augmented=True,
        drop_last=True,
    )


def photographs(seed: int, folder: Path) -> Case:
    """The fit of docs/guides/photographs.md. The seed draws only the rows."""
    data = partial(sample, partial(sources.pictures, "cifar", folder), "worst", 4000, seed)
    network = partial(architectures.cnn, 3, 24, 10)
    return Case("cifar worst 4000, cnn 24", "people", data, network, "sgd", 0.05, "cosine", 64, 40, augmented=True)


def memorisers(seed: int, folder: Path) -> Case:
    """A shallow CNN with no augmentation, on pictures or texts. Half of the cases have planted noise."""
    rng = random.Random(seed)
    name = rng.choice(["fashion-h", "fashion-h", "cifar", "news", "news"])
    is_text, classes, width = name in TEXTS, sources.CLASSES[name], rng.choice([16, 24, 32])
    labels, maker = draw_labels(rng, (TEXTS | PICTURES)[name], seed) if seed % 2 else ("true", "planted")
    kind, rate = rng.choice(["symmetric", "pair_flip"]), round(rng.uniform(0.15, 0.4), 2)
    rows = round(log_uniform(rng, 2000, 6000))

    def read() -> sources.Source:
        source = (sources.tokens if is_text else sources.pictures)(name, folder)
        planted = noise.corrupt_labels(
            source.labels["true"], getattr(noise, f"{kind}_transition")(classes, rate), seed=seed
        )
        return replace(source, labels=source.labels | {"planted": planted})

    return Case(
        f"{name} {labels if seed % 2 else f'{kind} {rate:.0%}'} {rows}, shallow {width}",
        maker,
        partial(sample, read, labels if seed % 2 else "planted", rows, seed),
        partial(architectures.TextCNN, width, classes)
        if is_text
        else partial(architectures.shallow_cnn, 3 if name == "cifar" else 1, width // 2, classes),
        rng.choice(["adam", "adamw"]),
        log_uniform(rng, 1e-3, 3e-3),
        rng.choice(["constant", "constant", "cosine"]),
        rng.choice([32, 64]),
        rng.choice([10, 15, 25]),
    )


def tuning(seed: int, folder: Path) -> Case:
    """Fine-tuning MiniLM or an ImageNet ResNet-18."""
    rng = random.Random(seed)
    name = rng.choice(["cifar", "cifar", "news", "news", "banking"])
    label_sets = {"worst": "people", "random1": "people"} if name == "cifar" else TEXTS[name]
    labels, maker = draw_labels(rng, label_sets, seed)
    while True:
        rows, epochs = round(log_uniform(rng, 600, 3000)), rng.choice([2, 3, 4, 5, 7, 10])
        if rows * epochs <= MOST_TUNED * (1 if name == "news" else 1.6):
            break
    is_text = name in TEXTS
    return Case(
        f"{name} {labels} {rows}, {'MiniLM' if is_text else 'ResNet-18'}",
        maker,
        partial(
            sample, partial(sources.tokens if is_text else sources.pictures, name, folder), labels, rows, seed, 1500
        ),
        partial(architectures.MiniLM if is_text else architectures.pretrained_resnet, sources.CLASSES[name]),
        "adamw",
        log_uniform(rng, 5e-5, 2e-4) * (1 if name == "news" else 2 if is_text else 8),
        rng.choice(["linear", "linear", "cosine", "constant"]),
        32,
        epochs,
        augmented=not is_text,
        drop_last=not is_text,
    )


def tables(seed: int, folder: Path) -> Case:
    """An MLP on features or a table, with the mistakes of people, a model or rules."""
    rng = random.Random(seed)
    name = rng.choice([*TABLES, *(name for name, own in TABLES.items() if "rules" not in own)])
    labels, maker = draw_labels(rng, TABLES[name], seed)
    read = partial(sources.table, name, folder)
    rows = min(round(log_uniform(rng, 1500, 9000)), len(read().x) * 9 // 10)
    sizes = [read().x.shape[1], *[rng.choice([128, 256, 256, 512])] * rng.choice([1, 1, 2]), read().num_classes]
    batch_norm, dropout, optimizer = (
        rng.random() < 0.2,
        rng.choice([0, 0, 0.2, 0.5]),
        rng.choice(["adam", "adamw", "sgd"]),
    )
    return Case(
        f"{name} {labels} {rows}, {len(sizes) - 2}x{sizes[1]}{' bn' * batch_norm}{' dropout' * bool(dropout)}",
        maker,
        partial(sample, read, labels, rows, seed),
        partial(architectures.mlp, sizes, batch_norm, dropout),
        optimizer,
        log_uniform(rng, 0.01, 0.05) if optimizer == "sgd" else log_uniform(rng, 5e-4, 3e-3),
        rng.choice(["constant", "constant", "cosine", "one-cycle"]),
        rng.choice([32, 64, 128]),
        rng.choice([10, 20, 30, 40, 60]),
        drop_last=batch_norm,
    )


def slow(seed: int, folder: Path) -> Case:
    """Rules that a network finds late, and that no simple model of the inputs can see. Half are clean."""
    rng = random.Random(seed)
    task, rate = rng.choice(["product", "parity", "sequence"]), 0 if seed % 2 else round(rng.uniform(0.05, 0.25), 2)
    rows, columns, order = round(log_uniform(rng, 2000, 8000)), rng.choice([10, 15, 20, 30]), rng.choice([2, 3, 3, 4])
    if task == "sequence":
        rows, columns, classes = min(rows, 4000), 8, 6
        network, title = partial(architectures.Transformer, classes, columns, 32, classes), "transformer"
    else:
        classes, hidden = 2, [rng.choice([64, 128, 256])] * rng.choice([1, 2])
        network, title = partial(architectures.mlp, [columns, *hidden, classes]), f"{len(hidden)}x{hidden[0]}"

    def draw_rows(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        if task == "sequence":
            # The first token says where the answer stands.
            x = torch.randint(classes, (count, columns), generator=generator)
            return x, (x.gather(1, x[:, :1] + 1)[:, 0] + (order > 2) * (x[:, -1] > 2)) % classes
        x = torch.randn(count, columns, generator=generator)
        return x.sign() if task == "parity" else x, (x[:, :order].prod(1) > 0).long()

    def data() -> Data:
        generator, held = torch.Generator().manual_seed(seed), rows // 9
        (x, true), test = draw_rows(rows + held, generator), draw_rows(TEST_ROWS, generator)
        y = noise.corrupt_labels(true, noise.symmetric_transition(classes, rate), seed=1000 + seed)
        return Data(x[held:], y[held:], true[held:], x[:held], y[:held], *test, classes)

    return Case(
        f"{task} of {order} in {rows}x{columns}, flipped {rate:.0%}, {title}",
        "planted" if rate else "clean",
        data,
        network,
        rng.choice(["adam", "adamw"]),
        log_uniform(rng, 1e-3, 5e-3),
        rng.choice(["constant", "constant", "cosine"]),
        rng.choice([64, 128]),
        rng.choice([20, 30, 40] if task == "sequence" else [20, 40, 60, 100]),
    )


FAMILIES: dict[str, Callable[[int, Path], Case]] = {
    "photographs": photographs,
    "pictures": pictures,
    "memorisers": memorisers,
    "tuning": tuning,
    "tables": tables,
    "slow": slow,
    "generated": problems.case,
}
