"""Self-paced learning and MentorNet."""

from functools import partial

import pytest
import torch
from helpers import UserModule, close, loader, trainer
from lightning.pytorch import Callback
from test_label_correction import Scripted, epoch_losses, scripted_losses, two_classes
from torch import nn

import lightning_noisy as ln
from lightning_noisy.selection import Mentor, curriculum_weights
from lightning_noisy.selection._curriculum import running_quantile
from lightning_noisy.testing import check_contract
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject, adam

PROBLEM = Problem(size=800, batch_size=64)
_, NOISY, CLEAN = PROBLEM.draw(800, 1)
TRUSTED = torch.where(torch.arange(800) < 200, CLEAN, -100)


class Logged(Callback):
    def __init__(self, name):
        self.name, self.values = name, []

    def on_train_epoch_end(self, trainer, module):
        self.values.append(float(trainer.callback_metrics.get(self.name, torch.nan)))


def test_the_running_quantile_starts_at_the_first_and_skips_empty_batches():
    first = running_quantile(None, torch.tensor([4, torch.inf, 0, 2]), 0.5, 0.5)
    second = running_quantile(first, torch.tensor([6.0]), 0.5, 0.5)
    close(torch.stack([first, second, running_quantile(second, torch.tensor([torch.nan]), 0.5, 0.5)]), [2, 4, 4])


def with_losses(losses):
    """Predictions that have these losses when the label is 0."""
    return two_classes(torch.tensor(losses, dtype=torch.float64).neg().exp())


def test_self_paced_learning_warms_up_and_then_trains_below_the_age():
    callback = ln.SelfPacedCallback("geometric", warmup_epochs=1, start=0.5, age=1, growth=2)
    close(scripted_losses(callback, with_losses([[0.5, 1.5, 3, 7]] * 4), [0] * 4), [3, 0.5, 1, 5 / 3])


def test_geometric_pacing_multiplies_the_age():
    ages = Logged("self_paced/age")
    trainer(ln.SelfPacedCallback("geometric", warmup_epochs=1, age=1, growth=1.5), ages, max_epochs=4).fit(
        UserModule(), loader()
    )
    close(ages.values[1:], [1, 1.5, 2.25])


def test_quantile_pacing_admits_a_growing_share():
    shares = Logged("self_paced/selected_share")
    pacing = {"noise_rate": 0.4, "warmup_epochs": 2, "start": 0.5, "true_labels": CLEAN}
    fit = Subject(ln.SelfPacedCallback, pacing).build(PROBLEM, adam).run([shares], max_epochs=14)
    assert shares.values[2] < 0.45
    assert shares.values[-1] == pytest.approx(0.6, abs=0.08)
    assert fit.trainer.callback_metrics["self_paced/label_precision"] > 0.85


@pytest.mark.slow
def test_geometric_pacing_meets_the_contract():
    check_contract(ln.SelfPacedCallback, pacing="geometric")


@pytest.mark.slow
def test_a_mentor_learns_the_predefined_curriculum():
    mentor, excess = Mentor().fit_curriculum(), torch.linspace(-4, 4, 200)
    features, labels = torch.stack([excess + 5, excess], 1), torch.zeros(200, dtype=torch.long)
    for progress, expected in [(5, 1), (50, curriculum_weights(excess, 0)), (95, curriculum_weights(excess, 0, 1))]:
        assert (mentor(features, labels, labels + progress) - expected).abs().mean() < 0.03


@pytest.mark.parametrize("curriculum", ["predefined", "spade", pytest.param("approximate", marks=pytest.mark.slow)])
def test_each_curriculum_prefers_right_labels(curriculum):
    fit = (
        Subject(ln.MentorNetModule, {"curriculum": curriculum, "true_labels": CLEAN})
        .build(PROBLEM, adam)
        .run(max_epochs=10)
    )
    assert fit.trainer.callback_metrics["label_precision"] > (NOISY == CLEAN).float().mean() + 0.12
    assert (fit.module.stored_weights.values < 1).any() == (curriculum == "spade")


def mentored_losses(losses, **arguments):
    module = ln.MentorNetModule(Scripted(with_losses(losses)), 2, quantile=0.5, dropout=(0, 0), **arguments)
    return epoch_losses(module, [0] * len(losses[0]))


