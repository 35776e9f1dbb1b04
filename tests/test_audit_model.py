"""Auditing with a model that is already trained: ``audit_model``, and the callback outside a fit."""

import copy
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import close, trainer, weights
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from public import SHAPES
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)
from torchmetrics.classification import MulticlassAccuracy

import lightning_noisy as ln

SIZE = 91
CLEAN = torch.arange(SIZE) % 3
X = 4 * F.one_hot(CLEAN, 6) + 0.5 * torch.randn(SIZE, 6, generator=torch.Generator().manual_seed(0))
WRONG = torch.arange(SIZE) % 10 == 4
Y = (CLEAN + WRONG) % 3
DATA = TensorDataset(X, Y)


def network(outputs=3):
    """It predicts the clean classes with no training."""
    first, last = nn.Linear(6, 6, bias=False), nn.Linear(6, outputs, bias=False)
    nn.init.eye_(first.weight), nn.init.eye_(last.weight)
    return nn.Sequential(first, nn.BatchNorm1d(6), nn.Dropout(0.1), last)


def batches(data=DATA, size=16, **options):
    return DataLoader(data, size, **options)


def finds(audit, labels=Y, wrong=WRONG):
    assert torch.equal(audit.labels, labels)
    assert audit.scores[wrong].min() > audit.scores[~wrong].max()


class Function(nn.Module):
    def __init__(self, function, net=None):
        super().__init__()
        self.net, self.function = net or network(), function

    def forward(self, *args, **kwargs):
        return self.function(self.net, *args, **kwargs)


def plain_step(module, batch):
    module.log("loss", loss := F.cross_entropy(module.net(batch[0]), batch[1]))
    return loss


class Trained(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Steps(Trained):
    def __init__(self, step=plain_step):
        super().__init__()
        self.step = step

    def training_step(self, batch, batch_idx):
        return plain_step(self, batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, batch)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0]).argmax(1)


def sorting(rows):
    return default_collate(sorted(rows, key=lambda row: float(row[0][5])))


LOADERS = {
    "shuffled": lambda: batches(shuffle=True),
    "drop_last": lambda: batches(shuffle=True, drop_last=True),
    "lone last row": lambda: batches(size=10),
    "weighted": lambda: batches(sampler=WeightedRandomSampler(Y + 0.1, 20)),
    "distributed": lambda: batches(sampler=DistributedSampler(DATA, 4, 1)),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=BatchSampler(RandomSampler(DATA), 8, True)),
    "batches as indices": lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 8, True)),
    "workers": lambda: batches(shuffle=True, num_workers=1, persistent_workers=True),
    "sorting collate": lambda: batches(TensorDataset(X, Y, torch.arange(SIZE)), shuffle=True, collate_fn=sorting),
    "list": lambda: list(batches()),
    "arrays": lambda: [(X.numpy(), Y.numpy())],
    "generator": lambda: iter(batches()),
    "numbered stream": lambda: ({"x": X[r], "y": Y[r], "index": r} for r in torch.randperm(SIZE).split(16)),
    "one-hot": lambda: batches(TensorDataset(X, F.one_hot(Y).float())),
    "double inputs": lambda: batches(TensorDataset(X.double(), Y[:, None])),
}


@pytest.fixture(scope="module")
def expected():
    return ln.audit_model(network(), batches())


@pytest.mark.parametrize("name", LOADERS)
def test_every_row_is_scored_once_and_in_dataset_order(name, expected):
    audit = ln.audit_model(network(), LOADERS[name]())
    finds(audit)
    close(audit.scores, expected.scores, 1e-3)


def test_a_samplers_choice_of_rows_is_kept_and_a_subsets_rows_are_named():
    audit = ln.audit_model(network(), batches(sampler=SubsetRandomSampler(range(20, 80))))
    assert audit.seen.nonzero()[:, 0].tolist() == list(range(20, 80))
    rows = list(range(80, 20, -1))
    audit = ln.audit_model(network(), batches(Subset(DATA, rows), shuffle=True), ids=[f"r{i}" for i in range(SIZE)])
    finds(audit, Y[rows], WRONG[rows])
    assert list(audit.ids[:2]) == ["r80", "r79"]


