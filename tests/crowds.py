"""Made-up crowds and rules."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_noisy as ln


def crowd(skills, size=400, each=3, classes=3, shares=None, seed=0, apart=3.0):
    """An annotator knows the class with the chance given, and otherwise guesses; or is a function of the class."""
    rng = np.random.default_rng(seed)
    true = rng.choice(classes, size, p=shares)

    def answer(skill, row):
        if callable(skill):
            return skill(true[row])
        return true[row] if rng.random() < skill else rng.integers(classes)

    rows = [(row, who, answer(skills[who], row)) for row in range(size) for who in rng.choice(len(skills), each, False)]
    return problem(pd.DataFrame(rows, columns=["task", "worker", "label"]), true, apart)


def rules(firing, size=900, classes=3, seed=0, apart=3.0):
    """Each rule is its class, and how often it fires in each class."""
    rng = np.random.default_rng(seed)
    true = rng.integers(classes, size=size)
    fires = [np.where(rng.random(size) < np.array(rates)[true], label, -100) for label, rates in firing]
    return problem(np.stack(fires, 1), true, apart)


def problem(answers, true, apart):
    true, generator = torch.tensor(true), torch.Generator().manual_seed(1)
    width = max(8, int(true.max()) + 1)
    x, fresh = (apart * F.one_hot(true, width) + torch.randn(len(true), width, generator=generator) for _ in range(2))
    return SimpleNamespace(answers=answers, true=true, x=x, fresh=fresh)


def wrong(data, labels):
    """Of the rows that have one."""
    return float((labels != data.true)[labels >= 0].float().mean())


def fit(data, *callbacks, labels=None, epochs=6, rows=None, lr=0.02):
    """A linear model, and its accuracy. The batches' own labels are 0 unless given."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(data.x.shape[1], int(data.true.max()) + 1))
    dataset = TensorDataset(data.x, torch.zeros_like(data.true) if labels is None else labels)
    loader = DataLoader(dataset if rows is None else torch.utils.data.Subset(dataset, rows), 50)
    optimizer = torch.optim.Adam(network.parameters(), lr)
    with ln.TrainingLoop(network, optimizer, loader, list(callbacks), epochs=epochs) as loop:
        for _ in loop.epochs():
            for x, _ in loop.batches():
                optimizer.zero_grad()
                loop.loss(network(x)).backward()
                optimizer.step()
    return network, 1 - wrong(data, network(data.fresh).argmax(1))
