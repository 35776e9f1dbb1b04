"""The objective takes the place of a user's term, however the loss is written, wrapped and distributed."""

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, fitted, loader, trainer, weights
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from test_objective import GCE, Shrink, gce
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy.losses import MAELoss
from lightning_noisy.testing import Subject, _rewritten
from lightning_noisy.testing._pool import on_each_rank
from lightning_noisy.testing._rewritten import SPELLINGS, WRAPS, Restates, WrittenLoss

DRAWN = [WrittenLoss.draw(seed) for seed in range(40)]
W = torch.tensor([0.2, 1.0, 3.0])


def test_the_drawn_losses_cover_every_spelling_and_wrap():
    assert {written.spelling for written in DRAWN} == set(SPELLINGS)
    assert {name for written in DRAWN for name in written.wraps} == set(WRAPS)


@pytest.mark.parametrize("written", DRAWN, ids=range(40))
def test_restating_changes_nothing_and_another_loss_is_as_if_written_out(written, monkeypatch):
    close(written.fit(Subject(Restates), 2), written.fit(None, 2), 1e-12)
    ours, plain = written.fit(Subject(ln.RobustLossCallback, {"loss": GCE}), 2), SPELLINGS[written.spelling]

    # The module still sees the value of its own loss.
    def written_out(z, y):
        other = GCE(z, y).mean()
        return plain(z, y).detach() + other - other.detach()

    monkeypatch.setitem(_rewritten.SPELLINGS, written.spelling, written_out)
    close(ours, written.fit(None, 2), 1e-12)


def mixup(m, x, y):
    share, other = (0.9, 0.6, 0.1)[m.global_step % 3], torch.arange(len(y)).roll(1)
    return share, m(share * x + (1 - share) * x[other]), y[other]


def focal(z, y):
    p = z.softmax(1).gather(1, y[:, None])
    return -((1 - p) ** 2 * p.log()).mean()


OTHERS = {
    "weights per row": lambda m, x, y: (F.cross_entropy(m(x), y, reduction="none") * x[:, 0].abs()).mean(),
    "focal": lambda m, x, y: focal(m(x), y),
    "hinge": lambda m, x, y: F.multi_margin_loss(m(x), y),
    "soft, weighted and smoothed": lambda m, x, y: F.cross_entropy(m(x), x[:, :3].softmax(1), W, label_smoothing=0.1),
    "mixup": lambda m, x, y: (
        (v := mixup(m, x, y))[0] * F.cross_entropy(v[1], y, W, label_smoothing=0.1)
        + (1 - v[0]) * F.cross_entropy(v[1], v[2], W, label_smoothing=0.1)
    ),
    "one logit": lambda m, x, y: F.binary_cross_entropy_with_logits(m(x)[:, 0], (y == 1).float(), x[:, 1].abs()),
    "one probability": lambda m, x, y: F.binary_cross_entropy(m(x)[:, :1].sigmoid(), (y == 1).float()[:, None]),
    "tags": lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), (x[:, :3] > 0).float(), pos_weight=W),
    "some tags": lambda m, x, y: F.binary_cross_entropy_with_logits(
        m(x)[x[:, 3:] > -1], (x[:, :3] > 0).float()[x[:, 3:] > -1]
    ),
    "two views": lambda m, x, y: F.cross_entropy(m(torch.cat([x, 0.9 * x])), y.repeat(2)),
    "distillation": lambda m, x, y: (
        F.cross_entropy(z := m(x), y) + F.kl_div(z.log_softmax(1), x[:, :3].softmax(1), reduction="batchmean")
    ),
}


class RestatesTags(Restates):
    takes_tags = True
    needs_ids = True


@pytest.mark.parametrize("name", OTHERS)
def test_restating_any_other_loss_changes_nothing(name):
    close(fitted(OTHERS[name], RestatesTags()), fitted(OTHERS[name]))


def test_rows_keep_the_weights_that_the_user_gives_them():
    close(fitted(OTHERS["weights per row"], gce()), fitted(lambda m, x, y: (GCE(m(x), y) * x[:, 0].abs()).mean()))


def test_a_loss_that_calls_nothing_of_torchs_is_replaced_through_its_gradient():
    def by_hand(m, x, y):
        return -m(x).softmax(1).gather(1, y[:, None]).log().mean() / 2

    close(fitted(by_hand, gce()), fitted(lambda m, x, y: GCE(m(x), y).mean() / 2))


def test_under_mixup_only_the_part_of_a_dominant_example_is_replaced():
    def theirs(m, x, y):
        share, z, other = mixup(m, x, y)
        return share * F.cross_entropy(z, y) + (1 - share) * F.cross_entropy(z, other)

    def written_out(m, x, y):
        share, z, other = mixup(m, x, y)
        return share * (GCE(z, y).mean() if share > 0.8 else F.cross_entropy(z, y)) + (1 - share) * F.cross_entropy(
            z, other
        )

    close(fitted(theirs, gce()), fitted(written_out))


@pytest.mark.parametrize("tags", [1, 3])
def test_yes_or_no_labels_are_rows_of_two_logits_with_pos_weight_as_a_class_weight(tags):
    def theirs(m, x, y):
        return F.binary_cross_entropy_with_logits(m(x)[:, :tags], (x[:, :tags] > 0).float(), pos_weight=W[:tags])

    def written_out(m, x, y):
        yes = x[:, :tags] > 0
        losses = GCE(F.pad(m(x)[:, :tags].reshape(-1, 1), (1, 0)), yes.flatten().long())
        return (losses * torch.where(yes, W[:tags], 1).flatten()).mean()

    close(fitted(theirs, gce()), fitted(written_out))