MODELS = {
    "log-probabilities": lambda: nn.Sequential(network(), nn.LogSoftmax(1)),
    "probabilities": lambda: nn.Sequential(network(), nn.Softmax(1)),
    ".logits": lambda: Function(lambda net, x: SimpleNamespace(logits=net(x))),
    "features first": lambda: Function(lambda net, x: (features := net[:3](x), net[3](features))),
    "convolutional head": lambda: Function(lambda net, x: net(x)[..., None, None]),
    "double": lambda: network().double(),
    "compiled": lambda: torch.compile(network(), backend="eager"),
    "ours": lambda: ln.NoisyClassifier(network(), 3),
    "validation_step": Steps,
    "accuracy only": lambda: Steps(lambda self, batch: (self.net(batch[0]).argmax(1) == batch[1]).float()),
    "loss by hand": lambda: Steps(lambda self, b: -self.net(b[0]).log_softmax(1).gather(1, b[1][:, None]).mean()),
    "margin": lambda: Steps(lambda self, b: F.cross_entropy(self.net(b[0]) - 9 * F.one_hot(b[1], 3), b[1])),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_form_of_the_model_does_not_matter(name, expected):
    close(ln.audit_model(MODELS[name](), batches()).scores, expected.scores, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    finds(ln.audit_model(network().to(dtype), batches()))


@pytest.mark.parametrize("squash", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_a_single_output_is_the_score_of_yes(squash):
    labels = (CLEAN == 0) ^ WRONG
    model = nn.Sequential(Function(lambda net, x: 2 * net(x) - 4, network(1)), squash)
    finds(ln.audit_model(model, batches(TensorDataset(X, labels.float()))), labels.long())
    finds(ln.audit_model(model, batches(TensorDataset(X, 2 * labels - 1))), labels.long())


def test_dict_batches_string_labels_and_checked_rows():
    names = ["owl", "cat", "dog"]
    rows = [{"values": x, "scale": torch.ones(1), "label": names[y]} for x, y in DATA]
    model = Function(lambda net, values, scale: {"logits": net(values * scale)})
    audit = ln.audit_model(model, batches(rows), {i: names[CLEAN[i]] for i in range(30)}, class_names=names)
    finds(audit)
    assert (list(audit.class_names), audit.num_verified) == (names, 30)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_scripted_model_keeps_its_mode():
    finds(ln.audit_model(model := torch.jit.script(network()), batches()))
    assert all(layer.training for layer in model.modules())


def test_an_encoders_output_is_taken_for_features():
    finds(ln.audit_model(Function(lambda _, x: F.pad(x, (5, 0))), batches()))


def test_a_step_may_convert_the_labels_or_score_only_some_rows():
    def step(module, batch):
        known = batch[1] > 0
        return F.cross_entropy(module.net(batch[0])[known], batch[1][known] - 1)

    known = (torch.arange(SIZE) % 7 > 0) & (torch.arange(SIZE) // 16 != 2)
    audit = ln.audit_model(Steps(step), batches(TensorDataset(X, (Y + 1) * known)))
    finds(audit, Y.where(known, -100), WRONG & known)


def test_logits_chooses_a_head():
    def step(module, batch):
        return F.cross_entropy(module.other(batch[0]), batch[1]) + F.cross_entropy(module.net(batch[0]), batch[2])

    module = Steps(step)
    module.other = network()
    finds(ln.audit_model(module, batches(TensorDataset(X, CLEAN, Y)), logits="net"))


def test_tags_that_a_model_has_memorised_are_audited_by_its_features():
    true = F.one_hot(CLEAN).float()
    true[:, 2] = 1 - true[:, 0]
    tags = (true - WRONG[:, None] * torch.eye(3)[0]).abs()
    known = Function(lambda net, x: 0 * net(x) + 20 * tags[torch.cdist(x, X).argmin(1)] - 10)
    audit = ln.audit_model(known, batches(TensorDataset(X, tags), shuffle=True))
    assert isinstance(audit, ln.MultiLabelAudit)
    finds(audit, tags.long(), tags != true)


def positions(grid):
    """Inputs with the classes last, and labels that are wrong in a part of every tenth example."""
    true = torch.randint(3, (SIZE, *grid), generator=torch.Generator().manual_seed(0))
    labels = true.clone()
    labels[WRONG, :3] = (true[WRONG, :3] + 1) % 3
    labels[:, -1] = -100
    return batches(TensorDataset(4 * F.one_hot(true, 6).float(), labels), shuffle=True, drop_last=True)


@pytest.mark.filterwarnings("ignore:.*shuffling")
@pytest.mark.parametrize("grid", [(8,), (8, 5)])
def test_labels_per_token_or_pixel_give_their_own_audit(grid):
    def step(module, batch):
        known = batch[1] >= 0
        return F.cross_entropy(module.net(batch[0])[known], batch[1][known])

    module = Steps(step)
    module.net = network()[3]
    trainer(callback := ln.LabelAuditCallback()).test(module, batches(positions(grid).dataset), verbose=False)
    classes_first = Function(lambda net, x: net(x).movedim(-1, 1), module.net)
    for audit in (callback.result, *(ln.audit_model(m, positions(grid)) for m in (module, module.net, classes_first))):
        assert isinstance(audit, ln.PositionAudit) and audit.seen.all()
        assert audit.scores[WRONG].min() > audit.scores[~WRONG].max()


class Manual(Trained):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.accuracy, self.losses = MulticlassAccuracy(3), []

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.accuracy.update(logits := self.net(batch[0] + 0 * torch.rand(()) * random.random()), batch[1])
        self.losses.append(np.random.rand())
        loss = F.cross_entropy(logits, batch[1])
        self.net[0].weight.data.mul_(1.001)
        self.manual_backward(loss)
        optimizer.step()


def test_the_model_the_loader_and_the_random_state_are_left_as_they_were():
    module = Manual()
    trainer(max_epochs=1).fit(module, batches())
    module.net[2].eval()
    data = batches(shuffle=True, generator=torch.Generator().manual_seed(0))

    def state():
        layers = [(layer.training, len(layer._forward_hooks), sorted(vars(layer))) for layer in module.modules()]
        tensors = [*module.state_dict().values(), *(p.grad for p in module.parameters()), module.accuracy.tp]
        tensors += [torch.get_rng_state(), data.generator.get_state(), np.random.get_state()[1]]
        others = list(module.losses), random.getstate(), np.random.get_state()[2], module.trainer
        return layers, [tensor.tolist() for tensor in tensors], others

    before = state()
    finds(ln.audit_model(module, data))
    assert state() == before


class Mixing(Trained):
    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net((x + x.flip(0)) / 2)
        return F.cross_entropy(logits, y) + F.cross_entropy(logits, y.flip(0))


def mixing(rows):
    x, y = default_collate(rows)
    return x.lerp(x.flip(0), 0.3), F.one_hot(y, 3).float().lerp(F.one_hot(y.flip(0), 3).float(), 0.3)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (object(), batches(), "find_label_issues"),
        (network(), DATA, "Wrap the dataset"),
        (network(), [], "no batches"),
        (network(), batches(X), "no labels.*unpack="),
        (network(), batches(TensorDataset(X[:, :5], Y)), "shapes cannot be multiplied"),
        (network(1), batches(TensorDataset(X, X[:, 0])), "measurements"),
        (network(), batches(collate_fn=sorting), "changed the order"),
        (network(), batches(collate_fn=mixing), "collate function mixes"),
        (nn.Identity(), [(torch.rand(4, 2, 5, 5), torch.ones(4, 2, 5, 5))], "2 masks"),
        (network(), batches(TensorDataset(X, Y + 1)), "holds 3.*from 0 to 2"),
        (network(), [(X * torch.nan, Y)], "hold NaN"),
        (Mixing(), batches(), "mixes the examples"),
        (Trained(), batches(), "no forward"),
    ],
)
def test_what_cannot_be_audited_is_told_why(model, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ln.audit_model(model, data)


@pytest.mark.filterwarnings("ignore:.*shuffling")
@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_the_callback_gives_the_audit_of_audit_model_and_leaves_nothing_behind(call, expected, tmp_path):
    runner = trainer(audit := ln.LabelAuditCallback(out=tmp_path))
    before = set(vars(runner.strategy)), list(runner.callbacks)
    getattr(runner, call)(Steps(), batches(shuffle=True))
    close(audit.result.scores, expected.scores, 1e-3)
    assert audit.results == {call: audit.result}
    assert (tmp_path / call / "issues.csv").exists()
    assert (set(vars(runner.strategy)), runner.callbacks) == before


def test_several_loaders_and_a_limit_on_their_batches():
    audit = ln.LabelAuditCallback()
    loaders = {"all": batches(), "a/b": batches(Subset(DATA, range(30, 70)))}
    trainer(audit, limit_val_batches=4).validate(Steps(), loaders, verbose=False)
    whole, part = audit.results["validate_all"], audit.results["validate_a/b"]
    finds(whole, Y.where(torch.arange(SIZE) < 64, -100), WRONG & whole.seen)
    finds(part, Y[30:70], WRONG[30:70])
    assert list(part.ids) == list(range(30, 70))


def test_the_callback_reads_our_modules_and_survives_an_overridden_setup():
    class Mine(ln.LabelAuditCallback):
        def setup(self, trainer, pl_module, stage):
            pass

    nn.init.zeros_((peer := network())[3].weight)
    module = ln.CoTeachingModule(network(), peer, 3, noise_rate=0.1)
    trainer(audit := Mine()).test(module, batches(), verbose=False)
    finds(audit.result)


def test_a_test_after_a_fit_leaves_the_fits_audit_files_and_state(tmp_path):
    audit = ln.LabelAuditCallback(out=tmp_path, verified={i: int(CLEAN[i]) for i in range(30)}, ids=range(SIZE))
    runner, module = trainer(audit), Steps()
    runner.fit(module, batches())
    fitted, table, state = audit.result, (tmp_path / "issues.csv").read_text(), repr(audit.state_dict())
    runner.test(module, batches(TensorDataset(X[40:], Y[40:])), verbose=False)
    assert audit.result is fitted
    assert ((tmp_path / "issues.csv").read_text(), repr(audit.state_dict())) == (table, state)
    finds(audit.results["test"], Y[40:], WRONG[40:])
    assert not audit.results["test"].num_verified
    assert copy.deepcopy(audit).results.keys() == {"test"}


@pytest.mark.parametrize(
    ("step", "data", "message"),
    [
        (lambda module, batch: None, batches(), "no output"),
        (lambda module, batch: module.net(batch), batches(X), "no labels"),
        (lambda module, batch: None, CombinedLoader([batches(), batches()], "min_size"), "several loaders"),
    ],
)
def test_a_step_that_cannot_be_read_gets_one_warning(step, data, message):
    with pytest.warns(UserWarning, match=f"no audit of 'test'.*{message}") as caught:
        trainer(audit := ln.LabelAuditCallback()).test(Steps(step), data, verbose=False)
    assert sum("no audit" in str(warning.message) for warning in caught) == 1
    assert audit.results == {}


def test_predict_says_at_its_first_batch_that_there_are_no_labels_and_a_writer_keeps_its_indices():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            seen.append((indices[0], sum("no labels" in str(warning.message) for warning in caught)))

    seen = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(ln.LabelAuditCallback(), Writer()).predict(Steps(), batches(TensorDataset(X), 50))
    assert seen == [(0, 1), (50, 1)]


def test_a_step_that_squeezes_a_lone_last_row():
    module = Steps(lambda module, batch: F.cross_entropy(module.net(batch[0]).squeeze(), batch[1].squeeze()))
    trainer(audit := ln.LabelAuditCallback()).test(module, batches(size=10), verbose=False)
    finds(audit.result)


@pytest.mark.filterwarnings("ignore:.*nested")
def test_the_metrics_are_those_without_the_callback_also_on_a_transformers_fast_path():
    def encode(net, x):
        return net[1](net[0](x[:, None].expand(-1, 3, -1), src_key_padding_mask=padding.expand(len(x), -1)).mean(1))

    padding, module = torch.tensor([False, False, True]), Steps()
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)
    module.net = Function(encode, nn.Sequential(encoder, network()))
    plain, watched = (trainer(*c).test(module, batches(), verbose=False) for c in ([], [ln.LabelAuditCallback()]))
    close(watched[0]["loss"], plain[0]["loss"])


def test_an_evaluation_too_large_to_keep_goes_on_without_an_audit(monkeypatch):
    monkeypatch.setattr("lightning_noisy._memory.free_memory", lambda: 1000)
    with pytest.warns(UserWarning, match="no audit of 'test'.*memory"):
        assert trainer(ln.LabelAuditCallback()).test(Steps(), batches(), verbose=False)[0]["loss"] > 0


def test_an_error_in_the_users_step_is_theirs_and_leaves_no_hook():
    module = Steps(lambda module, batch: module.net(batch[0]) + torch.ones(7))
    with pytest.raises(RuntimeError, match="size of tensor"):
        (runner := trainer(ln.LabelAuditCallback())).validate(module, batches())
    assert not any(layer._forward_hooks for layer in module.modules())
    assert "validation_step" not in vars(runner.strategy)


def test_a_fit_audits_its_validation_labels_by_the_best_epoch_and_trains_as_before(tmp_path):
    def step(module, batch):
        return F.cross_entropy(module.net(batch[0]).roll(int(module.current_epoch != 1), 1), batch[1])

    def fit(**options):
        torch.manual_seed(0)
        audit, module = ln.LabelAuditCallback(**options), Steps(step)
        runner = trainer(audit, ln.RobustTrainingCallback(), max_epochs=3, num_sanity_val_steps=2)
        runner.fit(module, batches(shuffle=True), batches(TensorDataset(X[10:], Y[10:]), num_workers=1))
        return audit, weights(module)

    (audit, trained), (plain, plainly_trained) = fit(validation=True, out=tmp_path), fit()
    assert torch.equal(trained, plainly_trained) and torch.equal(audit.result.scores, plain.result.scores)
    assert plain.results == {}
    found = audit.results["fit_validation"]
    finds(found, Y[10:], WRONG[10:])
    assert torch.equal(found.suggested, CLEAN[10:])
    assert (tmp_path / "fit_validation" / "report.html").exists()


class Stream:
    def __iter__(self):
        return iter(batches())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*sync_dist")
def test_two_processes_give_the_audit_of_one(expected, tmp_path):
    audit = ln.LabelAuditCallback(out=tmp_path)
    loaders = [batches(), Stream()]
    trainer(audit, devices=2, strategy="ddp_spawn").validate(Steps(), loaders, verbose=False)
    assert len(audit.results) == 2
    for found in audit.results.values():
        finds(found)
        close(found.scores, expected.scores, 1e-3)
    assert len((tmp_path / "validate_0" / "issues.csv").read_text().splitlines()) == SIZE + 1


@pytest.mark.slow
def test_a_hugging_face_model_with_a_tokenisers_batches():
    from public.shapes_text import bert
    from transformers import BatchEncoding

    def collate(rows):
        return BatchEncoding(default_collate(rows))

    rows = [{"input_ids": torch.tensor([1, 2 + c, 0]), "attention_mask": torch.tensor([1, 1, 0])} for c in CLEAN]
    data = batches([row | {"labels": y} for row, y in zip(rows, Y, strict=True)], shuffle=True, collate_fn=collate)
    torch.manual_seed(0)
    model = bert(3)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in [*data] * 8:
        model(**batch).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    finds(ln.audit_model(model, data))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(SHAPES))
def test_the_stand_ins_for_public_modules(name):
    shape = SHAPES[name](0.25)
    flags = dict(shape.flags)
    trainer(*flags.pop("callbacks", ()), max_epochs=6, **flags).fit(shape.module, **shape.fit)
    data = shape.fit.get("train_dataloaders") or shape.fit["datamodule"].train_dataloader()
    # One dataset ignores its index.
    audit = ln.audit_model(shape.module, data, ids="video_index" if name == "pytorchvideo" else None)
    wrong = shape.wrong.flatten()
    assert wrong[audit.scores.flatten().topk(int(wrong.sum())).indices].float().mean() > 0.75
