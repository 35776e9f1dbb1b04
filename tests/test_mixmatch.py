"""PES-semi, DivideMix and the parts they share."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import P, Y, close, loader, step_of, trainer, weights
from test_label_correction import STILL, Scripted, epoch_losses, mix_with_the_previous_row, mixed, two_classes
from torch import nn
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.augment import FeatureAugmentation, ImageAugmentation
from lightning_noisy.parts import MixMatch
from lightning_noisy.selection import clean_probability
from lightning_noisy.testing._pool import on_each_rank
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, adam

PROBLEM = Problem(size=800, batch_size=64)
_, NOISY, CLEAN = PROBLEM.draw(800, 1)


def test_the_mixture_separates_two_groups_and_survives_degenerate_losses():
    clean = clean_probability(torch.cat([0.2 * torch.rand(70), 2 + torch.rand(30), torch.tensor([torch.nan])]))
    assert (clean > 0.5).tolist() == [True] * 70 + [False] * 31
    assert clean_probability(torch.ones(5)).tolist() == [1] * 5


def test_each_picture_gets_its_own_shift_and_flip():
    pictures = torch.zeros(300, 2, 8, 10)
    pictures[:, :, 4, 2] = 1
    views = ImageAugmentation(flip=True)(pictures)
    assert torch.equal(views[:, 0], views[:, 1])
    assert {tuple(place) for place in views.nonzero()[:, 2:].tolist()} == {
        (r, c) for r in (3, 4, 5) for c in (1, 2, 3, 6, 7, 8)
    }


def test_feature_noise_follows_each_features_scale():
    features = torch.randn(5000, 3) * torch.tensor([0, 1, 100])
    close((FeatureAugmentation(0.1)(features) - features).std(0) / torch.tensor([1, 1, 100]), [0, 0.1, 0.1], 0.01)


def test_dividemix_refines_with_the_other_networks_split():
    module, seen = ln.DivideMixModule(nn.Linear(1, 3), None, 3), []
    module._mixing = True
    module.clean._stored = torch.tensor([[0.1, 0.8], [1, 1]])
    module._prior = P[0]
    module._mixmatch.terms = lambda forward, step, targets, alpha: (
        seen.append(targets) or torch.tensor([[1.0, 10.0]]) * len(seen),
        P,
    )
    step = step_of(P.log(), Y)
    step.networks = (step.with_logits(P.log()), step.with_logits(P.log()))
    # The first network's row is labelled, and the second's is not.
    close(module.compute_loss(step), 1 + 20)
    close(seen[0], [[0.013312, 0.984558, 0.002130]])
    close(seen[1], [[0.657895, 0.236842, 0.105263]])


@pytest.mark.parametrize(("labelled", "expected"), [(True, 2 * 1.203973), (False, 7 * (0.25 + 0.49 + 0.04) / 3)])
def test_mixmatch_terms_with_either_side_empty(labelled, expected):
    network = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 3)).double()
    network[1].weight.data[:], network[1].bias.data = 0, P.log()[0]
    mixmatch = ln.PESSemiModule(network, 3)._mixmatch
    mixmatch._unlabelled_weight = 7
    (guess,) = mixmatch.guess([network], torch.zeros(1, 1).double())
    targets, mask = torch.eye(3).double()[Y], torch.tensor([labelled])
    terms, _ = mixmatch.terms(network, step_of(guess, Y), targets, 4, torch.tensor([1, 2, 3]))
    close(MixMatch.balance(terms, mask, mask.double()), [expected])


def halved_then_doubled():
    """An augmentation whose two views are known, and keep a linear network's predicted class."""
    factors = itertools.cycle([0.5, 2])
    return lambda inputs: next(factors) * inputs


def identity():
    layer = nn.Linear(3, 3, bias=False).double()
    nn.init.eye_(layer.weight)
    return layer


def mean_prediction(network, inputs):
    return (network(0.5 * inputs).softmax(1) + network(2 * inputs).softmax(1)) / 2


