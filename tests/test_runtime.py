"""Example ids, tables, scoring passes, saved state and refusals."""

import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, fitted, loader, trainer, weights
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import Subset, TensorDataset, WeightedRandomSampler

import lightning_noisy as ln
from lightning_noisy.testing._pool import on_each_rank


class Remember(ln.ObjectiveCallback):
    def __init__(self):
        super().__init__()
        self.first_feature = ln.ExampleTable(fill=torch.nan)
        self.visits = ln.ExampleTable(dtype=torch.int16)

    def observe(self, step):
        self.first_feature.write(step, step.inputs[:, 0])
        self.visits.write(step, self.visits.read(step) + 1)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"shuffle": True}, {}),
        ({"shuffle": True, "num_workers": 2}, {}),
        ({"shuffle": True, "num_workers": 1, "persistent_workers": True}, {"limit_train_batches": 3}),
        ({"shuffle": True, "drop_last": True, "batch_size": 7}, {"reload_dataloaders_every_n_epochs": 1}),
        ({"sampler": WeightedRandomSampler(torch.arange(1.0, 41), 60)}, {}),
    ],
)
def test_ids_come_from_an_unchanged_loader(options, flags):
    data, remember, results = Subset(dataset(60), range(20, 60)), Remember(), []
    for callbacks in ([remember], []):
        module = UserModule()
        trainer(*callbacks, max_epochs=3, **flags).fit(module, loader(data, **options))
        results.append(weights(module))
    seen = remember.visits.values > 0
    assert seen.sum() > 25
    assert torch.equal(remember.first_feature.values[seen], data.dataset.tensors[0][20:, 0][seen])
    assert torch.equal(*results)


@pytest.mark.slow
def test_tables_merge_across_ranks_and_count_padding_once():
    def fit():
        remember = Remember()
        trainer(remember, devices=2, strategy="ddp", max_epochs=3).fit(UserModule(), loader(dataset(37)))
        return remember.visits.values, remember.first_feature.values

    for visits, features in on_each_rank(fit):
        assert visits.tolist() == [3] * 37
        assert torch.equal(features, dataset(37).tensors[0][:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_find_unused_parameters_true"])
def test_frozen_blocks_under_ddp_with_accumulation(strategy):
    def fit():
        module, runner = (
            UserModule(),
            trainer(
                ln.PESCallback(["body", "head"], [1, 1]),
                devices=2,
                strategy=strategy,
                max_epochs=3,
                accumulate_grad_batches=2,
            ),
        )
        runner.fit(module, loader())
        return weights(module)

    assert torch.equal(*on_each_rank(fit))


def test_a_scoring_pass_is_ordered_and_leaves_training_alone():
    class Scores(ln.ObjectiveCallback):
        def end_epoch(self, run):
            self.logits, self.labels = run.predict()

    def noisy_step(module, x, y):
        return F.cross_entropy(module(F.dropout(x, training=module.training)), y)

    scores, module = Scores(), UserModule(noisy_step)
    trainer(scores).fit(module, loader())
    close(scores.logits, module(dataset().tensors[0]).detach())
    assert torch.equal(scores.labels, dataset().tensors[1])
    assert torch.equal(weights(module), fitted(noisy_step))


@pytest.mark.parametrize("make", [UserModule, lambda: ln.NoisyClassifier(nn.Linear(6, 3), 3)])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y + 1, "contain 3.*from 0 to 2"),
        (lambda y: y.index_fill(0, torch.tensor(39), -1), r"example 39\) contain -1"),
    ],
)
def test_bad_labels_are_refused_before_any_update(make, spoil, message):
    x, y = dataset().tensors
    runner = trainer(ln.LabelAuditCallback())
    with pytest.raises((ValueError, TypeError), match=message):
        runner.fit(make(), loader(TensorDataset(x, spoil(y))))
    assert runner.global_step == 0


@pytest.mark.parametrize(
    ("spoil", "advice"),
    [
        (lambda y: y.float(), r"\.long\(\)"),
        (lambda y: F.one_hot(y), r"exactly one class.*\.argmax\(1\)"),
        (lambda y: y / 3, "name no class"),
        (lambda y: 1 - F.one_hot(y), "MultiLabelNoisyClassifier"),
        (lambda y: 1.0 - F.one_hot(y), "MultiLabelNoisyClassifier"),
        (lambda y: F.one_hot(y) * 0.7 + 0.1, "soft or mixed"),
        (lambda y: y[:, None].repeat(1, 5), "per token or pixel"),
        (lambda y: F.one_hot(y)[:, :, None].repeat(1, 1, 3), "per token or pixel"),
    ],
)
def test_labels_of_another_kind_get_advice_that_does_not_destroy_them(spoil, advice):
    x, y = dataset().tensors
    with pytest.raises((ValueError, TypeError), match=advice) as caught:
        trainer().fit(ln.NoisyClassifier(nn.Linear(6, 3), 3), loader(TensorDataset(x, spoil(y))))
    assert all(call[1:] in advice for call in (".long", ".argmax") if call in str(caught.value))


def test_a_network_of_the_wrong_width_is_refused():
    with pytest.raises(ValueError, match=r"\(8, 3\).*\(8, 5\)"):
        trainer().fit(ln.NoisyClassifier(nn.Linear(6, 5), 3), loader())


def test_resuming_refuses_another_dataset_or_a_later_format():
    runner = trainer(ln.ELRCallback(), max_epochs=1)
    runner.fit(UserModule(), loader())
    runner.save_checkpoint("a.ckpt")
    with pytest.raises(ValueError, match="40 examples.*has 41"):
        trainer(ln.ELRCallback()).fit(UserModule(), loader(dataset(41)), ckpt_path="a.ckpt")
    with pytest.raises(ValueError, match="format version 99"):
        ln.ELRCallback().load_state_dict({"format_version": 99})


def test_a_callback_starts_afresh_in_a_new_fit():
    elr = ln.ELRCallback()
    fitted(None, elr, data=dataset(17))
    assert torch.equal(fitted(None, elr), fitted(None, ln.ELRCallback()))


def test_a_failed_step_leaves_no_hook_or_mode_behind():
    module = UserModule(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer(ln.PESCallback(), max_epochs=8).fit(module, loader())
    assert not any(layer._forward_hooks for layer in module.modules())
    assert not torch.overrides._get_current_function_mode_stack()


def test_callbacks_work_in_a_pytorch_lightning_trainer():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*UserModule().children())

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        configure_optimizers = UserModule.configure_optimizers

    module = Old()
    trainer(ln.ELRCallback(), kind=pytorch_lightning.Trainer).fit(module, loader())
    close(weights(module), fitted(None, ln.ELRCallback()))


def test_the_learning_rate_finder_runs_before_a_fit():
    module = ln.CoTeachingModule(nn.Linear(6, 3), None, 3)
    runner = trainer(max_epochs=10)
    assert len(Tuner(runner).lr_find(module, loader(), num_training=15, update_attr=False).results["loss"]) > 5
    runner.fit(module, loader())
    assert runner.global_step == 50
