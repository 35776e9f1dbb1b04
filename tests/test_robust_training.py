from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import P, UserModule, Y, close, dataset, fitted, loader, trainer, weights
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from scripts import clusters, planted, play, predicting
from sklearn.datasets import load_digits
from test_label_correction import Scripted, epoch_losses, scripted_losses
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.estimation._top_predictions import TopPredictions
from lightning_noisy.losses import GCELoss
from lightning_noisy.networks import MLP
from lightning_noisy.noise import corrupt_labels, pair_flip_transition
from lightning_noisy.posterior._trust import ProbeVerdict
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, adam

ROBUST = Subject(ln.RobustTrainingCallback)
PAIRS = pair_flip_transition(3, 0.3)


def test_a_module_trains_on_the_loss_it_is_given():
    close(epoch_losses(ln.NoisyClassifier(Scripted([P]), 3, loss=GCELoss()), Y), [0.813555])


def test_a_robust_loss_takes_over_after_its_warm_up():
    close(scripted_losses(ln.RobustLossCallback(GCELoss(), warmup_epochs=1), [P, P], Y), [1.203973, 0.813555])


def robust_play(script, labels, strength=3.0, **options):
    robust = ln.RobustTrainingCallback(strength=strength, average_weights=False)
    return robust, play(robust, script, labels, **options)


def weights_in(epoch, probs, labels):
    """Each row's factor on the gradient of its own label's loss, which must be all that it was trained on."""
    plain = probs - F.one_hot(labels, probs.shape[1])
    factors = (epoch.gradient * plain).sum(1) / plain.square().sum(1)
    close(epoch.gradient, factors[:, None] * plain)
    return factors


def unsure(classes):
    """Predictions whose confidence says nothing about their rows."""
    return predicting(classes, 0.75 + 0.01 * torch.rand(len(classes), 1))


def test_a_label_is_weighed_by_its_posterior_and_each_class_keeps_its_mass():
    clean, noisy = planted(PAIRS, 9000)
    robust, epochs = robust_play([probs := unsure(clean)] * 22, noisy)
    close(epochs[0].gradient, probs - F.one_hot(noisy))
    right = F.normalize(probs**1.5 * PAIRS.T[noisy], p=1).gather(1, noisy[:, None])[:, 0]
    found = weights_in(epochs[-1], probs, noisy)
    close(found, right / right.mean(), 0.06)
    close(noisy.bincount(found), noisy.bincount(), 1)
    assert robust.correction == epochs[-1].logs["robust/correction"] == 1
    assert epochs[-1].logs["robust/weighed_down"] == pytest.approx(0.3)


def test_the_prior_is_a_moving_average_and_strength_sets_its_power():
    clean, noisy = planted(PAIRS, 9000)
    first, last = unsure(clean), predicting(clean, 0.5)
    _, epochs = robust_play([*[first] * 20, last, last], noisy, strength=2)
    right = F.normalize(first.lerp(last, 0.3) * PAIRS.T[noisy], p=1).gather(1, noisy[:, None])[:, 0]
    close(weights_in(epochs[-1], last, noisy), right / right.mean(), 0.05)
    assert robust_play([first] * 22, noisy, strength=0)[0].correction == 0


def test_a_young_network_needs_more_evidence():
    clean, noisy = planted(PAIRS)
    strengths = [epoch.logs["robust/correction"] for epoch in robust_play([unsure(clean)] * 12, noisy)[1]]
    assert 0 < strengths[0] < 0.6
    assert strengths == sorted(strengths)
    assert strengths[-1] == 1


def test_disputes_that_gather_where_the_network_is_unsure_are_its_own_mistakes():
    rows = torch.arange(3000)
    probs = predicting((rows + (rows >= 2100)) % 3, torch.linspace(0.99, 0.4, 3000)[:, None])
    robust, epochs = robust_play([probs] * 24, rows % 3)
    assert robust.correction == 0
    close(epochs[-1].gradient, probs - F.one_hot(rows % 3))