@torch.no_grad()
def mixmatch_written_out(network, inputs, unsharpened, labelled, class_weights=1):
    """The labelled term, the unlabelled term and the mean prediction."""
    targets = mixed(F.normalize(unsharpened.square(), p=1).repeat(2, 1))
    probs, labelled = network(mixed(torch.cat([0.5 * inputs, 2 * inputs]))).softmax(1), labelled.repeat(2)
    supervised = -(class_weights * targets * probs.log()).sum(1)[labelled].mean()
    return supervised, (probs - targets)[~labelled].square().mean(), probs.mean(0)


def test_pes_semi_follows_its_recipe_written_out(monkeypatch):
    alphas = mix_with_the_previous_row(monkeypatch)
    predicted = torch.tensor([0] * 8 + [1, 1, 2] + [0, 1, 2])
    labels, confident = torch.cat([predicted[:11], torch.tensor([1, 2, 0])]), torch.arange(14) < 11
    inputs, network = (F.one_hot(predicted) + torch.rand(14, 3)).double(), nn.Sequential(identity(), identity())
    options = {"epochs": [1, 1], "ramp_epochs": 2, "initialiser": lambda _: None, "optimizer": STILL}
    module = ln.PESSemiModule(network, 3, augment=halved_then_doubled(), **options)
    seen = epoch_losses(module, labels, epochs=6, inputs=inputs)

    targets = torch.where(confident[:, None], F.one_hot(labels), mean_prediction(network, inputs))
    # The classes have 8, 2 and 1 confident examples, whose mean is 11 / 3. The last weight is capped.
    class_weights = torch.tensor([11 / 24, 11 / 6, 3])
    supervised, unlabelled, _ = mixmatch_written_out(network, inputs, targets, confident, class_weights)
    ramped = [supervised + 5 * ramp * unlabelled for ramp in (0.25, 0.75, 1, 1)]
    close(seen, [F.cross_entropy(inputs, labels)] * 2 + ramped)
    assert alphas == [4, 0.75, 0.75, 0.75]


def test_dividemix_follows_its_recipe_written_out(monkeypatch):
    mix_with_the_previous_row(monkeypatch)
    predicted = torch.arange(12) % 3
    labels = predicted.where(torch.arange(12) < 9, 0)
    inputs, networks = (3 * F.one_hot(predicted) + torch.rand(12, 3)).double(), [identity(), identity()]
    # The peer takes class 2 for class 0, so the two networks trust different rows.
    networks[1].weight.data[0, 2] = 2
    options = {"warmup_epochs": 1, "ramp_epochs": 2, "confidence_penalty": True, "optimizer": STILL}
    module = ln.DivideMixModule(*networks, 3, augment=halved_then_doubled(), **options)
    seen = epoch_losses(module, labels, epochs=2, inputs=inputs)

    logits = [network(inputs).detach() for network in networks]
    clean = [clean_probability(F.cross_entropy(own, labels, reduction="none")) for own in logits]
    assert not torch.equal(clean[0] > 0.5, clean[1] > 0.5)
    guesses, expected = [mean_prediction(network, inputs) for network in networks], [0, 0]
    for network, own, guess, trust in zip(networks, logits, guesses, reversed(clean), strict=True):
        expected[0] += F.cross_entropy(own, labels) + (own.softmax(1) * own.log_softmax(1)).sum(1).mean()
        refined = trust[:, None] * F.one_hot(labels) + (1 - trust[:, None]) * guess
        targets = torch.where(trust[:, None] > 0.5, refined, sum(guesses) / 2)
        supervised, unlabelled, mean = mixmatch_written_out(network, inputs, targets, trust > 0.5)
        expected[1] += supervised + 25 * 0.25 * unlabelled - (3 * mean).log().mean()
    close(seen, expected)
    close(module(inputs), sum(logits) / 2)


@pytest.mark.parametrize(("history", "trusted"), [(1, True), (2, False)])
def test_dividemix_can_divide_by_the_mean_of_recent_losses(history, trusted):
    # The last row's loss is large at first, and small just before the division.
    probs = two_classes([[0.9, 0.8, 0.85, 0.1, 0.12, last] for last in (0.01, 0.9, 0.9)])
    options = {"warmup_epochs": 2, "loss_history": history, "augment": nn.Identity(), "mixup_alpha": 0}
    module = ln.DivideMixModule(Scripted(probs), Scripted(probs), 2, **options)
    epoch_losses(module, [0] * 6)
    assert (module.clean.values > 0.5).T.tolist() == [[True, True, True, False, False, trusted]] * 2


