"""Streams, ids from the batch, and loaders that are not the plain kind."""

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, fitted, loader, trainer, weights
from test_contract import METHODS, OPTIONS
from test_runtime import Remember
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, default_collate

import lightning_noisy as ln
from lightning_noisy.losses import GCELoss
from lightning_noisy.testing import Subject
from lightning_noisy.testing._pool import on_each_rank
from lightning_noisy.testing._problems import Problem


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def numbered(data=None):
    return [(*row, index) for index, row in enumerate(dataset() if data is None else data)]


def test_stateless_methods_need_nothing_of_a_stream():
    expected = fitted(lambda m, x, y: GCELoss()(m(x), y).mean())
    close(fitted(None, ln.RobustLossCallback(GCELoss()), data=Stream(dataset())), expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__name__)
def test_every_method_learns_from_a_stream_what_it_learns_from_the_dataset(method):
    options = OPTIONS.get(method.__name__, {}).get("arguments", {})
    results = []
    for extra in ({}, {"ids": 2, "num_examples": 80}):
        fit = Subject(method, options | extra).build(Problem(size=80))
        data = TensorDataset(*fit.problem.draw(80, 1)[:2])
        callbacks = [] if fit.method is fit.module else [fit.method]
        runner = trainer(*callbacks, max_epochs=8, limit_train_batches=5)
        runner.fit(fit.module, DataLoader(Stream(numbered(data)) if extra else data, 16))
        results.append(fit.weights)
    close(*results)


def test_a_stream_of_unknown_length_is_averaged_and_audited():
    robust, audit = ln.RobustTrainingCallback(ids=2, num_examples=40), ln.LabelAuditCallback()
    averaged = fitted(None, robust, audit, data=Stream(numbered()))
    plain = fitted(
        None, ln.RobustTrainingCallback(ids=2, num_examples=40, average_weights=False), data=Stream(numbered())
    )
    assert not torch.equal(averaged, plain)
    assert len(audit.result.scores) == 40


def test_a_dicts_index_is_found_unasked():
    class Sized(Stream):
        def __len__(self):
            return len(self.rows)

    class Keyed(UserModule):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch["input_ids"]), batch["labels"])

    rows, remember = [{"input_ids": x, "labels": y, "idx": i} for x, y, i in numbered()], Remember()
    trainer(remember).fit(Keyed(), loader(Sized(rows[::-1])))
    assert torch.equal(remember.first_feature.values, dataset().tensors[0][:, 0])


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({}, numbered(), "ELRCallback must know which example.*iterable.*num_examples="),
        ({"num_examples": 40}, numbered(), "must know which example.*ids="),
        ({"num_examples": 40, "ids": 5}, numbered(), "ids=5 is not in the batch, which has 3 items"),
        ({"num_examples": 40, "ids": 0}, numbered(), "must be 8 whole numbers"),
        ({"num_examples": 4, "ids": 2}, numbered(), "id of size 7, but ids must run from 0 to 3"),
        ({"num_examples": 39, "ids": 2}, numbered(), "id of size 39"),
    ],
)
def test_ids_that_are_missing_or_wrong_are_refused(options, rows, message):
    with pytest.raises(ValueError, match=message):
        fitted(None, ln.ELRCallback(**options), data=Stream(rows))


def drop_every_fifth(rows):
    return default_collate([row for row in rows if row[2] % 5])


def test_a_collate_function_that_drops_rows_needs_ids():
    dropping = loader(numbered(), shuffle=True, collate_fn=drop_every_fifth)
    with pytest.raises(ValueError, match="collate function changed the number of rows.*ids="):
        trainer(ln.ELRCallback()).fit(UserModule(), loader(collate_fn=lambda rows: default_collate(rows[1:])))

    class Scores(ln.ObjectiveCallback):
        def end_epoch(self, run):
            self.labels = run.predict()[1]

    remember, scores = Remember(), Scores(ids=2)
    trainer(remember, scores).fit(UserModule(), dropping)
    kept = torch.arange(40) % 5 > 0
    assert torch.equal(remember.visits.values, 2 * kept.short())
    assert torch.equal(scores.labels, torch.where(kept, dataset().tensors[1], -100))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dropping", "stream", "whole batches"])
def test_ranks_with_batches_of_unequal_length_select_as_one_process_does(form):
    def fit(**flags):
        torch.manual_seed(0)
        module = ln.CoTeachingModule(nn.Linear(6, 3), None, 3, ramp_epochs=1, ids=2, num_examples=47)
        runner, rows = trainer(max_epochs=4, **flags), numbered(dataset(47))
        world, rank = runner.world_size, runner.global_rank
        data = DataLoader(Stream(rows[rank::world]), 16 // world, collate_fn=drop_every_fifth)
        if form == "dropping":
            sampler = DistributedSampler(rows, world, rank)
            data = DataLoader(rows, 16 // world, sampler=sampler, collate_fn=drop_every_fifth)
        runner.fit(module, DataLoader(Stream(list(data)), None) if form == "whole batches" else data)
        return weights(module)

    close(on_each_rank(lambda: fit(devices=2, strategy="ddp"))[0], fit())


def test_several_validation_loaders():
    module, runner = ln.TRevisionModule(nn.Linear(6, 3), 3), trainer(max_epochs=6)
    x, y = dataset().tensors
    runner.fit(module, loader(), [loader(), loader(TensorDataset(x, (y + 1) % 3))])
    first, second = (runner.callback_metrics[f"val_accuracy/dataloader_idx_{index}"] for index in (0, 1))
    assert first != second
    assert module.best.score >= first


def test_a_reloaded_dataset_of_another_length_is_refused():
    class Growing(UserModule):
        def train_dataloader(self):
            return loader(dataset(40 + self.current_epoch))

    with pytest.raises(ValueError, match="40 examples.*has 41"):
        trainer(ln.ELRCallback(), reload_dataloaders_every_n_epochs=1).fit(Growing())
