"""The judge's generated family: planted noise on small networks, with everything drawn from a seed."""

import math
import random
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from architectures import mlp
from cases import Case
from data import ARCHIVES, FASHION, Data, read_archive, read_fashion, read_mnist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, normalize, one_hot

from lightning_noisy import noise

# Each source's classes and most rows. The synthetic ones take any.
REAL = {"fashion": (10, 20_000), "mnist": (10, 20_000), "cifar": (10, 20_000), "news": (4, 9000), "digits": (10, 1200)}
SYNTHETIC = ("blobs", "clusters", "curved")
PICTURES = {"fashion": 14, "mnist": 14, "digits": 8}
TEST_ROWS = 4000
# Problems are redrawn until they fit, so that hundreds take minutes.
MOST_STEPS, MOST_MULTIPLICATIONS = 4000, 4e10


@dataclass(frozen=True)
class Problem:
    seed: int
    source: str
    classes: int
    inputs: int
    rows: int
    imbalance: int
    separation: float
    noise: str
    rate: float
    network: str
    depth: int
    width: int
    batch_norm: bool
    dropout: float
    optimizer: str
    lr: float
    schedule: str
    balancing: str
    batch_size: int
    epochs: int

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(self.rows / self.batch_size)

    def __str__(self) -> str:
        tail = f" {self.imbalance}:1 {self.balancing}" if self.imbalance > 1 else ""
        extras = " bn" * self.batch_norm + " dropout" * bool(self.dropout)
        network = "cnn" if self.network == "cnn" else f"{self.depth}x{self.width}"
        data = f"{self.source} {self.rows}x{self.inputs}, {self.classes} classes{tail}"
        return f"{data}, {self.noise} {self.rate:.0%}, {network}{extras}"


def case(seed: int, folder: Path) -> Case:
    problem = draw(seed)
    return Case(
        str(problem),
        "planted" if problem.rate else "clean",
        partial(make_data, problem, folder),
        partial(make_network, problem),
        problem.optimizer,
        problem.lr,
        problem.schedule,
        problem.batch_size,
        problem.epochs,
        problem.balancing,
        class_importance(problem),
        drop_last=problem.batch_norm,
    )


