"""The probe of the features, the likelihood fit, and which features a fit gathers."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import T, UserModule, close, loader, trainer
from scripts import clusters, planted, play
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset, WeightedRandomSampler

import lightning_noisy as ln
from lightning_noisy.estimation import TopPredictions
from lightning_noisy.noise import corrupt_labels, pair_flip_transition, symmetric_transition
from lightning_noisy.posterior._evidence import Evidence
from lightning_noisy.posterior._probe import _with_neighbours, probe
from lightning_noisy.posterior._tag_probe import probe_tags


def accuracy(inputs, labels, clean, classes):
    return float((probe([inputs], labels, classes).predicted == clean).float().mean())


@pytest.mark.parametrize("classes", [2, 12])
def test_no_row_is_predicted_from_its_own_label(classes):
    # With about as many columns as rows, any leak would fit random labels.
    labels = torch.randint(classes, (400,))
    assert accuracy(torch.randn(400, 300), labels, labels, classes) < 1 / classes + 0.08


def test_refitting_undoes_flips_that_nearly_outvote_the_truth():
    clean = torch.arange(1500) % 5
    inputs = 5 * torch.eye(60)[clean] + torch.randn(1500, 60)
    assert accuracy(inputs, corrupt_labels(clean, pair_flip_transition(5, 0.42), seed=0), clean, 5) > 0.97


def test_classes_that_no_plane_divides_are_found_among_idle_columns():
    clean = torch.arange(1000) % 2
    assert accuracy(torch.randn(1000, 40) * (1 + clean[:, None]), clean, clean, 2) > 0.9


def test_classes_of_many_small_clusters_are_found():
    cluster = torch.arange(3000) % 60
    inputs, clean = torch.rand(60, 2)[cluster] + 0.003 * torch.randn(3000, 2), cluster % 3
    assert accuracy(inputs, corrupt_labels(clean, symmetric_transition(3, 0.2), seed=0), clean, 3) > 0.95


def test_a_row_borrows_from_its_nearest_only_if_that_agrees_with_more_labels():
    clean = torch.arange(900) % 3
    points, noisy = clusters(clean), corrupt_labels(clean, symmetric_transition(3, 0.4), seed=0)
    scattered = (F.one_hot(clean) + torch.randn(900, 3)).softmax(1)
    with mock.patch("lightning_noisy.posterior._votes.Neighbours.votes", lambda own, *_: torch.ones(len(own.rows), 3)):
        smoothed = _with_neighbours(scattered, points, noisy).predicted
        assert (smoothed == clean).sum() > (scattered.argmax(1) == clean).sum() + 30
        # Here the nearest rows say nothing, and all lean to the commonest class.
        rare = (torch.arange(900) % 10 == 0).long()
        faint = (
            (0.3 * F.one_hot(rare, 3) + 0.1 * torch.randn(900, 3))
            .softmax(1)
            .where(rare[:, None] == 1, torch.tensor([0.999, 5e-4, 5e-4]))
        )
        assert (_with_neighbours(faint, torch.randn(900, 6), rare).predicted == rare).all()


@pytest.mark.parametrize("spoil", [lambda x: 1e7 + x * 1e6, lambda x: x * torch.tensor([1, 1, 1, 1e5, 0, 1])])
def test_the_scale_of_a_column_hardly_matters(spoil):
    clean, noisy = planted(T)
    assert accuracy(spoil(clusters(clean)), noisy, clean, 3) > 0.98


@pytest.mark.filterwarnings("ignore:.*means little")
def test_features_that_never_vary_give_a_caveat_and_no_error():
    audit = ln.find_label_issues(torch.arange(300) % 3, features=torch.ones(300, 4))
    assert audit.scores.isfinite().all()
    assert audit.noise_interval[0] == 0
    assert audit.caveat


def test_a_rare_class_far_from_the_others_is_not_flagged():
    labels = torch.tensor([0] * 300 + [1] * 300 + [2] * 8)
    assert not ln.find_label_issues(labels, features=torch.rand(608, 3) + 10 * labels[:, None]).flagged.any()


@pytest.mark.parametrize("classes", [2, 10, 200])
@pytest.mark.parametrize("kind", [symmetric_transition, pair_flip_transition])
def test_the_fit_recovers_t_from_predictions_of_any_temperature(kind, classes):
    clean, transition = torch.arange(8000) % classes, kind(classes, 0.3)
    logits, noisy = 6 * F.one_hot(clean) + torch.randn(8000, classes), corrupt_labels(clean, transition, seed=0)
    for temperature in (0.5, 5):
        top = TopPredictions.from_dense((logits / temperature).softmax(1), noisy)
        noise = Evidence(top, None, classes).fit(noisy >= 0)
        close(noise.rate, (noisy != clean).float().mean(), 0.015 if classes < 100 else 0.03)
        close(noise.transition.sum(1), torch.ones(classes))
        assert (noise.transition - transition).abs().sum(1).mean() < 0.12


class Reader(UserModule):
    """A frozen embedding of tokens, and a head that learns nothing."""

    def __init__(self, table):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Embedding.from_pretrained(table), nn.Flatten()), nn.Linear(6, 3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0)


def test_where_the_inputs_are_tokens_the_last_layer_is_read_and_its_hook_comes_off():
    (clean, noisy), audit = planted(T), ln.LabelAuditCallback()
    module = Reader(clusters(clean))
    trainer(audit, max_epochs=1).fit(module, loader(TensorDataset(torch.arange(900)[:, None], noisy), 100))
    assert (audit.result.flagged != (noisy != clean)).sum() <= 5
    assert not module.head._forward_hooks


@pytest.mark.parametrize("form", ["sampler", "drop_last"])
def test_examples_that_come_after_the_first_epoch_are_probed_too_and_the_features_are_then_freed(form):
    (clean, noisy), audit = planted(T), ln.LabelAuditCallback()
    options = {"sampler": WeightedRandomSampler(torch.ones(900), 900)} if form == "sampler" else {"shuffle": True}
    data = DataLoader(TensorDataset(clusters(clean), noisy), 128, drop_last=True, **options)
    trainer(audit, max_epochs=8).fit(UserModule(), data)
    assert audit.tracker.probe.predictions.confidence.count_nonzero() >= 895
    assert audit.state_dict()["parts"]["tracker"]["parts"]["probe"]["parts"]["table"]["values"]["rows"] is None


def test_the_estimate_takes_in_the_rows_that_a_sampler_draws_late():
    class WrongOnesFirst(Sampler):
        epoch = 0

        def __len__(self):
            return 1800

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(early.argsort()[: 450 * 2**self.epoch].repeat(4 >> self.epoch).tolist())

    (clean, noisy), audit = planted(T, 1800), ln.LabelAuditCallback()
    wrong = (noisy != clean) & (torch.arange(1800) % 2 == 0)
    noisy, early = noisy.where(wrong, clean), torch.rand(1800) * (1 - 0.6 * wrong)
    data = DataLoader(TensorDataset(clusters(clean), noisy), 90, sampler=WrongOnesFirst())
    trainer(audit, max_epochs=3).fit(UserModule(), data)
    assert audit.result.noise_rate == pytest.approx(wrong.float().mean().item(), abs=0.02)
    assert audit.result.noise_interval[0] < audit.result.noise_rate


def test_two_callbacks_share_one_probe(monkeypatch):
    calls, (clean, noisy) = [], planted(T)
    monkeypatch.setattr("lightning_noisy.posterior._probe.probe", lambda *own: calls.append(1) or probe(*own))
    audit, robust = ln.LabelAuditCallback(), ln.RobustTrainingCallback()
    trainer(audit, robust, max_epochs=1).fit(UserModule(), loader(TensorDataset(clusters(clean), noisy), 100))
    assert (len(calls), audit.result.noise_rate) == (1, robust.estimate.rate)


def test_a_dataset_too_large_to_keep_or_to_fit_is_still_probed_in_every_row(monkeypatch):
    monkeypatch.setattr("lightning_noisy.posterior._probe._MOST_ROWS", 600)
    monkeypatch.setattr("lightning_noisy.parts._probing.MOST_FEATURES", 1000)
    (clean, noisy), audit = planted(T, 3000), ln.LabelAuditCallback()
    inputs = clusters(clean).repeat(1, 50) + torch.randn(3000, 300)
    play(audit, [torch.full((3000, 3), 1 / 3)], noisy, inputs)
    assert (audit.tracker.probe.predictions.predicted == clean).float().mean() > 0.99
    assert audit.result.noise_rate == pytest.approx(float((noisy != clean).float().mean()), abs=0.02)


def tagged(size=900):
    """Four tags that each follow a column, of which a third are left out."""
    inputs = torch.randn(size, 6)
    true = (inputs[:, :4] > 0.3).long()
    inputs[:, :4] += 2 * true
    return inputs, true, true * (torch.rand(true.shape) > 1 / 3)


def test_the_probe_of_tags_finds_those_that_were_left_out():
    inputs, true, given = tagged()
    chances = probe_tags(inputs, given, torch.ones_like(given).bool())
    assert ((chances > 0.5) == true).float().mean() > 0.95 > (given == true).float().mean() + 0.05


def test_the_probe_of_tags_learns_nothing_from_a_rows_own_or_unobserved_tags():
    inputs, true, _ = tagged()
    random, known = torch.randint_like(true, 2), torch.rand(true.shape) > 0.2
    chances = probe_tags(torch.randn(900, 300), random, known)
    assert ((chances > 0.5) == random)[known].float().mean() < 0.55
    assert torch.equal(probe_tags(inputs, true, known), probe_tags(inputs, true.where(known, random), known))
