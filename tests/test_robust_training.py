import pytest
import torch
import torch.nn.functional as F
from helpers import P, T, UserModule, Y, close, dataset, fitted, loader, step_of, trainer, weights
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from test_label_correction import Scripted, epoch_losses, scripted_losses
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.losses import GCELoss
from lightning_noisy.noise import corrupt_labels, pair_flip_transition
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, adam

ROBUST = Subject(ln.RobustTrainingCallback)
PAIRS = pair_flip_transition(3, 0.3)


def test_a_module_trains_on_the_loss_it_is_given():
    close(epoch_losses(ln.NoisyClassifier(Scripted([P]), 3, loss=GCELoss()), Y), [0.813555])


def test_a_robust_loss_takes_over_after_its_warm_up():
    close(scripted_losses(ln.RobustLossCallback(GCELoss(), warmup_epochs=1), [P, P], Y), [1.203973, 0.813555])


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


def test_under_clear_noise_it_trains_on_the_posterior_with_a_weak_regulariser():
    (clean, noisy), robust = planted(PAIRS), ln.RobustTrainingCallback()
    first, second = predicting(clean, 0.7), predicting(clean, 0.8)
    seen = scripted_losses(robust, [first, second], noisy)
    close(robust.estimate.transition, PAIRS)
    recent = 0.7 * 0.3 * first + 0.3 * second
    posterior = F.normalize(recent * robust.estimate.smoothed_transition.T[noisy], p=1)
    regulariser = 3 / 5 * (1 - (recent * second).sum(1)).log().mean()
    close(seen, [F.nll_loss(first.log(), noisy), F.cross_entropy(second.log(), posterior) + regulariser])


def test_the_regulariser_waits_for_a_confident_network():
    (clean, noisy), robust = planted(T), ln.RobustTrainingCallback()
    module = ln.NoisyClassifier(Scripted([predicting(clean, 0.55)]), 3)
    epoch_losses(module, noisy, robust)
    logged = module.trainer.callback_metrics
    assert logged["robust/correction"] > 0.4
    close(logged["robust/regulariser"] / logged["robust/correction"], 3 / 5 * 0.75)


@pytest.mark.parametrize(("memorises", "expected"), [(False, 3 / 5), (True, 3)])
def test_the_regulariser_rises_to_full_strength_once_disputed_labels_are_fitted(memorises, expected, monkeypatch):
    monkeypatch.setattr("lightning_noisy.callbacks._robust_training._LEARNING_STEPS", 0)
    clean, noisy = planted(PAIRS)
    last = noisy.where(torch.arange(900) >= 600, clean) if memorises else clean
    module = ln.NoisyClassifier(Scripted([predicting(own, 0.8) for own in (clean, clean, clean, last)]), 3)
    epoch_losses(module, noisy, ln.RobustTrainingCallback())
    logged = module.trainer.callback_metrics
    close(logged["robust/regulariser"] / logged["robust/correction"], expected)


def test_the_labels_of_a_class_that_is_not_predicted_are_believed():
    clean, noisy = planted(T)
    robust, probs = ln.RobustTrainingCallback(strength=0), predicting(clean % 2, 0.8)
    with pytest.warns(UserWarning, match="hardly ever predicts class 2"):
        scripted_losses(robust, [probs], noisy)
    robust.observe(step := step_of(probs.log(), noisy))
    assert robust.correction == 1
    close(robust.target(step)[noisy == 2, 2].min(), 1)


@pytest.mark.parametrize(("epochs", "expected"), [(30, 1), (10, 0)])
def test_noise_on_hard_examples_is_corrected_only_if_it_is_memorised_early(epochs, expected):
    # Wrong labels keep to the examples that the network is least sure of, but for a few.
    rows, robust = torch.arange(900), ln.RobustTrainingCallback()
    clean, hard = rows % 3, (rows >= 720) | (rows // 3 % 100 == 40)
    noisy, confidence = (clean + hard) % 3, torch.linspace(0.9, 0.7, 900)[:, None]
    scripted_losses(robust, memorising(clean, noisy, confidence, epochs), noisy)
    assert robust._tracker.settled
    assert robust.correction == expected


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


@pytest.mark.parametrize("classes", [3, 1000])
def test_state_is_about_a_hundred_bytes_per_example_and_there_is_no_extra_pass(classes):
    robust, module, calls = (
        ln.RobustTrainingCallback(average_weights=False),
        ln.NoisyClassifier(torch.nn.Linear(6, classes), classes),
        [],
    )
    module.model.register_forward_hook(lambda *_: calls.append(1))
    trainer(robust).fit(module, loader(dataset(1201), 400))
    held = filter(torch.is_tensor, tree_leaves([vars(part) for part in robust._walk()]))
    assert 60 < sum(value.nbytes for value in held if value.shape[:1] in ((1201,), (1202,))) / 1202 <= 100
    assert len(calls) == 8
