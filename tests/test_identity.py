"""Each row keeps its example, whatever the loader does; or the fit is refused."""

import copy
import io
import pickle
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, fitted, loader, trainer, weights
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, ModelCheckpoint
from test_runtime import Remember
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_noisy as ln
from lightning_noisy.testing._pool import on_each_rank

X, Y = dataset(60).tensors
DATA = TensorDataset(X, Y)
TWO = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}


class Check(ln.ObjectiveCallback):
    """Requires that the logits of each row are those of the example that its id names."""

    def __init__(self, inputs=X, **options):
        super().__init__(**options)
        self.inputs, self.visits = inputs, ln.ExampleTable()

    def setup_run(self, run):
        self.network = run.module.forward

    def observe(self, step):
        with torch.no_grad():
            close(step.probs, self.network(self.inputs[step.ids]).softmax(1))
        self.visits.write(step, self.visits.read(step) + 1)


class Given(UserModule):
    """Its loss is ``step(module, batch)``."""

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)


def keyed(module, batch):
    return F.cross_entropy(module(batch["x"]), batch["y"])


def by_first_feature(rows):
    rows.sort(key=lambda row: row["x" if isinstance(row, dict) else 0][0])
    return default_collate(rows)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "key", [lambda i: i, lambda i: 1000 - 7 * i, lambda i: f"file {i}"], ids=["row", "key", "name"]
)
def test_a_collate_function_that_sorts_is_followed_by_any_id_in_the_rows(key, workers):
    rows, check = [{"x": x, "y": y, "id": key(i)} for i, (x, y) in enumerate(DATA)], Check()
    trainer(check).fit(Given(keyed), loader(rows, shuffle=True, collate_fn=by_first_feature, num_workers=workers))
    assert check.visits.values.tolist() == [2] * 60


def test_one_that_sorts_rows_with_no_id_is_refused_before_any_update():
    runner = trainer(Check())
    with pytest.raises(ValueError, match="changed the order of the rows.*'index'"):
        runner.fit(UserModule(), loader(DATA, shuffle=True, collate_fn=by_first_feature))
    assert runner.global_step == 0


class Drawn(Dataset):
    def __init__(self, key):
        self.key = key

    def __len__(self):
        return 60

    def __getitem__(self, index):
        row = (7 * index + self.shift) % 60
        return {"x": X[row], "y": Y[row], self.key: row}

    shift = 0


class Shifting(Given):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.shift = self.current_epoch


def test_a_dataset_that_ignores_its_index_is_followed_by_the_index_that_it_gives_or_refused():
    audit = ln.LabelAuditCallback()
    with pytest.warns(UserWarning, match="starts afresh.*'clip_index'"):
        trainer(audit, ln.ELRCallback(), max_epochs=4).fit(Shifting(keyed), loader(Drawn("clip_index")))
    assert torch.equal(audit.result.labels, Y)
    with pytest.raises(ValueError, match="60 rows came with another label.*ids="):
        trainer(audit).fit(Shifting(keyed), loader(Drawn("other")))
    trainer(Check(ids="other")).fit(Shifting(keyed), loader(Drawn("other")))


def test_two_visits_in_one_epoch_are_compared_too():
    class Alternating(Drawn):
        def __getitem__(self, index):
            self.shift += 1
            return X[index], torch.tensor(self.shift % 3)

    with pytest.raises(ValueError, match="another label"):
        trainer(Remember(), max_epochs=1).fit(UserModule(), loader(Alternating(None), sampler=[0, 1] * 4))


class Reloading(UserModule):
    def train_dataloader(self):
        return loader(Subset(DATA, self.rows(self.current_epoch)), shuffle=True)


def test_a_reloaded_subset_is_followed_and_new_rows_need_num_examples():
    def fit(check, rows):
        module = Reloading()
        module.rows = rows
        trainer(check, reload_dataloaders_every_n_epochs=1).fit(module)
        return check.visits.values.tolist()

    assert (
        fit(Check(X[10:50]), lambda epoch: range(30, 10, -1) if epoch else range(10, 50)) == [1] + [2] * 20 + [1] * 19
    )
    with pytest.raises(ValueError, match="num_examples=60"):
        fit(Check(), lambda epoch: range(20 * epoch, 20 * epoch + 40))
    assert (
        fit(Check(num_examples=60), lambda epoch: range(20 * epoch, 20 * epoch + 40)) == [1] * 20 + [2] * 20 + [1] * 20
    )


