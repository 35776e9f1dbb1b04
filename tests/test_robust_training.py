import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, fitted, loader, trainer, weights
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.noise import corrupt_labels, pair_flip_transition
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, adam

ROBUST = Subject(ln.RobustTrainingCallback)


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
