from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import P, T, UserModule, Y, close, dataset, fitted, loader, step_of, trainer, weights
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from scripts import clusters, planted, play, predicting
from test_label_correction import Scripted, epoch_losses, scripted_losses
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.losses import GCELoss
from lightning_noisy.networks import MLP
from lightning_noisy.noise import corrupt_labels, pair_flip_transition
from lightning_noisy.parts import LabelPosterior
from lightning_noisy.parts._withheld import WithheldLabels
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


def test_under_clear_noise_it_trains_on_the_posterior_of_the_recent_predictions():
    clean, noisy = planted(PAIRS)
    first, last = predicting(clean, 0.7), predicting(clean, 0.9)
    robust, epochs = robust_play([first, first, last], noisy)
    close(robust.estimate.transition, PAIRS, 0.02)
    assert [epoch.logs["robust/correction"] for epoch in epochs] == [0, 1, 1]
    close(epochs[1].gradient, first - F.one_hot(noisy))
    posterior = F.normalize(((0.49 + 0.7) * 0.3 * first + 0.3 * last) * PAIRS.T[noisy], p=1)
    close(epochs[2].gradient, last - posterior, 0.01)


def test_a_probe_of_the_inputs_corrects_labels_that_the_network_knows_nothing_of():
    clean, noisy = planted(PAIRS)
    guess = (0.01 * torch.randn(900, 3)).softmax(1).double()
    robust, epochs = robust_play([guess, guess], noisy, inputs=clusters(clean))
    assert robust.estimate.rate == pytest.approx(0.3, abs=0.01)
    assert (guess - epochs[1].gradient)[torch.arange(900), clean].mean() > 0.98


@pytest.mark.parametrize("measured", [False, True])
def test_the_probe_gives_way_only_to_a_network_that_is_better_on_withheld_labels(measured):
    clean, noisy = planted(PAIRS, 6000 if measured else 900)
    script = [predicting(torch.randint(3, clean.shape), 0.34), *(predicting(clean, 0.7 + k / 50) for k in range(4))]
    robust, _ = robust_play(script, noisy, inputs=clusters(clean, 2.5))
    assert robust.correction > 0.5
    assert (robust.estimate.disagreement < 0.305) == measured


def mistaken(share):
    """Predictions of clean labels that are wrong for this share of the rows, and as sure of those as of the rest."""
    rows = torch.arange(900)
    return predicting((rows + (rows < 900 * share)) % 3, 0.7)


@pytest.mark.parametrize(
    ("script", "corrects"),
    [
        ([mistaken(0.2), mistaken(0.2)], True),
        # The mistakes are still falling fast, so they are the network's own.
        ([mistaken(0.45), mistaken(0.2)], False),
        # It is far less sure than it is right, so it is underfitted.
        ([mistaken(0.2).pow(0.2).log().softmax(1)] * 2, False),
    ],
    ids=["steady", "falling", "underconfident"],
)
def test_disputes_count_as_noise_only_if_the_network_has_learned(script, corrects):
    robust, _ = robust_play(script, torch.arange(900) % 3)
    assert robust.correction == corrects
    assert (robust.estimate.caveat is None) == corrects


def test_predictions_no_better_than_chance_correct_nothing():
    # Mostly the commoner class, at random: steady, as sure as it is right, and with its surest rows disputed too.
    labels, guesses = ((torch.rand(9000) < 0.25).long() for _ in range(2))
    robust, _ = robust_play([F.one_hot(guesses).double() * 0.4 + 0.3] * 2, labels)
    assert (robust.correction, robust.estimate.interval[0]) == (0, 0)
    assert robust.estimate.caveat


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


def unsure_play(late, count=4, labels=None):
    """Only the least sure fifth is disputed, so no noise is certain. ``late`` takes over from the third epoch."""
    rows = torch.arange(3000)
    labels, confidence = rows % 3 if labels is None else labels, torch.linspace(0.99, 0.4, 3000)[:, None]
    early, fitted = predicting((labels + (rows >= 2400)) % 3, confidence), predicting(labels, confidence.clamp_min(0.9))
    script = [early, early, *[lambda epochs: late(early, fitted, withheld_in(epochs[1])[:, None])] * count]
    return (labels, script, *robust_play(script, labels))


def only_memorises(early, fitted, withheld):
    return early.where(withheld, fitted)


@pytest.mark.parametrize(
    ("late", "count", "held"),
    [(only_memorises, 1, False), (only_memorises, 4, True), (lambda early, fitted, withheld: fitted, 4, False)],
    ids=["too-soon", "memorises", "learns"],
)
def test_with_no_certain_noise_it_holds_a_network_only_once_that_has_stalled(late, count, held):
    *_, robust, _ = unsure_play(late, count)
    assert (robust.correction, robust._caution) == (0, 0.9 * held)
    close(robust._elr_weight, 0.6 * held)