@pytest.mark.slow
def test_a_subset_for_each_rank_is_followed():
    def fit():
        check, rank = Check(), torch.distributed.get_rank()
        trainer(check, **TWO).fit(UserModule(), loader(Subset(DATA, range(rank, 60, 2)), shuffle=True))
        return check.visits.values.tolist()

    assert on_each_rank(fit) == [[2] * 60] * 2


@pytest.mark.slow
@pytest.mark.parametrize("size", [60, 59])
def test_a_dataset_for_each_rank_is_refused_and_the_remedy_works(size):
    def fit():
        rows = torch.arange(size)[torch.distributed.get_rank() :: 2]
        shard, check = TensorDataset(X[rows], Y[rows], rows), Check(ids=2, num_examples=size)
        with pytest.raises(ValueError, match="rank.*ids=.*num_examples="):
            trainer(ln.LabelAuditCallback(), max_epochs=1, **TWO).fit(UserModule(), loader(shard))
        trainer(check, **TWO).fit(UserModule(), loader(shard))
        return check.visits.values.tolist()

    assert on_each_rank(fit) == [[2] * size] * 2


@pytest.mark.parametrize("form", ["dict", "list"])
def test_of_two_loaders_the_one_whose_labels_are_scored_is_followed(form):
    other, main = loader(TensorDataset(-X[:20], Y[:20].flip(0)), shuffle=True), loader(DATA, shuffle=True)
    first, second = ("other", "main") if form == "dict" else (0, 1)

    def step(module, batch):
        return module(batch[first][0]).square().mean() + F.cross_entropy(module(batch[second][0]), batch[second][1])

    check = Check()
    trainer(check).fit(Given(step), {"other": other, "main": main} if form == "dict" else [other, main])
    assert check.visits.values.tolist() == [2] * 60


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_resumes_within_an_epoch_as_it_would_alone(workers, tmp_path):
    def fit(callbacks, resume=None):
        module, saver = UserModule(), ModelCheckpoint(tmp_path / str(len(callbacks)), "{step}", every_n_train_steps=11)
        data = StatefulDataLoader(DATA, 8, shuffle=True, num_workers=workers)
        trainer(*callbacks, saver, enable_checkpointing=True).fit(module, data, ckpt_path=resume)
        return weights(module)

    fit([]), fit([Check()])
    check = Check()
    assert torch.equal(fit([check], tmp_path / "1/step=11.ckpt"), fit([], tmp_path / "0/step=11.ckpt"))
    assert check.visits.values.tolist() == [2] * 60


@pytest.mark.parametrize(
    "choose",
    [lambda y: y != 1, lambda y: slice(2, None), lambda y: y.argsort(stable=True)],
    ids=["mask", "slice", "order"],
)
@pytest.mark.parametrize("early", [False, True], ids=["of the logits", "of the inputs"])
def test_rows_that_the_step_chooses_keep_their_ids(choose, early):
    def step(module, x, y):
        rows = choose(y)
        return F.cross_entropy(module(x[rows]) if early else module(x)[rows], y[rows].long())

    check = Check()
    fitted(step, check, data=DATA)
    assert check.visits.values.sum() == 2 * sum(len(y[choose(y)]) for y in Y.split(8))


@pytest.mark.parametrize("mask", [torch.arange(60) % 3 > 0, torch.arange(59, 19, -1)], ids=["mask", "numbers"])
def test_the_nodes_of_one_graph_are_the_examples(mask):
    def step(module, graph):
        return F.nll_loss(module(graph.x).log_softmax(1)[graph.train_mask], graph.y[graph.train_mask])

    graph, check, audit = SimpleNamespace(x=X, y=Y, train_mask=mask), Check(), ln.LabelAuditCallback()
    trainer(check, audit).fit(Given(step), DataLoader([graph], collate_fn=lambda items: items[0]))
    assert torch.equal(audit.result.labels[mask], Y[mask])
    assert (audit.result.labels == -100).sum() == 20


