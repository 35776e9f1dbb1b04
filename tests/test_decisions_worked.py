"""Worked values for decisions inside a method's step, seen through its public names and the loss that it trains on."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import T, UserModule, close, dataset, loader, trainer, weights
from lightning.pytorch import Callback
from scripts import clusters, planted
from test_label_correction import STILL, Scripted, epoch_losses
from torch import nn
from torch.utils.data import TensorDataset

import lightning_noisy as ln


class Readings(Callback):
    """What ``read(module)`` gives after each step."""

    def __init__(self, read):
        self.read = read
        self.values = []

    def on_train_batch_end(self, trainer, module, *_):
        self.values.append(self.read(module))


def linear(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False, dtype=torch.float64)
    layer.weight.data = weight.double()
    return layer


def test_each_dividemix_network_refines_labels_by_the_others_split_and_guesses_the_rest():
    # [row, network]: the first network trusts only row 1, and the second only row 0.
    clean = torch.tensor([[0.1, 0.8], [0.6, 0.3]])

    class Divided(ln.DivideMixModule):
        def begin_epoch(self, run):
            super().begin_epoch(run)
            if run.epoch:
                self.clean.values.copy_(clean)

    probs = torch.tensor([[[0.5, 0.3, 0.2], [0.7, 0.1, 0.2]], [[0.2, 0.6, 0.2], [0.4, 0.25, 0.35]]]).double()
    labels = torch.tensor([1, 0])
    options = {"warmup_epochs": 1, "ramp_epochs": 1, "augment": nn.Identity(), "mixup_alpha": 0}
    module = Divided(*(Scripted([rows] * 2) for rows in probs), 3, distrust_disputed=False, **options)

    expected = 0
    for predicted, labelled, trust in ((probs[0], 0, 0.8), (probs[1], 1, 0.6)):
        refined = trust * F.one_hot(labels[labelled], 3) + (1 - trust) * predicted[labelled]
        guess = probs.mean(0)[1 - labelled]
        expected -= F.normalize(refined**2, p=1, dim=0) @ predicted[labelled].log()
        # Half way up the ramp to a weight of 25.
        expected += 12.5 * (predicted[1 - labelled] - F.normalize(guess**2, p=1, dim=0)).square().mean()
        expected -= (3 * predicted.mean(0)).log().mean()
    close(epoch_losses(module, labels)[1], expected)


def test_promix_relabels_the_surest_rows_that_both_networks_agree_on_up_to_nine_tenths_of_a_batch():
    trusted = []

    class Selected(ln.ProMixModule):
        def begin_epoch(self, run):
            super().begin_epoch(run)
            if run.epoch:
                self.selected.values.copy_((torch.arange(20) < 14)[:, None])

        def note_selection(self, step, *masks):
            trusted.extend(masks)

    # Every label is 0, and the first network is ever surer of class 1. The second disputes that for the last row.
    inputs = torch.arange(20.0).double()[:, None].repeat(1, 2)
    inputs[19, 1] *= -1
    networks = linear(torch.tensor([[0, 0], [1, 0]])), linear(torch.tensor([[0, 0], [0, 1]]))
    module = Selected(*networks, 2, warmup_epochs=1, relabel_share=1, augment=nn.Identity(), optimizer=STILL)
    epoch_losses(module, [0] * 20, epochs=2, inputs=inputs)
    first, second = (mask.nonzero()[:, 0].tolist() for mask in trusted)
    assert first == [*range(14), 15, 16, 17, 18]
    # The second is sure of the last row's given label, which leaves room for one row fewer.
    assert second == [*range(14), 16, 17, 18, 19]


@pytest.mark.parametrize("correction", ["forward", "reweighting"])
def test_ptd_corrects_each_example_by_its_own_matrix(correction):
    clean, labels = planted(T, 90)
    inputs = clusters(clean, 2.0).double()
    network = linear(torch.eye(3, 6))
    module = ln.PTDModule(network, 3, parts=3, epochs=(1, 1, 0), correction=correction, optimizer=STILL).double()
    seen = epoch_losses(module, labels, epochs=2, inputs=inputs)

    matrices = module.transition_at(inputs)
    assert matrices.std(0).max() > 0.02
    probs = network(inputs).softmax(1).detach()
    plain = probs[range(90), labels]
    noisy = (probs[:, None] @ matrices)[range(90), 0, labels]
    losses = -noisy.log() if correction == "forward" else -plain / noisy * plain.log()
    close(seen[1], losses.mean(), 1e-4)


def test_fine_tuning_moves_its_prior_to_the_predictions_and_squares_it():
    targets = []

    class Watched(ln.FineTuningModule):
        def compute_loss(self, step):
            loss = super().compute_loss(step)
            (gradient,) = torch.autograd.grad(len(step.labels) * loss.mean(), step.logits, retain_graph=True)
            targets.append(step.probs - gradient)
            return loss

    clean, labels = planted(0.1 + 0.7 * torch.eye(3), 600)
    inputs = clusters(clean, 3.0).double()
    module = Watched(nn.Sequential(linear(torch.eye(6)), nn.Linear(6, 3).double()), 3, lr=1e-12)
    trainer(max_epochs=16).fit(module, loader(TensorDataset(inputs, labels), 600))
    probs = module(inputs).softmax(1).detach()
    unsure = probs.amin(1) > 0.01
    assert unsure.sum() >= 10

    # The network stands still, so the prior ends at its predictions. What remains is the same for all rows of a label.
    likelihoods = F.normalize(targets[-1] / probs**2, p=1)[unsure]
    for label in range(3):
        close(likelihoods[labels[unsure] == label].std(0), [0] * 3, 2e-3)
    powers = (1.5, 2, 2, 2)
    priors = [F.normalize((q[unsure] / likelihoods) ** (1 / k), p=1) for q, k in zip(targets, powers, strict=False)]
    assert (priors[0] - probs[unsure]).abs().max() > 0.01
    for before, after, rate in zip(priors, priors[1:], (0.7, 0.5, 0.5), strict=False):
        close(after, before.lerp(probs[unsure], rate), 1e-3)


@pytest.mark.parametrize(("epochs", "scale"), [(300, 1e-8), (150, 1e-4), (75, 1e-2), (10, 0.1)])
def test_sop_starts_at_the_papers_scale_raised_to_the_share_of_its_epochs(epochs, scale):
    class OneStep(ln.SOPCallback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    trainer(sop := OneStep(), max_epochs=epochs).fit(UserModule(), loader(dataset(2000)))
    close(sop.absorbed.mean().sqrt() / scale, 1, 0.05)


def test_mentornet_scales_weight_decay_by_the_last_epochs_mean_weight():
    class Graded(ln.MentorNetModule):
        def example_weights(self, step, losses):
            return torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0], [1, 1, 1, 1]])[step.epoch].to(losses)

    optimizer = partial(torch.optim.SGD, lr=0, weight_decay=0.2)
    module = Graded(nn.Linear(6, 3), 3, burn_in=0, dropout=(0, 0), optimizer=optimizer)
    decays = Readings(lambda module: module.trainer.optimizers[0].param_groups[0]["weight_decay"])
    trainer(decays, max_epochs=3).fit(module, loader(dataset(4)))
    close(decays.values, [0.2, 0.15, 0.05])


def test_quantile_pacing_rises_evenly_to_the_clean_share_by_half_way():
    shares = []

    class Counted(ln.SelfPacedCallback):
        def weight(self, step):
            admitted = super().weight(step)
            if admitted is not None:
                shares.append(admitted.float().mean())
            return admitted

    # Every batch has the same losses, so that the running quantile settles within an epoch.
    rows = [column.repeat(60, *[1] * (column.ndim - 1)) for column in dataset(100).tensors]
    pacing = Counted(noise_rate=0.2, warmup_epochs=1, start=0.5)
    module = ln.NoisyClassifier(nn.Linear(6, 3), 3, optimizer=STILL)
    trainer(pacing, max_epochs=5).fit(module, loader(TensorDataset(*rows), 100))
    close(shares[59::60], [0.4, 0.6, 0.8, 0.8], 0.021)


def test_an_items_answers_are_discounted_by_the_design_effect():
    rng = np.random.default_rng(0)
    true = np.arange(2000) % 2
    answers = np.where(rng.random((2000, 21)) < 0.7, true[:, None], 1 - true[:, None])
    # Two items get class 1 from everybody who answers: from 21 annotators, and from 6.
    answers[:2] = 1
    answers[1, 6:] = -100
    probs = ln.aggregate_labels(answers).probs[:2].double()
    # With a correlation of 0.05, n answers count for n / (1 + 0.05 (n - 1)).
    close((probs[:, 1] / probs[:, 0]).log() / math.log(0.7 / 0.3), [21 / 2, 6 / 1.25], 0.4)


def test_averaging_changes_no_step_and_ends_within_the_weights_that_training_passed_through():
    def fit(**options):
        module = UserModule()
        steps = Readings(weights)
        trainer(ln.RobustTrainingCallback(**options), steps, max_epochs=3).fit(module, loader())
        return weights(module), torch.stack(steps.values)

    last, plain_steps = fit(average_weights=False)
    average, steps = fit()
    assert torch.equal(steps, plain_steps)
    assert torch.equal(last, steps[-1])
    assert not torch.equal(average, last)
    shares = torch.linalg.lstsq(steps.T.double(), average.double()).solution
    close(shares @ steps.double(), average)
    close(shares.sum(), 1, 1e-3)
    assert shares.min() > -1e-3
    assert shares.argmax() == len(steps) - 1
