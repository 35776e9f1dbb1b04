"""Predictions that have memorised the labels give way to the features, wherever they are given."""

import weakref
from functools import cache

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_noisy import LabelAuditCallback, audit_model, find_label_issues
from lightning_noisy.core import LayerReader

pytestmark = pytest.mark.slow
SIZE = 1000


@cache
def digits(rate=0.25):
    data, generator = load_digits(), torch.Generator().manual_seed(0)
    order = torch.randperm(len(data.target), generator=generator)
    x, true = torch.tensor(data.data).float()[order] / 16, torch.tensor(data.target)[order]
    wrong = torch.rand(len(x), generator=generator) < rate
    return x, true.where(~wrong, (true + torch.randint(1, 10, true.shape, generator=generator)) % 10), wrong


def train(network, x, y, steps=400, smoothing=0.0):
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(network(x), y, label_smoothing=smoothing).backward()
        optimizer.step()
    return network.eval()


@cache
def memoriser(rows=SIZE, smoothing=0.0):
    torch.manual_seed(0)
    x, y, _ = digits()
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    network = train(nn.Sequential(*layers), x[:rows], y[:rows], 600, smoothing)
    assert (network(x[:rows]).argmax(1) == y[:rows]).float().mean() > 0.99
    return network


def assert_finds(audit, wrong):
    assert average_precision_score(wrong, audit.scores) > 0.93
    assert audit.flagged[wrong].float().mean() > 0.9
    assert 0.15 < audit.noise_interval[0] <= wrong.float().mean() <= audit.noise_interval[1] < 0.35


@pytest.mark.parametrize("rows, smoothing", [(SIZE, 0.0), (SIZE, 0.1), (800, 0.0)])
def test_a_model_that_trained_on_all_or_most_of_the_rows(rows, smoothing):
    x, y, wrong = (column[:SIZE] for column in digits())
    network = memoriser(rows, smoothing)
    assert_finds(audit_model(network, [(x, y)]), wrong)
    assert_finds(find_label_issues(y, network(x).softmax(1), x), wrong)


def test_a_forests_own_rows():
    x, y, wrong = (column[:SIZE] for column in digits())
    probs = RandomForestClassifier(50, random_state=0).fit(x, y).predict_proba(x)
    assert_finds(find_label_issues(y, probs, x), wrong)


@pytest.mark.parametrize("with_last_layer", [False, True])
def test_with_nothing_else_to_go_by_the_labels_are_not_called_clean(with_last_layer):
    x, y, wrong = (column[:SIZE] for column in digits())
    network = memoriser()
    audit = find_label_issues(y, network(x).softmax(1), network[:-1](x) if with_last_layer else None)
    assert audit.noise_interval[1] > wrong.float().mean()
    assert ("random sample" if with_last_layer else "audit_model") in audit.caveat


def test_memorised_rows_give_no_accuracy():
    x, y, wrong = (column[:SIZE] for column in digits())
    verified = {row: int(y[row]) if not wrong[row] else (int(y[row]) + 1) % 10 for row in range(50)}
    assert audit_model(memoriser(), [(x, y)], verified).accuracy is None


@pytest.mark.parametrize("strength", [0.01, 100])
def test_timid_or_bold_predictions_of_unseen_clean_rows_are_believed(strength):
    x, y, _ = digits(0.0)
    probs = cross_val_predict(LogisticRegression(C=strength, max_iter=500), x, y, cv=3, method="predict_proba")
    audit = find_label_issues(y, probs)
    assert audit.noise_interval[1] < 0.2
    assert "audit_model" not in (audit.caveat or "")


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_model_far_better_than_its_first_layer_is_believed_on_new_rows(smoothing):
    torch.manual_seed(0)
    x = torch.randn(5500, 8)
    true = (x[:, :3].prod(1) > 0).long()
    layers = nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
    network = train(nn.Sequential(*layers), x[:4000], true[:4000], 300, smoothing)
    wrong = torch.rand(1500) < 0.05
    audit = audit_model(network, [(x[4000:], true[4000:] ^ wrong)])
    by_itself = cross_entropy(network(x[4000:]), true[4000:] ^ wrong, reduction="none").detach()
    assert average_precision_score(wrong, audit.scores) > average_precision_score(wrong, by_itself) - 0.05


class Continued(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


@pytest.mark.parametrize("rows", [SIZE, 800])
def test_a_fit_that_goes_on_from_a_memorised_checkpoint(rows):
    x, y, wrong = (column[:SIZE] for column in digits())
    audit = LabelAuditCallback()
    trainer = Trainer(max_epochs=3, callbacks=[audit], logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Continued(memoriser(rows).train()), DataLoader(TensorDataset(x, y), 64, shuffle=True))
    assert_finds(audit.result, wrong)


def test_a_texts_layers_do_not_depend_on_how_far_it_is_padded():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    tokens, views = torch.randint(1, 50, (4, 6)), []
    for padding in (1, 9):
        reader, ids = LayerReader(network), nn.functional.pad(tokens, (0, padding))
        with reader.attached(), torch.no_grad():
            network(ids)
            views.append(reader.take(4, ids))
    assert len(views[0]) == 3
    torch.testing.assert_close(*views)


def test_many_rows_get_narrower_layers():
    network = nn.Sequential(*(nn.Linear(300, 300) for _ in range(12)))
    for rows, shapes in ((1000, [300] * 6), (10_000_000, [64] * 3)):
        reader = LayerReader(network, rows)
        with reader.attached(), torch.no_grad():
            network(torch.randn(2, 300))
            assert [view.shape[1] for view in reader.take(2)] == shapes


def test_a_deep_network_is_read_evenly_and_its_activations_are_not_all_held():
    network = nn.Sequential(*(nn.Linear(1, 1) for _ in range(101)))
    alive = weakref.WeakSet()
    for layer in network:
        nn.init.ones_(layer.weight)
        nn.init.ones_(layer.bias)
        layer.register_forward_hook(lambda layer, inputs, output: alive.add(output))
    reader = LayerReader(network)
    with reader.attached(), torch.no_grad():
        network(torch.zeros(1, 1))
        assert len(alive) < 15
        depths = torch.cat(reader.take(1)).flatten()
    assert (depths[0], depths[-1]) == (0, 100)
    assert depths.diff().max() < 35


def test_a_new_network_on_easy_labels_is_not_taken_for_a_memorised_one():
    torch.manual_seed(0)
    y = torch.arange(600) % 2
    x = torch.randn(600, 1, 4, 4) + 4 * y.view(-1, 1, 1, 1) - 2
    network = nn.Sequential(nn.Conv2d(1, 1, 4, bias=False), nn.Flatten(), nn.Linear(1, 2, bias=False))
    with torch.no_grad():
        network[0].weight.fill_(0.01)
        network[2].weight.copy_(torch.tensor([[-1.0], [1.0]]))
    audit = LabelAuditCallback()
    trainer = Trainer(max_epochs=2, callbacks=[audit], logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Continued(network), DataLoader(TensorDataset(x, y), 64))
    assert audit.tracker.disputed_shares == (0, 0)
    assert "audit_model" not in (audit.result.caveat or "")