def test_predictions_no_better_than_chance_correct_nothing():
    # Mostly the commoner class, at random: steady, as sure as it is right, and with its surest rows disputed too.
    labels, guesses = ((torch.rand(9000) < 0.25).long() for _ in range(2))
    robust, _ = robust_play([F.one_hot(guesses).double() * 0.4 + 0.3] * 24, labels)
    assert (robust.correction, robust.estimate.interval[0]) == (0, 0)
    assert robust.estimate.caveat


def test_the_strength_falls_again_when_the_network_turns_out_to_have_been_wrong(monkeypatch):
    said, (wrong, labels) = [], planted(PAIRS)
    monkeypatch.setattr("lightning_noisy.callbacks._robust_training.rank_zero_info", said.append)
    _, epochs = robust_play([*[unsure(wrong)] * 6, *[right := predicting(labels, 0.9)] * 8], labels)
    assert epochs[5].logs["robust/correction"] > 0.5
    close(epochs[-1].gradient, right - F.one_hot(labels))
    assert "ended on the labels as they are" in said[0]


def test_a_shift_of_the_predictions_towards_one_class_is_undone():
    clean, noisy = planted(PAIRS, 3000)
    probs = F.normalize(unsure(clean) * torch.tensor([8, 1, 1]), p=1)
    found = weights_in(robust_play([probs] * 16, noisy)[1][-1], probs, noisy)
    assert found[noisy != clean].max() < 0.5 < 1.1 < found[noisy == clean].min()


def test_a_row_whose_label_has_changed_is_trained_on_as_it_is():
    clean, noisy = planted(PAIRS)
    robust, _ = robust_play([unsure(clean)] * 4, noisy, inputs=clusters(clean))
    other = (noisy + 1) % 3
    robust.observe(step := ln.Step(unsure(clean).log(), other, other >= 0, torch.arange(900)))
    close(robust.target(step) * robust.weight(step)[:, None], F.one_hot(other))


def withheld_in(epoch):
    return epoch.gradient.abs().sum(1) == 0


def test_a_probe_of_the_inputs_teaches_classes_that_the_network_knows_nothing_of():
    clean, noisy = planted(PAIRS)
    guess = (0.01 * torch.randn(900, 3)).softmax(1).double()
    robust, epochs = robust_play([guess, guess], noisy, inputs=clusters(clean))
    assert robust.estimate.rate == pytest.approx(0.3, abs=0.01)
    trained = ~withheld_in(epochs[1])
    assert (guess - epochs[1].gradient)[trained, clean[trained]].mean() > 0.95


@pytest.mark.parametrize(("size", "count"), [(900, 0.125 * 270), (40_000, 1000)])
def test_a_few_labels_are_withheld_while_the_probe_teaches_and_the_log_has_their_agreement(size, count):
    clean, noisy = planted(PAIRS, size)
    _, epochs = robust_play([unsure(clean)] * 3, noisy, inputs=clusters(clean))
    assert not withheld_in(epochs[0]).any()
    withheld = withheld_in(epochs[1])
    assert withheld.sum() == pytest.approx(count, rel=0.15)
    assert torch.equal(withheld, withheld_in(epochs[2]))
    close(epochs[2].logs["robust/withheld_agreement"], (clean == noisy)[withheld].float().mean())


def taught(network, size=9000):
    """How many of the last targets are right, where the classes overlap so that the probe is often wrong."""
    torch.manual_seed(0)
    clean, noisy = planted(PAIRS, size)
    script = network(clean, noisy)
    last = robust_play(script, noisy, inputs=clusters(clean, 2.0))[1]
    probs, trained = script[-1](last) if callable(script[-1]) else script[-1], ~withheld_in(last[-1])
    return float(((probs - last[-1].gradient).argmax(1) == clean)[trained].float().mean())


def test_withheld_labels_move_the_weight_to_a_network_that_is_better_than_the_probe():
    assert taught(lambda clean, _: [predicting(clean, 0.7)] * 4) > 0.98