@pytest.mark.parametrize("hardest", [0.01, 1e-20])
def test_dividemix_trusts_no_disputed_label_under_pair_flips(hardest):
    # Right and wrong labels have nearly the same loss, and a few hard examples have a large one.
    probs = torch.full((20, 10), 0.01)
    probs[:10, :2], probs[10:18, :2], probs[18:, 1] = torch.tensor([0.5, 0.42]), torch.tensor([0.42, 0.5]), 0.91
    probs[18:, 0] = hardest
    options = {"warmup_epochs": 1, "augment": nn.Identity(), "mixup_alpha": 0}
    module = ln.DivideMixModule(Scripted([probs] * 2), Scripted([probs] * 2), 10, **options)
    epoch_losses(module, [0] * 20)
    assert (module.clean.values[:, 0] > 0.5).tolist() == [True] * 10 + [False] * 10


@pytest.mark.parametrize(("distrust", "trusted"), [("auto", 12), (True, 8)])
def test_dividemix_keeps_hard_examples_where_wrong_labels_stand_out(distrust, trusted):
    own = torch.tensor([0.6] * 4 + [0.5] * 4 + [0.35] * 4 + [0.01] * 8)
    probs = torch.cat([own[:, None], 0.92 - own[:, None], torch.full((20, 8), 0.01)], 1)
    options = {"warmup_epochs": 1, "augment": nn.Identity(), "mixup_alpha": 0, "distrust_disputed": distrust}
    module = ln.DivideMixModule(Scripted([probs] * 2), Scripted([probs] * 2), 10, **options)
    epoch_losses(module, [0] * 20)
    assert (module.clean.values[:, 0] > 0.5).tolist() == [True] * trusted + [False] * (20 - trusted)


def test_dividemix_splits_undisputed_labels_by_their_losses():
    probs = torch.full((20, 10), 0.08)
    probs[:10], probs[:10, 0], probs[10:, 0] = 0.01, 0.91, 0.28
    options = {"warmup_epochs": 1, "augment": nn.Identity(), "mixup_alpha": 0}
    module = ln.DivideMixModule(Scripted([probs] * 2), Scripted([probs] * 2), 10, **options)
    epoch_losses(module, [0] * 20)
    assert (module.clean.values[:, 0] > 0.5).tolist() == [True] * 10 + [False] * 10


def test_dividemix_says_when_it_trusts_no_label():
    with pytest.warns(UserWarning, match="DivideMixModule trusts no label.*threshold=0.999999999"):
        Subject(ln.DivideMixModule, {"threshold": 1 - 1e-9}).build(Problem()).run(max_epochs=3)


@pytest.mark.parametrize("method", [ln.DivideMixModule, ln.PESSemiModule])
def test_the_labelled_side_is_mostly_right(method):
    fit = Subject(method, {"true_labels": CLEAN}).build(PROBLEM, adam).run(max_epochs=8)
    assert fit.trainer.callback_metrics["label_precision"] > 0.9
    assert fit.trainer.callback_metrics["label_recall"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("clean", [0.0, 1.0])
def test_an_empty_side_neither_crashes_nor_hangs_a_rank(clean):
    def fit():
        from unittest import mock

        with mock.patch(
            "lightning_noisy.modules._dividemix.clean_probability", lambda losses: torch.full_like(losses, clean)
        ):
            fit = Subject(ln.DivideMixModule).build(Problem()).run(max_epochs=4, devices=2, strategy="ddp")
        return fit.weights, fit.module._mixing

    (first, mixing), (second, _) = on_each_rank(fit)
    assert torch.equal(first, second)
    assert mixing == bool(clean)


def test_pictures_and_a_users_augmentation():
    shapes, data = [], loader(TensorDataset(torch.randn(16, 3, 8, 8), torch.arange(16) % 2))
    for augment in (None, lambda x: shapes.append(x.shape) or x):
        module = ln.DivideMixModule(
            ln.networks.SmallCNN(3, 2, 4), None, 2, augment=augment, warmup_epochs=1, confidence_penalty=True
        )
        trainer().fit(module, data)
        assert weights(module).isfinite().all()
    assert shapes == [(8, 3, 8, 8)] * 4
