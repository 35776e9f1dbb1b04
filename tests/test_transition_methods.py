from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import P, T, UserModule, Y, close, fitted, loader, step_of, trainer, weights
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from test_label_correction import STILL, epoch_losses, scripted_losses, two_classes
from torch import nn
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy import DualTCallback, LossCorrectionCallback, PTDModule, VolMinNetModule
from lightning_noisy.losses import backward_corrected_loss, forward_corrected_loss, importance_reweighted_loss
from lightning_noisy.metrics import CleanAccuracy, transition_error
from lightning_noisy.noise import corrupt_labels
from lightning_noisy.parts import _transition
from lightning_noisy.parts._transition import Sample, TransitionEstimator
from lightning_noisy.testing import CHECKS, Subject

# Most of class 0 is labelled 1, so cross-entropy gets it wrong.
OUTVOTED = torch.tensor([[0.4, 0.6, 0], [0, 0.9, 0.1], [0.1, 0, 0.9]])


def clusters(size, seed=0, transition=T):
    clean = torch.arange(size) % 3
    inputs = 5 * torch.eye(3)[clean] + torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
    return loader(TensorDataset(inputs, corrupt_labels(clean, transition, seed=seed)), 100)


def network(width=3):
    return nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 3))


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.02)


def revision(**arguments):
    return ln.TRevisionModule(network(), 3, optimizer=adam, **arguments)