def test_the_regulariser_lets_go_of_a_held_network_that_is_surer_than_it_is_right():
    def certain(early, fitted, withheld):
        return predicting(only_memorises(early, fitted, withheld).argmax(1), 0.999)

    *_, robust, _ = unsure_play(certain, 12)
    assert robust.posterior.overconfidence > 0.15
    assert (robust._caution, robust._elr_weight) == (0.9, 0)


def test_a_network_that_gets_worse_has_stalled_whatever_it_seems_to_gain():
    def stalled(right):
        part = WithheldLabels()
        for count in right:
            disputes = torch.stack([torch.ones(1000, dtype=torch.bool), torch.arange(1000) >= count])
            part.measure(disputes, disputes)
        return part.stalled

    assert stalled([800, 760, 760, 760, 760])
    assert not stalled([800, 790, 790, 790, 790])


def test_a_network_on_a_plateau_has_not_stalled():
    part = WithheldLabels()
    for right in (540, 500, 500, 500, 500):
        disputes = torch.stack([torch.arange(1000) >= 700, torch.arange(1000) >= right])
        part.measure(disputes, disputes)
    assert (part.stalled, part.is_behind) == (False, True)


def test_it_warns_if_it_held_a_network_that_ends_behind_the_probe(monkeypatch, recwarn):
    unsure_play(only_memorises)
    assert not recwarn
    monkeypatch.setattr(WithheldLabels, "is_behind", True)
    with pytest.warns(UserWarning, match="plain training may be much better"):
        unsure_play(only_memorises)


def test_a_held_network_does_not_talk_the_estimate_down(monkeypatch):
    labels, script, *_ = unsure_play(only_memorises, 0)
    monkeypatch.setattr(LabelPosterior, "holding", property(lambda self: float(len(self.tracker._disputed) > 1)))
    # Held, it grows surer that the disputed labels are wrong.
    sure = predicting(script[0].argmax(1), 0.999)
    robust, audit = ln.RobustTrainingCallback(average_weights=False), ln.LabelAuditCallback()
    play([robust, audit], [*script, *[sure] * 12], labels)
    assert robust.posterior.tracker.trusted_epoch > audit.tracker.trusted_epoch
    assert robust.estimate.rate == pytest.approx(audit.result.noise_rate, abs=0.01)
    assert robust.posterior.tracker._noise.rate > robust.estimate.rate + 0.02


def withheld_in(epoch):
    return epoch.gradient.abs().sum(1) < 1e-9


def memorised_play(memorises, inputs=None, strength=3.0):
    """From the fifth epoch on, the network fits every label that it is trained on."""
    clean, noisy = planted(PAIRS, 3000)

    def late(epochs):
        return predicting(noisy.where(~withheld_in(epochs[1]) & memorises, clean), 0.9)

    script = [*[predicting(clean, 0.7)] * 4, *[late] * 4]
    return clean, noisy, *robust_play(script, noisy, strength, inputs=inputs and clusters(clean, inputs))


@pytest.mark.parametrize(("size", "share"), [(900, 0), (3000, 0.05), (60_000, 600 / 18_000)])
def test_labels_are_withheld_only_if_enough_are_disputed_to_measure_by(size, share):
    clean, noisy = planted(PAIRS, size)
    _, epochs = robust_play([predicting(clean, 0.7)] * 3, noisy)
    assert not withheld_in(epochs[0]).any()
    assert withheld_in(epochs[1]).float().mean() == pytest.approx(share, abs=0.001)
    assert torch.equal(withheld_in(epochs[1]), withheld_in(epochs[2]))


@pytest.mark.parametrize(("memorises", "distance", "expected"), [(False, 6, 0), (True, 6, 3), (True, None, 3 / 5)])
def test_the_regulariser_waits_for_memorisation_and_is_weak_for_a_network_that_beats_the_probe(
    memorises, distance, expected
):
    *_, epochs = memorised_play(memorises, distance)
    assert epochs[3].logs["robust/regulariser"] == 0
    close(epochs[-1].logs["robust/regulariser"], expected)


def test_the_regulariser_has_its_worked_value():
    (clean, noisy, _, weak), (*_, none) = (memorised_play(True, strength=strength) for strength in (3, 0))
    kept = ~withheld_in(none[1])
    late, early = predicting(noisy.where(kept, clean), 0.9), predicting(clean, 0.7)
    recent = (1 - 0.7**4) * (0.7**4 * early + late)
    close(weak[-1].loss - none[-1].loss, 3 / 5 * (kept * (1 - (recent * late).sum(1)).log()).mean())


