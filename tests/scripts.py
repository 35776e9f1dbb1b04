"""Fits in which a script says what the network predicts, so that each piece of evidence can be shown alone."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_noisy as ln


def planted(transition, size=900):
    """True classes, and labels in which each tenth of a class follows its row of the matrix exactly."""
    rows = torch.arange(size)
    return rows % 3, (transition.cumsum(1)[rows % 3] < (rows // 3 % 10 + 0.5)[:, None] / 10).sum(1)


def predicting(classes, confidence):
    return torch.where(F.one_hot(classes, 3).bool(), confidence, (1 - confidence) / 2).double()


def memorising(clean, noisy, confidence, epochs):
    """Predictions that are right for four epochs, and then grow surer while they take on the wrong labels in turn."""
    turn = torch.rand(len(clean))
    progress = ((torch.arange(epochs) - 3) / 10).clamp(0, 1).tolist()
    return [
        predicting(noisy.where(turn < share, clean), 0.99 - (0.99 - confidence) * (1 - share) ** 3)
        for share in progress
    ]


def clusters(classes, distance=6.0):
    return distance * torch.eye(6)[classes] + torch.randn(len(classes), 6)


def play(callback, script, labels, inputs=None, weights=None):
    """An epoch of one batch for each of the script's predictions, or functions from the earlier epochs to them.

    With no ``inputs`` there is nothing to probe. Returns each epoch's objective, gradient by row, and logs.
    """
    network, epochs = nn.ParameterList([torch.zeros(1)]), []
    data = TensorDataset(torch.arange(len(labels)) if inputs is None else inputs, labels)
    data.__getitems__ = lambda rows: tuple(column[rows] for column in data.tensors)
    loader, optimizer = DataLoader(data, len(labels), collate_fn=tuple), torch.optim.SGD(network.parameters())
    loss, callbacks = nn.CrossEntropyLoss(weights), callback if isinstance(callback, list) else [callback]
    with ln.TrainingLoop(network, optimizer, loader, callbacks, epochs=len(script), loss=loss) as loop:
        for probs, _ in zip(script, loop.epochs(), strict=True):
            logits = (probs(epochs) if callable(probs) else probs).log().requires_grad_()
            for _ in loop.batches():
                objective = loop.loss(logits)
                objective.backward()
            epochs.append(SimpleNamespace(loss=objective.item(), gradient=len(labels) * logits.grad, logs=loop.logs))
    return epochs