class NoForward(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return adam(self.parameters())


class History(Callback):
    def __init__(self):
        self.starts, self.ends = [], []

    def on_train_epoch_start(self, trainer, module):
        self.starts.append(weights(module))

    def on_train_epoch_end(self, trainer, module):
        self.ends.append((weights(module), module.slack.detach().clone(), module.phase.name))


def test_t_revision_estimates_an_asymmetric_matrix():
    module = revision(epochs=(4, 2, 2))
    trainer(max_epochs=8).fit(module, clusters(3000))
    close(module.transition_matrix, T, 0.12)
    close(module.transition_matrix.sum(1), [1, 1, 1])
    assert module(5 * torch.eye(3)).softmax(1).diagonal().min() > 0.9


@pytest.mark.parametrize("kind", [ln.TRevisionModule, PTDModule])
def test_each_phase_starts_from_the_best_epoch_before_it_and_only_revision_moves_the_slack(kind):
    class Scripted(kind):
        def end_validation(self, run, accuracy):
            super().end_validation(run, [0.9, 0.1, 0.2, 0.5, 0.3, 0.4, 0.1][run.epoch])

    module, history = Scripted(nn.Linear(3, 3), 3, epochs=(2, 3, 2), transition=T), History()
    runner = trainer(history, max_epochs=7)
    runner.fit(module, clusters(300), clusters(100, 1))
    ends, slacks, phases = zip(*history.ends, strict=True)
    assert phases == ("warm-up",) * 2 + ("reweighting",) * 3 + ("revision",) * 2
    assert torch.equal(history.starts[2], ends[0])
    assert torch.equal(history.starts[5], ends[3])
    assert torch.equal(weights(module.model), ends[5][9:]) and torch.equal(module.slack, slacks[6])
    assert [bool(slack.any()) for slack in slacks] == [False] * 5 + [True] * 2


def always_p():
    layer = nn.Linear(1, 3)
    layer.weight.data[:], layer.bias.data = 0, P.log()[0].float()
    return layer


@pytest.mark.parametrize(("kind", "options"), [(ln.TRevisionModule, {}), (PTDModule, {"parts": 1, "shrinkage": 1e9})])
def test_the_warm_up_is_followed_by_reweighting_and_validation_scores_the_noisy_posterior(kind, options):
    module = kind(always_p(), 3, epochs=(1, 1, 0), transition=T, optimizer=STILL, correction="reweighting", **options)
    close(epoch_losses(module, Y, epochs=2, inputs=torch.zeros(1, 1), validate=True), [1.203973, 1.165135])
    close(module.trainer.callback_metrics["val_loss"], 1.171183)


@pytest.mark.parametrize("estimator", ["anchors", "dual-t"])
def test_the_anchors_of_an_underfitted_network_are_not_believed(estimator, recwarn):
    true = torch.arange(900) % 3
    labels = true.where(torch.arange(900) >= 180, (true + 1) % 3)
    truth = 0.8 * torch.eye(3) + 0.2 * torch.eye(3).roll(1, 1)
    fitted = (truth[true] + 1e-4).log() + 0.01 * torch.randn(900, 3)

    def estimate(logits):
        return TransitionEstimator(estimator).estimate(Sample(logits.softmax(1), labels, logits[:, :0]))

    close(estimate(fitted), truth if estimator == "anchors" else truth @ truth, 0.02)
    assert not recwarn
    with pytest.warns(UserWarning, match="warm-up was too short for anchors"):
        close(estimate(0.3 * torch.eye(3)[true] + 0.01 * torch.randn(900, 3)), truth, 0.05)


def test_a_given_matrix_is_checked_and_goes_into_a_safe_checkpoint():
    with pytest.raises(ValueError, match="transpose"):
        revision(transition=T.T)
    module, runner = revision(transition=T.numpy(), epochs=(0, 1, 1)), trainer()
    runner.fit(module, clusters(300))
    runner.save_checkpoint("a.ckpt")
    loaded = ln.TRevisionModule.load_from_checkpoint("a.ckpt", model=revision().model, weights_only=True)
    assert torch.equal(loaded.transition_matrix, module.transition_matrix)
    close(loaded.transition_matrix, T, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["dual-t", "confident-learning", "hoc", "counts"])
def test_any_estimator_starts_t_revision(estimator):
    module = revision(epochs=(3, 1, 0), estimator=estimator, quantile=0.9 if estimator == "dual-t" else None)
    trainer(max_epochs=4).fit(module, clusters(3000))
    # A calibrated network makes Dual-T count the noise twice.
    close(module.initial_transition, T @ T if estimator == "dual-t" else T, 0.12)
    assert not any(layer._forward_hooks for layer in module.modules())


@pytest.mark.slow
@pytest.mark.parametrize("perturbed", [0.7 * T + 0.1, torch.tensor([[0.7, 0.3, 0], [0, 0.7, 0.3], [0.3, 0, 0.7]])])
def test_revision_lowers_the_error_of_a_perturbed_matrix(perturbed):
    module = revision(epochs=(1, 1, 6), transition=perturbed)
    trainer(max_epochs=8).fit(module, clusters(3000), clusters(300, 1))
    assert transition_error(module.transition_matrix, T) < 0.8 * transition_error(perturbed, T)
    assert module.transition_matrix[T > 0].min() > 0.01


def test_by_default_the_network_is_corrected_forward_and_the_slack_reads_sharp_predictions():
    module = revision(transition=T)
    module.phase, logits = ln.Phase("revision"), P.float().log().requires_grad_()
    (loss := module.compute_loss(step_of(logits, Y))).backward()
    close(loss, [1.171183], 1e-3)
    close(logits.grad, P - P * T[:, 1] / 0.31, 1e-3)
    sharp = F.normalize(P**4, p=1).T
    close(module.slack.grad, -sharp / (sharp.T @ T[:, 1]) * (torch.eye(3)[1] - T[:, 1:2]), 3e-3)


@pytest.mark.parametrize(("correction", "loss"), [(None, 1.203973 * 0.3 / 0.33), ("forward", 1.108663)])
def test_a_matrix_near_chance_is_used_by_reweighting_unless_forward_is_asked_for(correction, loss):
    options = {"transition": 0.3 + 0.1 * torch.eye(3), "correction": correction, "optimizer": STILL}
    module = ln.TRevisionModule(always_p(), 3, epochs=(0, 1, 0), **options)
    close(epoch_losses(module, Y, epochs=1, inputs=torch.zeros(1, 1)), [loss])


def test_the_papers_revision_matches_the_worked_gradient():
    module = revision(transition=T, slack_loss="reweighting")
    module.phase, logits = ln.Phase("revision"), P.float().log().requires_grad_()
    module.compute_loss(step_of(logits, Y)).backward()
    close(logits.grad, [[0.108021, -0.301569, 0.193548]])
    # Renormalising takes each row's mean under T from its gradient.
    column = torch.tensor([[-1.879250], [-1.127550], [-0.751700]])
    close(module.slack.grad, column * (torch.eye(3)[1] - T[:, 1:2]))


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(
    ("correction", "loss"),
    [
        ("forward", forward_corrected_loss),
        ("backward", backward_corrected_loss),
        ("reweighting", importance_reweighted_loss),
    ],
)
def test_the_callback_equals_the_loss_written_by_hand(correction, loss, smoothing):
    callback = LossCorrectionCallback(T, correction, warmup_epochs=0)
    ours = fitted(lambda module, x, y: F.cross_entropy(module(x), y, label_smoothing=smoothing), callback)
    close(ours, fitted(lambda m, x, y: loss(m(x), (1 - smoothing) * F.one_hot(y, 3) + smoothing / 3, T).mean()))


@pytest.mark.parametrize("correction", [None, "forward", "backward", "reweighting"])
def test_a_given_matrix_recovers_a_class_that_cross_entropy_loses(correction):
    module, callbacks = NoForward(), [LossCorrectionCallback(OUTVOTED, correction)] if correction else []
    trainer(*callbacks, max_epochs=6).fit(module, clusters(1500, transition=OUTVOTED))
    assert module.net(5 * torch.eye(3)).argmax(1).tolist() == [0 if correction else 1, 1, 2]


def test_reweighting_starts_from_a_network_trained_with_cross_entropy():
    close(scripted_losses(LossCorrectionCallback(T, "reweighting"), [P, P], Y), [1.203973, 1.165135])


def test_a_least_probability_bounds_backward_correction():
    def loss(**arguments):
        callback, labels = LossCorrectionCallback(T, "backward", **arguments), torch.tensor([0])
        fitted(None, callback, max_epochs=1)
        return callback.loss(step_of(torch.tensor([[0, -1e4, 0]]), labels), labels)

    assert loss(min_probability=0) < -1000 and loss() > -10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "makes_pass"),
    [("counts", False), ("anchors", False), ("confident-learning", False), ("anchors", True), ("hoc", True)],
)
def test_the_callback_estimates_an_asymmetric_matrix_on_a_module_with_no_forward(estimator, makes_pass):
    module = NoForward()
    callback = LossCorrectionCallback(
        estimator=estimator, warmup_epochs=4, forward_fn=module.net if makes_pass else None
    )
    assert callback.transition_matrix is None
    trainer(callback, max_epochs=6).fit(module, clusters(3000))
    close(callback.transition_matrix, T, 0.12)
    assert module.net(5 * torch.eye(3)).softmax(1).diagonal().min() > 0.88