def test_a_network_that_begins_to_memorise_is_read_as_it_was_before():
    def memorising(clean, noisy):
        def late(epochs):
            # It fits the labels that it trains on, and loses its way on the others.
            return predicting(noisy.where(~withheld_in(epochs[1]), torch.arange(len(noisy)) // 7 % 3), 0.95)

        return [*[predicting(clean, 0.7)] * 3, *[late] * 6]

    assert taught(memorising) > 0.98


def test_a_label_counts_for_less_once_the_network_is_past_its_best():
    clean, noisy = planted(PAIRS, 9000)
    early = predicting(clean, 0.7)

    def late(epochs):
        return predicting(noisy.where(~withheld_in(epochs[1]), torch.arange(9000) // 7 % 3), 0.95)

    def on_wrong_labels(script):
        epochs = robust_play(script, noisy, inputs=clusters(clean, 2.0))[1]
        probs = script[-1](epochs) if callable(script[-1]) else script[-1]
        targets = F.normalize(probs - epochs[-1].gradient, p=1)
        others = (noisy + 1) % 3
        return targets[torch.arange(9000), others][~withheld_in(epochs[-1])].mean()

    # No class is given this label but by the 10 evenly spread ones that T starts from, and a root raises that chance.
    assert on_wrong_labels([*[early] * 3, *[late] * 6]) > 3 * on_wrong_labels([early] * 9)


def test_a_probe_of_pictures_vouches_for_noise_that_the_network_has_memorised_and_only_weighs_labels():
    clean, noisy = planted(PAIRS)
    probs = predicting(noisy, 0.6)
    robust, epochs = robust_play([probs] * 2, noisy, inputs=clusters(clean).view(-1, 2, 3))
    weights = weights_in(epochs[1], probs, noisy)
    assert robust.correction == 1
    assert weights[noisy != clean].mean() < 0.3 * weights[noisy == clean].mean()


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.3, 0.0])
def test_a_cnn_that_memorises_small_pictures_at_once_is_kept_from_it_by_their_probe(rate):
    digits = load_digits()
    pictures, clean = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    data, accuracies = TensorDataset(pictures[::2], corrupt_labels(clean[::2], pair_flip_transition(10, rate))), []
    for callbacks in ([], [robust := ln.RobustTrainingCallback()]):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), MLP(576, 10, 128))
        module = ln.NoisyClassifier(network, 10, optimizer=partial(torch.optim.Adam, lr=3e-3))
        trainer(*callbacks, max_epochs=20).fit(module, loader(data, 32))
        accuracies.append((module.eval()(pictures[1::2]).argmax(1) == clean[1::2]).float().mean())
    assert accuracies[1] > accuracies[0] + (0.15 if rate else -0.01)
    assert robust.correction == bool(rate)


@pytest.mark.parametrize("columns", [10, 20])
def test_clean_labels_that_a_probe_cannot_read_and_a_network_is_slow_to_learn_are_left_alone(columns):
    inputs = torch.randn(3000, columns)
    labels = (inputs[:, :3].prod(1) > 0).long()
    # On a plateau: steadily wrong on three rows in ten, and as sure of those as of the rest.
    plateau = 0.25 + 0.5 * F.one_hot(labels ^ (torch.rand(3000) < 0.3)).double()
    robust, epochs = robust_play([plateau] * 24, labels, inputs=inputs)
    assert not any(epoch.logs["robust/correction"] + epoch.logs["robust/noise_rate_low"] for epoch in epochs)
    assert robust.estimate.caveat


@pytest.mark.parametrize(
    ("accuracy", "spread"), [(0.53, 0.0), (0.55, 0.0), (0.56, 0.0), (0.53, 2.0), (0.55, 2.0), (0.55, 4.0)]
)
def test_a_probe_that_is_barely_above_chance_sees_no_noise_however_sure_it_is(accuracy, spread):
    """Its confidence says nothing about its mistakes, just as if nearly half of the labels were flipped."""
    labels, sureness = torch.arange(5000) % 2, (7 + spread * torch.rand(5000, 1)).sigmoid()
    said = F.one_hot(labels ^ (torch.rand(5000) > accuracy)).float()
    assert not ProbeVerdict.of(TopPredictions.from_dense((1 - said).lerp(said, sureness), labels), 2).sees_noise


def mistaken(share):
    """Predictions of clean labels that are wrong for this share of the rows, and as sure of those as of the rest."""
    rows = torch.arange(900)
    return predicting((rows + (rows < 900 * share)) % 3, 0.7)