def test_a_small_gradient_is_not_lost_in_the_rounding_of_the_replaced_one():
    def gradient(step, *callbacks, **flags):
        module = UserModule(step)
        module.head = nn.Linear(8, 1000)
        before = weights(module)
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 100.0)
        trainer(*callbacks, max_steps=1, **flags).fit(module, loader())
        return weights(module) - before

    ours = gradient(
        lambda m, x, y: F.cross_entropy(m(x), y) * 2, ln.RobustLossCallback(MAELoss()), precision="bf16-mixed"
    )
    exact = gradient(lambda m, x, y: MAELoss()(m(x), y).mean() * 2)
    assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("spelling", ["unreduced", "gathered", "one-hot"])
def test_loss_scaling_reaches_the_objective(spelling):
    def flags():
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))}

    ours = fitted(lambda m, x, y: SPELLINGS[spelling](m(x).float(), y), gce(), **flags())
    close(ours, fitted(lambda m, x, y: GCE(m(x), y).mean(), **flags()), 2e-3)


def test_both_passes_of_sharpness_aware_minimisation_are_edited():
    class Sharp(UserModule):
        def training_step(self, batch, batch_idx):
            for shift in (0.05, -0.05):
                self.optimizers().zero_grad()
                self.manual_backward(self.step(self, *batch))
                self.head.bias.data += shift
            self.optimizers().step()

    def fit(step, *callbacks):
        module = Sharp(step)
        module.automatic_optimization = False
        trainer(*callbacks).fit(module, loader())
        return weights(module)

    close(fit(None, gce()), fit(lambda m, x, y: GCE(m(x), y).mean()))


def test_a_bare_backward_is_audited_and_not_silently_left_unedited():
    class Bare(UserModule):
        def training_step(self, batch, batch_idx):
            self.step(self, *batch).backward()

    module, audit = Bare(), ln.LabelAuditCallback()
    module.automatic_optimization = False
    trainer(audit).fit(module, loader())
    assert torch.equal(audit.result.labels, dataset().tensors[1])
    with pytest.raises(ValueError, match="manual_backward"):
        trainer(gce()).fit(module, loader())


def test_logits_that_are_changed_after_scoring_are_refused():
    with pytest.raises(ValueError, match="in place"):
        fitted(lambda m, x, y: (F.cross_entropy(z := m(x), y) * 2, z.sigmoid_())[0], gce())


def compiled(step, *callbacks):
    graphs, module = [], UserModule(step)
    torch.compiler.reset()
    whole = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    trainer(*callbacks, max_epochs=3).fit(whole, loader(dataset(43)))
    torch.compiler.reset()
    return weights(module), len(graphs)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Every training step")
@pytest.mark.parametrize("wrap", [lambda loss, n: loss, lambda loss, n: loss * 8 / n + 1], ids=["alone", "wrapped"])
def test_a_module_that_is_compiled_whole_stays_one_graph(wrap):
    ours, graphs = compiled(lambda m, x, y: wrap(F.cross_entropy(m(x), y), len(y)), gce(), Shrink())

    def written_out(m, x, y):
        return wrap(GCE(z := m(x), y).mean() + 0.1 * z.square().sum(1).mean(), len(y))

    close(ours, fitted(written_out, data=dataset(43), max_epochs=3))
    assert graphs == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weights per row", "one logit", "focal"])
def test_a_compiled_loss_that_no_term_describes_is_recorded_at_every_step(name):
    with pytest.warns(UserWarning, match="without torch.compile"):
        ours, _ = compiled(OTHERS[name], gce())
    close(ours, fitted(OTHERS[name], gce(), data=dataset(43), max_epochs=3))


@pytest.mark.slow
def test_a_compiled_function_that_holds_the_loss():
    step = torch.compile(lambda m, x, y: F.cross_entropy(m(x), y) / 2, backend="aot_eager")
    close(fitted(step, gce()), fitted(lambda m, x, y: GCE(m(x), y).mean() / 2))
    torch.compiler.reset()


class FSDPOnCPU(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class WholeWeights(Callback):
    def on_train_end(self, trainer, module):
        with FullyShardedDataParallel.summon_full_params(trainer.strategy.model):
            self.weights = weights(module)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["function", "unreduced", "gathered"])
@pytest.mark.parametrize("strategy", [lambda: DDPStrategy(static_graph=True), FSDPOnCPU], ids=["static graph", "FSDP"])
def test_wrappers_see_only_the_real_backward_pass(strategy, spelling):
    def fit(step, *callbacks):
        whole, data = WholeWeights(), TensorDataset(*dataset(48).tensors)
        fitted(step, *callbacks, whole, data=data, devices=2, strategy=strategy())
        return whole.weights

    def both():
        ours = fit(lambda m, x, y: SPELLINGS[spelling](m(x), y), gce())
        return ours, fit(lambda m, x, y: GCE(m(x), y).mean())

    (ours, written_out), (other_rank, _) = on_each_rank(both)
    assert torch.equal(ours, other_rank)
    close(ours, written_out)


def test_deepspeed_is_refused_in_setup_unless_the_callbacks_only_watch():
    def set_up(callback):
        runner = trainer(callback)
        runner.strategy.__class__ = type(DeepSpeedStrategy.__name__, (type(runner.strategy),), {})
        runner.fit(UserModule(), loader())
        return callback

    with pytest.raises(ValueError, match="DeepSpeed.*LabelAuditCallback"):
        set_up(gce())
    assert len(set_up(ln.LabelAuditCallback()).result.scores) == 40