def test_dual_t_callback_uses_the_dual_t_estimate():
    module = NoForward()
    callback = DualTCallback(warmup_epochs=3, quantile=0.9, forward_fn=module.net)
    trainer(callback, max_epochs=4).fit(module, clusters(3000))
    close(callback.transition_matrix, T @ T, 0.1)


def test_dual_t_corrects_by_the_worked_matrix_after_its_warm_up():
    probs, labels = two_classes([0.9, 0.7, 0.6, 0.4, 0.2, 0.3]), torch.tensor([0, 0, 1, 1, 1, 0])
    callback, transition = DualTCallback(warmup_epochs=1), two_classes([0.633333, 0.4])
    seen = scripted_losses(callback, [probs, probs], labels)
    close(callback.transition_matrix, transition)
    close(seen, [F.nll_loss(own.log(), labels) for own in (probs, probs @ transition)])


def test_an_estimate_that_cannot_be_inverted_is_mixed_with_the_identity():
    callback = LossCorrectionCallback(
        None, "backward", estimator="anchors", quantile=1, forward_fn=lambda x: 1e-4 * x[:, 3:]
    )
    with pytest.warns(UserWarning, match="uses mixing=0.1"):
        assert fitted(None, callback).isfinite().all()


def test_bad_arguments_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match="singular"):
        LossCorrectionCallback([[0.5, 0.5], [0.5, 0.5]], "backward")
    with pytest.raises(ValueError, match="warmup_epochs is 0"):
        LossCorrectionCallback(warmup_epochs=0)
    with pytest.raises(ValueError, match="estimator must be one of 'anchors'"):
        revision(estimator="dual_t")
    with pytest.raises(ValueError, match="2 rows, but there are 3 classes"):
        fitted(None, LossCorrectionCallback(torch.eye(2)))
    with pytest.raises(ValueError, match="Column 2 of transition is all zero"):
        fitted(None, LossCorrectionCallback([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0]]))
    with pytest.raises(ValueError, match="NoForward has no forward. Pass forward_fn="):
        trainer(LossCorrectionCallback(estimator="hoc")).fit(NoForward(), clusters(30))
    with pytest.raises(ValueError, match="limited to 128 classes"):
        ln.TRevisionModule(nn.Linear(2, 200), 200, estimator="hoc")
    with pytest.raises(ValueError, match="the limit is 67,108,864"):
        PTDModule(nn.Linear(2, 1000), 1000, parts=100)
    with pytest.raises(ValueError, match="no linear layer.*features="):
        PTDModule(nn.Conv1d(1, 3, 1), 3)