@pytest.mark.parametrize(
    ("script", "is_certain"),
    [
        ([mistaken(0.2), mistaken(0.2)], True),
        # The mistakes are still falling fast, so they are the network's own.
        ([mistaken(0.45), mistaken(0.2)], False),
        # They were steady for a moment, on a plateau that the network then left.
        ([mistaken(0.3), mistaken(0.3), mistaken(0.0)], False),
        # It is far less sure than it is right, so it is underfitted.
        ([mistaken(0.2).pow(0.2).log().softmax(1)] * 2, False),
    ],
    ids=["steady", "falling", "plateau", "underconfident"],
)
def test_disputes_are_reported_as_certain_noise_only_if_the_network_has_learned(script, is_certain):
    robust, _ = robust_play(script, torch.arange(900) % 3)
    assert (robust.estimate.interval[0] > 0.1) == is_certain
    assert (robust.estimate.caveat is None) == is_certain


@pytest.mark.slow
def test_clean_labels_that_only_the_network_can_learn_are_left_alone():
    inputs = torch.randn(4000, 30)
    labels, accuracies = ((inputs[:, 0] > 0) ^ (inputs[:, 1] > 0)).long(), []
    for callback in (audit := ln.LabelAuditCallback(), ln.RobustTrainingCallback()):
        torch.manual_seed(0)
        module = ln.NoisyClassifier(MLP(30, 2, 128), 2, optimizer=partial(torch.optim.Adam, lr=3e-3))
        trainer(callback, max_epochs=20).fit(module, loader(TensorDataset(inputs[:2000], labels[:2000]), 64))
        accuracies.append((module(inputs[2000:]).argmax(1) == labels[2000:]).float().mean())
    assert accuracies[1] > accuracies[0] - 0.02
    assert audit.result.noise_interval[0] < 0.02
    assert audit.result.caveat or audit.result.noise_rate < 0.1


def test_the_closing_message_tells_what_it_did_and_not_what_it_would_do_next(monkeypatch):
    said, (clean, noisy) = [], planted(PAIRS)
    monkeypatch.setattr("lightning_noisy.callbacks._robust_training.rank_zero_info", said.append)
    for epochs in (1, 2):
        assert robust_play([unsure(clean)] * epochs, noisy, inputs=clusters(clean))[0].correction == 1
    assert ["with 30% of the labels weighed down" in line for line in said] == [False, True]


def test_a_rare_class_keeps_its_labels_mass_once_they_are_corrected():
    # Half of the rare label's rows are of other classes.
    rows = torch.arange(2520)
    clean = (rows % 2).where(rows < 2400, 2)
    noisy = clean.where(rows >= 120, 2)
    robust, _ = robust_play([probs := predicting(clean, 0.95)] * 3, noisy, inputs=clusters(clean))
    robust.observe(step := ln.Step(probs.log(), noisy, noisy >= 0, rows))
    mass = (robust.target(step) * robust.weight(step)[:, None])[:, 2]
    assert mass.sum() == pytest.approx(240, rel=0.05)
    assert mass[clean == 2].sum() > 0.7 * 240


def test_a_class_that_the_probe_cannot_see_keeps_its_labels():
    clean, noisy = planted(pair_flip_transition(4, 0.3), 2000)
    # The last class has the inputs of the first, which is three times as common.
    keep = (clean < 3) | (torch.arange(2000) < 660)
    clean, noisy = clean[keep], noisy[keep]
    probs = 0.025 + 0.9 * F.one_hot(clean % 3, 4).double()
    robust, _ = robust_play([probs] * 3, noisy, inputs=clusters(clean % 3))
    robust.observe(step := ln.Step(probs.log(), noisy, noisy >= 0, torch.arange(len(noisy))))
    assert robust.correction == 1
    assert (robust.target(step)[noisy == 3, 3] > 0.99).all()


def test_it_reports_the_rate_with_an_interval():
    fit = ROBUST.build(Problem(size=2000, noise_rate=0.3, batch_size=128), adam).run(max_epochs=10, validate=False)
    logged = fit.trainer.callback_metrics
    assert logged["robust/noise_rate"] == pytest.approx(0.3, abs=0.05)
    assert logged["robust/noise_rate_low"] < 0.3 < logged["robust/noise_rate_high"]
    assert fit.method.correction == 1