def test_the_predefined_curriculum_burns_in_follows_the_moving_quantile_and_ends_soft():
    # The median loss falls from 3 to 1, so the threshold is 3 in the burn-in, then 2, 1.5, 1.25 and so on.
    seen = mentored_losses([[1, 2, 3, 4, 5]] + [[0.2, 0.4, 1, 1.4, 1.8]] * 9, burn_in=0.1)
    threshold = 1 + 2 / 2**9
    softened = 1.6 + sum(loss * (1 - (loss - threshold)) for loss in (1.4, 1.8))
    close(seen, [total / 5 for total in (15, 4.8, 3, *[1.6] * 6, softened)])


def test_spade_steps_the_stored_weights():
    # The last loss is 1 above the threshold, so its weight falls by the rate at each visit.
    seen = mentored_losses([[0.5, 1, 2]] * 3, burn_in=0, curriculum="spade", spade_rate=0.1)
    close(seen, [(1.5 + 2 * weight) / 3 for weight in (0.9, 0.8, 0.7)])


def test_the_loss_is_divided_by_the_batch_and_burn_in_drops_half():
    losses, network = Logged("train_loss"), nn.Linear(48, 4)
    nn.init.zeros_(network.weight), nn.init.zeros_(network.bias)
    module = ln.MentorNetModule(network, 4, burn_in=0.5, optimizer=partial(torch.optim.SGD, lr=0))
    runner = trainer(losses)
    runner.fit(module, PROBLEM.loader(runner))
    close(torch.tensor(losses.values) / 1.386294, [0.5, 0.95], 0.05)


def test_weight_decay_follows_the_mean_weight():
    fit = Subject(ln.MentorNetModule).build(PROBLEM).run(max_epochs=5)
    assert fit.trainer.optimizers[0].param_groups[0]["weight_decay"] == pytest.approx(0.7e-3, rel=0.1)


def test_a_data_driven_mentor_is_refitted_after_rate_drops_and_serves_another_dataset(monkeypatch):
    fitted_at, fit_mentor = [], Mentor.fit
    schedule = partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[7])
    fit = Subject(ln.MentorNetModule, {"trusted_labels": TRUSTED, "true_labels": CLEAN}).build(
        PROBLEM, adam, lr_scheduler=schedule
    )
    monkeypatch.setattr(Mentor, "fit", lambda *args: (fitted_at.append(fit.module.current_epoch), fit_mentor(*args)))
    fit.run(max_epochs=15)
    assert fitted_at == [3, 7]
    assert fit.trainer.callback_metrics["label_precision"] > 0.85
    fit.module.mentor.save("mentor.pt")

    other = Problem(size=700, num_classes=5, noise_rate=0.3, batch_size=64)
    reuse = Subject(ln.MentorNetModule, {"mentor": "mentor.pt", "true_labels": other.draw(700, 1)[2]}).build(
        other, adam
    )
    assert reuse.run(max_epochs=15).trainer.callback_metrics["label_precision"] > 0.85
    for kept, saved in zip(reuse.module.mentor.parameters(), fit.module.mentor.parameters(), strict=True):
        assert torch.equal(kept, saved)


@pytest.mark.slow
@pytest.mark.parametrize("curriculum", ["spade", "data-driven"])
@pytest.mark.parametrize(("row", "size"), [("resumes", 75), ("ranks_do_not_matter", 45)])
def test_curricula_with_state_resume_and_ignore_ranks(curriculum, row, size):
    trusted = {"trusted_labels": Problem().draw(size, 1)[2]} if curriculum == "data-driven" else {}
    ln.testing.CHECKS[row](Subject(ln.MentorNetModule, {"curriculum": curriculum, **trusted}))


def test_bad_mentors_are_named(tmp_path):
    (tmp_path / "cut.pt").write_bytes(b"PK")
    with pytest.raises(ValueError, match="cut.pt is truncated"):
        ln.MentorNetModule(nn.Linear(6, 3), 3, mentor="cut.pt")
    with pytest.raises(ValueError, match="needs trusted_labels"):
        trainer().fit(ln.MentorNetModule(nn.Linear(6, 3), 3, curriculum="data-driven"), loader())
    with pytest.raises(ValueError, match="2 entries.*40 examples"):
        trainer().fit(ln.MentorNetModule(nn.Linear(6, 3), 3, trusted_labels=[0, 1]), loader())