@pytest.mark.slow
@pytest.mark.parametrize("row", ["resumes", "costs_little"])
def test_backward_correction_meets_the_contract(row):
    CHECKS[row](Subject(LossCorrectionCallback, {"correction": "backward"}))


def test_volminnet_matches_the_worked_values():
    module = VolMinNetModule(nn.Linear(2, 10), 10, initial_weight=-2, strength=1)
    close(module.transition_matrix[0, :2], [0.482433, 0.057507])
    # Equal logits make every label's probability a tenth.
    close(module.compute_loss(step_of(torch.zeros(1, 10), torch.tensor([3]))), 2.302585 - 7.702569)
    close(VolMinNetModule(nn.Linear(2, 50), 50).transition_matrix.diagonal(), [0.5] * 50)


def test_volminnet_trains_and_validates_the_noisy_posterior_and_never_decays_its_matrix():
    decaying = partial(torch.optim.SGD, lr=0, weight_decay=1)
    module = VolMinNetModule(always_p(), 3, strength=0, transition_lr=0, optimizer=decaying)
    # T starts with 0.6 on its diagonal and 0.2 elsewhere, so the label's probability is 0.32.
    close(epoch_losses(module, Y, epochs=1, inputs=torch.zeros(1, 1), validate=True), [1.139434])
    close(module.trainer.callback_metrics["val_loss"], 1.139434)
    assert [group["weight_decay"] for group in module.trainer.optimizers[0].param_groups] == [1, 0]


@pytest.mark.slow
def test_volminnet_learns_an_asymmetric_matrix():
    module = VolMinNetModule(network(), 3, optimizer=adam, transition_lr=0.05)
    trainer(max_epochs=10).fit(module, clusters(3000))
    close(module.transition_matrix, T, 0.08)
    assert module(5 * torch.eye(3)).softmax(1).diagonal().min() > 0.9


def test_ptd_mixes_the_matrices_of_its_parts():
    module = PTDModule(nn.Linear(2, 2), 2, parts=2, correction="forward")
    module.parts_transitions[1] = torch.tensor([[0.6, 0.4], [0.2, 0.8]])
    module._part_features, module._warmed_up_weights = torch.eye(2), module.model.state_dict()
    close(module.transition_at(torch.tensor([[0.25, 0.75]])), [[[0.7, 0.3], [0.15, 0.85]]])
    module.mixtures.allocate(1, 2, torch.device("cpu"))
    module.mixtures.values[0] = torch.tensor([0.25, 0.75])
    step = step_of(torch.tensor([[0.6, 0.4]]).log(), torch.tensor([1]))
    close(module.compute_loss(step).neg().exp(), [0.6 * 0.3 + 0.4 * 0.85])
    module.correction = "reweighting"
    close(module.compute_loss(step), [0.4 / 0.52 * 0.916291])


def two_styles(size):
    """The last feature says whether a class flips to the next or to the previous one."""
    clean, style = torch.arange(size) % 3, 2 * torch.randint(2, (size,)) - 1
    inputs = torch.cat([5 * torch.eye(3)[clean], 3 * style[:, None]], 1) + 0.5 * torch.randn(size, 4)
    truth = 0.7 * torch.eye(3)[clean] + 0.3 * torch.eye(3)[(clean + style) % 3]
    return inputs, torch.multinomial(truth, 1)[:, 0], clean, truth