def test_only_the_seed_nodes_of_a_sampled_neighbourhood_are_scored():
    def sample(seeds):
        nodes = torch.cat([torch.tensor(seeds), torch.randint(60, (5,))])
        return SimpleNamespace(x=X[nodes], y=Y[nodes], batch_size=len(seeds))

    def step(module, batch):
        return F.cross_entropy(module(batch.x)[: batch.batch_size], batch.y[: batch.batch_size])

    check = Check()
    trainer(check).fit(Given(step), DataLoader(range(60), 8, shuffle=True, collate_fn=sample))
    assert check.visits.values.tolist() == [2] * 60


@pytest.mark.parametrize(
    "finder", [lambda: BatchSizeFinder(max_trials=2), lambda: LearningRateFinder(num_training_steps=5)]
)
def test_a_finder_leaves_the_ids_and_no_visits_of_its_own(finder):
    class Tuned(UserModule):
        batch_size, lr = 4, 0.1

        def train_dataloader(self):
            return loader(DATA, self.batch_size, shuffle=True)

        val_dataloader = train_dataloader

        def validation_step(self, batch, batch_idx):
            self(batch[0])

    check = Check()
    trainer(check, finder()).fit(Tuned())
    assert check.visits.values.tolist() == [2] * 60


def test_exported_ids_name_the_rows_beneath_a_split_also_from_a_checkpoint():
    train = Subset(random_split(DATA, [50, 10])[0], range(5, 45))
    rows, audit, again = (
        [train.dataset.indices[i] for i in train.indices],
        ln.LabelAuditCallback(),
        ln.LabelAuditCallback(),
    )
    fitted(None, audit, data=train)
    again.load_state_dict(audit.state_dict())
    frame = again.result.to_frame()
    assert frame["id"].tolist() == [rows[index] for index in frame["index"]]
    assert frame["given_label"].tolist() == Y[frame["id"].tolist()].tolist()
    for names in ([f"r{i}" for i in range(60)], pd.Series([f"r{i}" for i in rows])):
        fitted(None, audit := ln.LabelAuditCallback(ids=names), data=train)
        assert audit.result.ids == [f"r{i}" for i in rows]
    with pytest.raises(ValueError, match="ids has 7 names.*40 rows"):
        fitted(None, ln.LabelAuditCallback(ids=range(7)), data=train)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_fit_that_goes_on_with_mended_labels_starts_its_audit_afresh(resumed):
    def make(epochs):
        return trainer(ln.RobustTrainingCallback(), audit, max_epochs=epochs)

    audit, module = ln.LabelAuditCallback(), UserModule()
    (runner := make(3)).fit(module, loader(TensorDataset(X, Y.index_fill(0, torch.tensor(59), 0))))
    runner.save_checkpoint("a.ckpt")
    runner.fit_loop.max_epochs = 6
    with pytest.warns(UserWarning, match="other labels than in the fit that this one continues"):
        (make(6) if resumed else runner).fit(module, loader(DATA), ckpt_path="a.ckpt" if resumed else None)
    assert torch.equal(audit.result.labels, Y)
    assert len(audit.tracker.disputed_shares) == 2


def test_a_skipped_epoch_leaves_compilation_and_the_ids_alone():
    class Skips(UserModule):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if self.current_epoch % 2 == 0 else None

    check, graphs, module = Check(), [], Skips()
    trainer(check, max_epochs=5).fit(module, loader(DATA, shuffle=True))
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert len(graphs) == 1
    assert check.visits.values.tolist() == [2] * 60
    assert not any(layer._forward_hooks for layer in module.modules())


def test_a_network_that_is_saved_or_copied_in_a_fit_takes_nothing_with_it():
    def size(layer):
        torch.save(layer, file := io.BytesIO())
        return file.tell()

    class Copies(UserModule):
        def training_step(self, batch, batch_idx):
            sizes.append(size(copy.deepcopy(self.head)))
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            assert not any(layer._forward_hooks for layer in self.modules())

    sizes, audit, module = [], ln.LabelAuditCallback(), Copies()
    audit.needs_features = True
    (runner := trainer(audit)).fit(module, loader(DATA))
    assert max(sizes) < size(module.head) + 300
    assert type(pickle.loads(pickle.dumps(runner.train_dataloader))) is DataLoader