def draw(seed: int) -> Problem:
    """The data and the noise are drawn once, and the training until it is cheap enough."""
    rng = random.Random(seed)

    def log_uniform(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    source = rng.choice([*REAL, *SYNTHETIC, "blobs", "clusters"])
    classes, most = REAL.get(source) or (rng.choice([2, 2, 3, 5, 10, 10, 20, 50, 100]), 20_000)
    inputs = PICTURES[source] ** 2 if source in PICTURES else 384 if source in REAL else rng.choice([10, 20, 50, 100])
    rows = round(log_uniform(min(max(500, 40 * classes), most), most))
    imbalance = rng.choice([1, 1, 1, 1, 5, 20, 50]) if source != "digits" else 1
    kind = rng.choice(["none", "symmetric", "pair", "class", "instance"])
    # The right label stays each class's commonest, without which no method can tell.
    limit = 0.6 if kind == "symmetric" and classes > 3 else 0.4 if classes == 2 else 0.45
    rate = 0.0 if kind == "none" else round(rng.uniform(0.05, limit), 2)
    data = source, classes, inputs, rows, imbalance, round(rng.uniform(1.5, 4.5), 1), kind, rate
    network = "cnn" if source in PICTURES and rng.random() < 0.4 else "mlp"
    while True:
        depth, width = rng.choice([1, 1, 2, 3]), rng.choice([32, 64, 128, 256, 512])
        optimizer = rng.choice(["adam", "adamw", "sgd"])
        problem = Problem(
            seed,
            *data,
            network,
            depth,
            width,
            batch_norm=rng.random() < 0.3,
            dropout=rng.choice([0, 0, 0, 0.2, 0.5]),
            optimizer=optimizer,
            lr=log_uniform(0.01, 0.1) if optimizer == "sgd" else log_uniform(5e-4, 5e-3),
            schedule=rng.choice(["constant", "constant", "cosine", "step", "one-cycle"]),
            balancing=rng.choice(["plain", "weights", "sampler"]) if imbalance > 1 else "plain",
            batch_size=rng.choice([16, 32, 64, 128, 256]),
            epochs=rng.choice([1, 2, 3, 5, 10, 10, 20, 20, 30, 40, 60, 100]),
        )
        per_row = 1500 * inputs if network == "cnn" else width * (inputs + (depth - 1) * width + classes)
        if 30 <= problem.steps <= MOST_STEPS and per_row * rows * problem.epochs <= MOST_MULTIPLICATIONS:
            return problem


def make_data(problem: Problem, folder: Path, fashion: Path = FASHION) -> Data:
    """A ninth as many rows again are held out, with noisy labels, for stopping early."""
    generator, classes = torch.Generator().manual_seed(problem.seed), problem.classes
    shares, size = problem.imbalance ** -torch.linspace(0, 1, classes), problem.rows + problem.rows // 9
    if problem.source in REAL:
        x, true = _real(problem.source, folder, fashion)
        order = torch.randperm(len(x), generator=generator)
        test, order = order[: min(TEST_ROWS, len(x) // 4)], order[min(TEST_ROWS, len(x) // 4) :]
        order = order[torch.rand(len(order), generator=generator) < shares[true[order]]][:size]
        x, true, x_test, y_test = x[order], true[order], x[test], true[test]
    else:
        true = torch.cat([shares.multinomial(size, True, generator=generator), torch.arange(TEST_ROWS) % classes])
        x = _synthetic(problem, true, generator)
        x, true, x_test, y_test = x[:size], true[:size], x[size:], true[size:]
    y, held = _corrupt(problem, x, true, generator), len(true) // 10
    return Data(x[held:], y[held:], true[held:], x[:held], y[:held], x_test, y_test, classes)


def class_importance(problem: Problem) -> Tensor:
    """Each class's share of the score: equal if the training balances them, and otherwise as in the data."""
    ratio = problem.imbalance if problem.balancing == "plain" else 1
    return normalize(ratio ** -torch.linspace(0, 1, problem.classes), p=1, dim=0)


def make_network(problem: Problem) -> nn.Module:
    layers: list[nn.Module] = []
    if problem.network == "cnn":
        side = PICTURES[problem.source]
        layers.append(nn.Unflatten(1, (1, side, side)))
        for before, after in ((1, 8), (8, 16)):
            layers += [nn.Conv2d(before, after, 3, padding=1), *[nn.BatchNorm2d(after)] * problem.batch_norm]
            layers += [nn.ReLU(), nn.MaxPool2d(2)]
        layers.append(nn.Flatten())
        sizes = [16 * (side // 4) ** 2, problem.width]
    else:
        sizes = [problem.inputs, *[problem.width] * problem.depth]
    return nn.Sequential(*layers, *mlp([*sizes, problem.classes], problem.batch_norm, problem.dropout))


@cache
def _real(source: str, folder: Path, fashion: Path) -> tuple[Tensor, Tensor]:
    if source == "digits":
        x, y = load_digits(return_X_y=True)
        return torch.tensor(x).float() / 16, torch.tensor(y)
    if source == "mnist":
        x, y = read_mnist(folder, "train")
        arrays = {"x_train": x, "y_train": y}
    else:
        arrays = read_fashion(fashion) if source == "fashion" else read_archive(folder / f"{ARCHIVES[source]}.npz")
    x = arrays["x_train"]
    return avg_pool2d(x.view(-1, 1, 28, 28), 2).flatten(1) if source in PICTURES else x, arrays["y_train"]


def _synthetic(problem: Problem, true: Tensor, generator: torch.Generator) -> Tensor:
    """One Gaussian per class; three of unequal spread per class; or a few dimensions bent into many."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator)

    each, size = 1 if problem.source == "blobs" else 3, min(problem.inputs, 8 if problem.source == "curved" else 100)
    count = problem.classes * each
    # More clusters must lie further apart to be as easy.
    centres = normalize(normal(count, size)) * problem.separation * (0.45 + 0.25 * math.log(count))
    cluster = true * each + torch.randint(each, true.shape, generator=generator)
    spreads = (0.25 * (each > 1) * normal(count, 1)).exp()
    x = centres[cluster] + spreads[cluster] * normal(len(true), size)
    if problem.source == "curved":
        x = (x @ normal(size, 64) / size**0.5 + normal(64)).tanh() @ normal(64, problem.inputs)
    return (x - x.mean(0)) / x.std(0)


def _corrupt(problem: Problem, x: Tensor, true: Tensor, generator: torch.Generator) -> Tensor:
    classes, rate, seed = problem.classes, problem.rate, 1000 + problem.seed
    if problem.noise == "none":
        return true
    if problem.noise == "instance":
        return noise.corrupt_instance_dependent(x, true, classes, rate, seed=seed)
    if problem.noise == "class":
        # Each class has a rate of its own, and a few likely mistakes.
        rates = (2 * rate * torch.rand(classes, 1, generator=generator)).clamp_max(0.45)
        own = one_hot(torch.arange(classes)).float()
        mistakes = (2 * torch.randn(classes, classes, generator=generator) - 1e9 * own).softmax(1)
        matrix = own.lerp(mistakes, rates)
    else:
        matrix = (noise.symmetric_transition if problem.noise == "symmetric" else noise.pair_flip_transition)(
            classes, rate
        )
    return noise.corrupt_labels(true, matrix, seed=seed)