@pytest.mark.slow
@pytest.mark.parametrize("correction", ["reweighting", "forward"])
def test_ptd_finds_the_noise_of_new_examples_and_keeps_it_in_a_checkpoint(correction):
    module = PTDModule(network(4), 3, optimizer=adam, epochs=(6, 1, 1), quantile=0.7, correction=correction)
    with pytest.raises(RuntimeError, match="Fit the module first"):
        module.transition_at(torch.zeros(1, 4))
    runner = trainer(max_epochs=8)
    runner.fit(module, *(loader(TensorDataset(*two_styles(size)[:2]), 200, shuffle=True) for size in (6000, 600)))
    inputs, _, clean, truth = two_styles(300)
    matrices = module.transition_at(inputs)
    close(matrices.sum(2), torch.ones(300, 3))
    # No class-conditional matrix can do better than 0.3.
    assert (matrices[torch.arange(300), clean] - truth).abs().sum(1).mean() < 0.25
    assert module.slack.any()
    runner.save_checkpoint("a.ckpt")
    loaded = PTDModule.load_from_checkpoint("a.ckpt", model=network(4), weights_only=True)
    assert torch.equal(loaded.transition_at(inputs), matrices)


def test_ptd_places_every_example_when_it_fits_on_a_sample(monkeypatch):
    monkeypatch.setattr(_transition, "_MAX_FEATURE_ROWS", 100)
    module, data = PTDModule(network(), 3, optimizer=adam, parts=3, revise=False, features="1"), clusters(400)
    trainer(max_epochs=5).fit(module, data)
    close(module.mixtures.values, module.part_weights(data.dataset.tensors[0]), 1e-3)
    assert not module.slack.any()


@pytest.mark.parametrize("kind", [ln.TRevisionModule, PTDModule])
def test_the_pass_takes_a_dict_of_inputs_and_rows_with_no_label(kind):
    class TwoInputs(nn.Sequential):
        def forward(self, first, second):
            return super().forward(first + second)

    rows = [{"first": x, "second": x, "labels": y} for x, y in clusters(900).dataset]
    rows[0]["labels"] = torch.tensor(-100)
    module = kind(TwoInputs(nn.Linear(3, 3)), 3, optimizer=adam, epochs=(3, 1, 1), estimator="counts")
    trainer(max_epochs=5).fit(module, loader(rows, 50), loader(rows, 900))
    close(module.transition_matrix, T, 0.2)


def test_clean_accuracy_steers_early_stopping_and_checkpoints():
    class Scripted(UserModule):
        """Right in epoch 1. From epoch 2 it predicts the commonest noisy label, which plain accuracy prefers."""

        def __init__(self):
            super().__init__()
            self.clean_accuracy = CleanAccuracy(OUTVOTED, exact=True)

        def validation_step(self, batch, batch_idx):
            predicted = torch.tensor([[2, 2, 2], [0, 1, 2], [1, 1, 2]])[min(self.current_epoch, 2), batch[0].argmax(1)]
            self.clean_accuracy.update(predicted, batch[1])
            self.log("val_clean_accuracy", self.clean_accuracy)
            self.log("val_accuracy", (predicted == batch[1]).float().mean())

        def on_validation_epoch_end(self):
            self.interval = self.clean_accuracy.interval()

    stopping = EarlyStopping("val_clean_accuracy", mode="max", patience=2)
    clean = ModelCheckpoint(".", "clean-{epoch}", monitor="val_clean_accuracy", mode="max")
    noisy = ModelCheckpoint(".", "noisy-{epoch}", monitor="val_accuracy", mode="max")
    module, runner = Scripted(), trainer(stopping, clean, noisy, max_epochs=9, enable_checkpointing=True)
    runner.fit(module, loader(), clusters(3000, transition=OUTVOTED))
    assert stopping.stopped_epoch == 3
    assert clean.best_model_path.endswith("epoch=1.ckpt") and noisy.best_model_path.endswith("epoch=2.ckpt")
    close(clean.best_model_score, 1, 0.05)
    assert module.interval[0] < 2 / 3 < module.interval[1] < 0.75


@pytest.mark.slow
def test_the_example_in_the_manual_monitors_clean_accuracy():
    page, names = Path(__file__).parents[1] / "docs" / "transition.md", {"__name__": "example"}
    exec(page.read_text(encoding="utf-8").split("```python")[1].split("```")[0], names)
    clean = torch.arange(2000) % 2
    data = loader(TensorDataset(4 * clean[:, None] - 2 + torch.randn(2000, 8), corrupt_labels(clean, names["T"])), 20)
    runner = trainer(LossCorrectionCallback(names["T"]), names["stopping"], max_epochs=3)
    runner.fit(names["Classifier"](), data, data)
    assert runner.callback_metrics["val_clean_low"] < names["stopping"].best_score > 0.9
