"""FineTuningModule, on a small network whose first layer stands for a pretrained encoder."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import trainer
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_noisy as ln


def clusters(size=300, noise=0.3, distance=4.0, shares=(1.0, 1.0, 1.0), seed=0):
    generator = torch.Generator().manual_seed(seed)
    true = torch.multinomial(torch.tensor(shares), size, True, generator=generator)
    x = torch.randn(size, 6, generator=generator) + distance * F.one_hot(true, 6)
    other = (true + torch.randint(1, len(shares), (size,), generator=generator)) % len(shares)
    return x, other.where(torch.rand(size, generator=generator) < noise, true), true


def network(classes=3, *middle):
    body = nn.Linear(6, 6)
    body.weight.data, body.bias.data = torch.eye(6), torch.zeros(6)
    return nn.Sequential(body, *middle, nn.Linear(6, classes))


class Watched(ln.FineTuningModule):
    def compute_loss(self, step):
        loss = super().compute_loss(step)
        self.steps = [*getattr(self, "steps", []), (step.ids, step.probs, *self._beliefs, loss.detach())]
        return loss


def fit(module, x, y, validation=None, callbacks=(), epochs=1, size=None):
    held_out = validation and DataLoader(TensorDataset(*validation), 64)
    trainer(*callbacks, max_epochs=epochs).fit(module, DataLoader(TensorDataset(x, y), size or len(x)), held_out)
    return module


def accuracy(module, x, true):
    return float((module.eval()(x).argmax(1) == true).float().mean())


def test_the_targets_are_the_revised_prior_times_the_likelihood():
    x, y, true = clusters()

    class Start(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if not trainer.global_step:
                self.prior = module.posterior._start.to_dense(3)

    module = fit(Watched(network(), 3, lr=0.05), x, y, callbacks=[start := Start()], epochs=4)
    prior, beliefs = start.prior, module.posterior
    assert beliefs.noise_rate == pytest.approx(float((y != true).float().mean()), abs=0.03)
    assert beliefs._likelihoods.diagonal().tolist() == pytest.approx([0.7] * 3, abs=0.08)
    schedule = [(0.9, 1.5), (0.7, 2), (0.5, 2), (0.5, 2)]
    for (_, probs, target, weights, loss), (rate, power) in zip(module.steps, schedule, strict=True):
        prior = prior.lerp(probs, rate)
        wanted = F.normalize((prior + 1e-6) ** power * beliefs._likelihoods[y], p=1)
        assert torch.allclose(target, wanted, atol=1e-5)
        assert float(loss) == pytest.approx(float(-(wanted * probs.log()).sum(1).mean()), abs=1e-4)
        assert weights is None
    assert (target.argmax(1) == true).float().mean() > 0.97


def test_the_frozen_stage_is_a_classifier():
    x, y, true = clusters()
    # A feature that never varies must not be scaled up.
    x[:, 5] = 3
    module = fit(ln.FineTuningModule(network(), 3, lr=1e-9), x, y)
    assert accuracy(module, x, true) > 0.97
    assert accuracy(module, x + torch.eye(6)[5] / 100, true) > 0.97


def test_weak_features_overturn_no_more_labels_than_an_audit_would_flag():
    x, y, _ = clusters(600, noise=0, distance=1.2)
    module = fit(Watched(network(), 3), x, y)
    assert accuracy(module, x, y) < 0.72
    assert module.posterior._likelihoods.diagonal().mean() > 0.78
    assert (module.steps[0][2].argmax(1) != y).sum() <= ln.find_label_issues(y, features=x).flagged.sum()


@pytest.mark.parametrize(("distance", "power"), [(2.4, 1.5), (1.2, 1.0)])
def test_with_no_certain_noise_only_a_good_prior_is_sharpened(distance, power):
    x, y, _ = clusters(600, noise=0, distance=distance)
    module = fit(Watched(network(), 3), x, y)
    beliefs, (_, _, target, _, _) = module.posterior, module.steps[0]
    assert beliefs._certainty == 0
    wanted = F.normalize((beliefs._prior.values.to_dense(3) + 1e-6) ** power * beliefs._likelihoods[y], p=1)
    assert torch.allclose(target, wanted, atol=1e-5)


def test_a_hard_rare_class_keeps_its_share():
    x, _, true = clusters(600, noise=0, shares=(5.0, 5.0, 1.0))
    # The rare class lies within the first, and only the other two have wrong labels.
    x[true == 2] += torch.tensor([4.0, 0, -3, 0, 0, 0])
    y = true.where((torch.rand(600, generator=torch.Generator().manual_seed(5)) > 0.2) | (true == 2), 1 - true)
    module = fit(Watched(network(), 3, lr=0.02), x, y, epochs=10)
    assert module.steps[-1][2][:, 2].sum() > 0.75 * (y == 2).sum()


def test_features_at_chance_leave_the_labels_alone():
    x, y, _ = clusters(distance=0, seed=2)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        module = fit(Watched(network(), 3), x, y)
    assert any("say nothing about the labels" in str(own.message) for own in said)
    assert torch.allclose(module.steps[0][2], F.one_hot(y).float())


@pytest.mark.parametrize("rate", [1000.0, 0.05])
def test_the_stage_that_validates_better_is_kept(rate):
    # The first layer hides the third class, which fine-tuning can bring out.
    (x, y, _), (held, _, true), model = clusters(noise=0.1), clusters(seed=1), network(3, nn.Tanh())
    model[0].weight.data[1:3] = torch.eye(6)[3:5]
    module = fit(ln.FineTuningModule(model, 3, lr=rate), x, y, (held, true), epochs=1 if rate > 1 else 4, size=32)
    assert module.kept == ("frozen" if rate > 1 else "fine-tuned")
    assert 0.55 < module.frozen_accuracy < 0.75
    assert accuracy(module, held, true) == pytest.approx(max(module.frozen_accuracy, module.fine_tuned_accuracy))
    assert bool(model[0].weight[1:3, 1:3].any()) == (rate < 1)


def test_the_last_epoch_is_kept_if_asked_for():
    (x, y, _), (held, _, true), model = clusters(noise=0.1), clusters(seed=1), network(3, nn.Tanh())
    module = fit(ln.FineTuningModule(model, 3, lr=1000.0, keep_frozen=False), x, y, (held, true), epochs=1, size=32)
    assert (module.kept, module.frozen_accuracy) == ("fine-tuned", None)
    assert model[0].weight.abs().max() > 100


def test_batch_norm_keeps_its_statistics_and_the_rate_follows_the_weights():
    (x, y, _), rates = clusters(), []
    model = network(3, nn.BatchNorm1d(6), nn.Dropout(0.1), nn.Linear(6, 6)).eval()
    for layer, size in zip(model[::3], (0.05, 0.05), strict=True):
        layer.weight.data = size * torch.randn(6, 6).sign()

    class Rates(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            rates.append(trainer.optimizers[0].param_groups[0]["lr"] / 5e-5)
            assert (model[1].training, model[2].training) == (False, True)

    fit(ln.FineTuningModule(model, 3), x, y, (x, y), [Rates()], epochs=2, size=30)
    assert not model[1].running_mean.any()
    assert rates == pytest.approx([1 / 3, 2 / 3, *(step / 18 for step in range(18, 0, -1))])


def test_checked_labels_are_certain_and_teach():
    x, _, true = clusters(600, noise=0)
    # A rule's mistake, which the labels alone cannot show.
    y = true.masked_fill((true == 2) & (x[:, 5] > -0.8), 1)
    verified = dict(enumerate(true[:120].tolist()))
    _, _, target, weights, _ = fit(Watched(network(), 3, verified=verified), x, y).steps[0]
    assert torch.equal(target[:120], F.one_hot(true[:120]).float())
    assert weights.tolist() == [2] * 120 + [1] * 480
    assert (target.argmax(1) == true)[120:].float().mean() > 0.95 > 0.8 > (y == true).float().mean()


def test_it_takes_named_inputs_and_an_output_with_logits():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def forward(self, values, scale):
            return {"logits": self.layers(values * scale)}

    x, y, true = clusters()
    rows = [{"values": row, "scale": torch.ones(1), "labels": label} for row, label in zip(x, y, strict=True)]
    module = ln.FineTuningModule(Classifier(), 3)
    trainer(max_epochs=1, num_sanity_val_steps=1).fit(module, DataLoader(rows, 100), DataLoader(rows, 100))
    assert module.frozen_accuracy == pytest.approx(float((y == true).float().mean()), abs=0.02)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ln.FineTuningModule(nn.Sequential(network(), nn.LogSoftmax(1)), 3), "does not end in a linear layer"),
        (lambda: ln.FineTuningModule(network(4), 3), "as wide as the number of classes"),
        (lambda: ln.FineTuningModule(network(2), 2), "training labels"),
        (lambda: ln.FineTuningModule(network(), 3, lr=0.1, optimizer=torch.optim.SGD), "default optimiser"),
    ],
)
def test_what_it_cannot_fine_tune_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        fit(make(), *clusters(60)[:2])