def test_on_clean_labels_it_steps_aside():
    labels = torch.arange(400) % 3
    data, robust = (
        TensorDataset(6 * torch.eye(6)[labels] + torch.randn(400, 6), labels),
        ln.RobustTrainingCallback(average_weights=False),
    )
    assert torch.equal(fitted(None, robust, data=data, max_epochs=5), fitted(data=data, max_epochs=5))
    assert robust.correction == 0


def test_it_undoes_pair_flips_that_nearly_outvote_the_truth():
    clean = torch.arange(3000) % 3
    inputs = 4 * torch.eye(6)[clean] + torch.randn(3000, 6)
    module, robust = UserModule(), ln.RobustTrainingCallback()
    trainer(robust, max_epochs=12).fit(
        module, loader(TensorDataset(inputs, corrupt_labels(clean, pair_flip_transition(3, 0.4))), 100)
    )
    assert module(inputs).softmax(1)[torch.arange(3000), clean].mean() > 0.9
    close(robust.estimate.transition, pair_flip_transition(3, 0.4), 0.08)


def test_a_rare_class_is_kept():
    problem = Problem(size=2000, noise_rate=0.2, batch_size=64, shares=[20, 20, 20, 1])
    module = ROBUST.build(problem, adam).run(max_epochs=15, validate=False).module
    inputs, _, clean = problem.draw(5000, 3)
    assert (module(inputs).argmax(1)[clean == 3] == 3).float().mean() > 0.3


def test_a_class_that_is_never_predicted_is_named():
    robust = ln.RobustTrainingCallback()
    with pytest.warns(UserWarning, match="hardly ever predicts class 2"):
        fitted(lambda m, x, y: F.cross_entropy(m(x) - torch.tensor([0, 0, 99]), y), robust)
    assert robust.classes_at_risk == [2]


def test_checkpoints_hold_the_average_and_training_does_not_feel_it():
    module, robust, saver = UserModule(), ln.RobustTrainingCallback(), ModelCheckpoint(".")
    trainer(robust, saver, enable_checkpointing=True).fit(module, loader())
    unaveraged = fitted(None, ln.RobustTrainingCallback(average_weights=False))
    assert torch.equal(weights(UserModule.load_from_checkpoint(saver.best_model_path)), weights(module))
    assert not torch.equal(weights(module), unaveraged)
    robust._average._swap.swap_out(module)
    assert torch.equal(weights(module), unaveraged)


def test_a_users_own_weight_averaging_takes_over():
    results = [
        fitted(None, ln.RobustTrainingCallback(average_weights=flag), WeightAveraging()) for flag in (True, False)
    ]
    assert torch.equal(*results)


def test_the_average_hardly_lags_in_a_short_run():
    def lag(**options):
        module, robust = UserModule(), ln.RobustTrainingCallback(**options)
        trainer(robust).fit(module, loader(dataset(200)))
        return weights(module)

    start, last = weights(UserModule()), lag(average_weights=False)
    assert 0 < (lag() - last).norm() < 0.02 * (last - start).norm()


@pytest.mark.parametrize(("classes", "most"), [(3, 130), (1000, 100)])
def test_state_is_about_a_hundred_bytes_per_example_and_there_is_no_extra_pass(classes, most):
    """A probe takes 30 more. The margins of the fit's one posterior, which the audit reads, take another 8."""
    robust, module, calls = (
        ln.RobustTrainingCallback(average_weights=False),
        ln.NoisyClassifier(torch.nn.Linear(6, classes), classes),
        [],
    )
    module.model.register_forward_hook(lambda *_: calls.append(1))
    trainer(robust).fit(module, loader(dataset(1201), 400))
    held = filter(torch.is_tensor, tree_leaves(robust.state_dict()))
    assert 60 < sum(value.nbytes for value in held if value.shape[:1] in ((1201,), (1202,))) / 1202 - 8 <= most
    assert len(calls) == 8