def test_once_it_memorises_the_target_leans_on_the_prior():
    # The classes overlap, so that the label has a say in the posterior.
    def label_share(memorises):
        torch.manual_seed(0)
        clean, noisy, robust, _ = memorised_play(memorises, 2.5, strength=0)
        robust.observe(step := step_of(predicting(clean, 0.7).log(), noisy))
        prior, posterior, *_ = robust.posterior.beliefs(step, robust._recent)
        kept = ~robust.posterior.withheld(step)
        return float((robust.target(step) - prior)[kept].abs().sum() / (posterior - prior)[kept].abs().sum())

    close([label_share(False), label_share(True)], [1, 0.1], 0.03)


def test_withheld_labels_move_the_weight_to_the_better_model():
    clean, noisy = planted(PAIRS, 9000)
    right, wrong = predicting(clean, 0.9), predicting((clean + 2) % 3, 0.9)
    # The tracker keeps the early predictions, and the recent ones turn bad.
    _, epochs = robust_play([right, right, right, wrong, wrong, wrong, wrong], noisy, strength=0)
    kept = ~withheld_in(epochs[1])
    assert ((wrong - epochs[-1].gradient)[torch.arange(9000), clean][kept]).mean() > 0.9


def test_the_labels_of_a_class_that_is_not_predicted_are_believed():
    clean, noisy = planted(T)
    probs = predicting(clean % 2, 0.7)
    with pytest.warns(UserWarning, match="hardly ever predicts class 2"):
        robust, epochs = robust_play([probs] * 3, noisy)
    assert robust.correction > 0.5
    assert "hardly ever predicts class 2" in robust.estimate.caveat
    close((probs - epochs[2].gradient)[noisy == 2, 2].min(), 1)


@pytest.mark.parametrize(("every", "held"), [(3, 1.0), (11, 0.45)])
def test_a_believed_class_is_held_as_far_as_its_labels_make_up_the_disputed(every, held, monkeypatch):
    monkeypatch.setattr("lightning_noisy.parts._label_posterior.unlearned_classes", lambda _: torch.arange(3) == 2)
    rows = torch.arange(3000)
    labels, script, robust, _ = unsure_play(only_memorises, labels=(rows % 2).where(rows % every > 0, 2))
    robust.observe(step := step_of(script[0].log(), labels))
    prior = robust.posterior.beliefs(step, robust._recent).prior
    trained = (labels == 2) & ~robust.posterior.withheld(step)
    close((1 - robust.target(step)[trained, 2]).sum() / (1 - prior[trained, 2]).sum(), 0.9 * held, 0.03)


def test_the_closing_message_tells_what_it_did_and_not_what_it_would_do_next(monkeypatch):
    said, (clean, noisy) = [], planted(PAIRS)
    monkeypatch.setattr("lightning_noisy.callbacks._robust_training.rank_zero_info", said.append)
    for epochs in (2, 3):
        assert robust_play([predicting(clean, 0.7)] * epochs, noisy)[0].correction == 1
    assert ["It corrected for them" in line for line in said] == [False, True]


def test_a_shift_of_the_predictions_towards_one_class_is_undone():
    clean, noisy = planted(PAIRS)
    probs = F.normalize(predicting(clean, 0.8) * torch.tensor([4, 1, 1]), p=1)
    _, epochs = robust_play([probs] * 3, noisy)
    close((probs - epochs[2].gradient).mean(0), [1 / 3] * 3, 0.02)


@pytest.mark.parametrize("weighted", [False, True])
def test_class_weights_still_balance_the_classes_once_the_labels_are_corrected(weighted):
    # Half of the rare label's rows are of other classes.
    rows = torch.arange(1260)
    clean = (rows % 2).where(rows < 1200, 2)
    noisy = clean.where(rows >= 60, 2)
    weights = (420 / noisy.bincount() if weighted else torch.ones(3)).double()
    probs = F.normalize(predicting(clean, 0.95) * weights, p=1)
    robust, _ = robust_play([probs] * 4, noisy, weights=weights if weighted else None)
    robust.observe(step := step_of(probs.log() - weights.log(), noisy))
    mass = robust.target(step) * (1 if robust.weight(step) is None else robust.weight(step)[:, None])
    assert mass.sum(0)[2] == pytest.approx(120 if weighted else 60, rel=0.15)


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
    """The probe of a small dataset takes 30 more."""
    robust, module, calls = (
        ln.RobustTrainingCallback(average_weights=False),
        ln.NoisyClassifier(torch.nn.Linear(6, classes), classes),
        [],
    )
    module.model.register_forward_hook(lambda *_: calls.append(1))
    trainer(robust).fit(module, loader(dataset(1201), 400))
    held = filter(torch.is_tensor, tree_leaves(robust.state_dict()))
    assert 60 < sum(value.nbytes for value in held if value.shape[:1] in ((1201,), (1202,))) / 1202 <= most
    assert len(calls) == 8
