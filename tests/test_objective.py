"""On an unchanged module, callbacks give the weights of the same loss written out in training_step."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, dataset, fitted, loader, trainer, weights
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import lightning_noisy as ln
from lightning_noisy.losses import GCELoss, MAELoss

GCE = GCELoss()
WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


def gce(**options):
    return ln.RobustLossCallback(GCE, **options)


def decay(module):
    return 0.1 * module.head.weight.square().sum()


class Relabel(ln.ObjectiveCallback):
    def target(self, step):
        return (step.labels + 1) % 3


class KeepEven(ln.ObjectiveCallback):
    def weight(self, step):
        return step.ids % 2 == 0


class KeepAll(ln.ObjectiveCallback):
    def weight(self, step):
        return torch.ones_like(step.losses)


class Shrink(ln.ObjectiveCallback):
    def penalty(self, step):
        return 0.1 * step.logits.square().sum(1)


def smoothed(y):
    return 0.8 * F.one_hot(y, 3) + 0.2 / 3


FORMS = {
    "plain": (lambda m, x, y: F.cross_entropy(m(x), y), lambda m, x, y: GCE(m(x), y).mean()),
    "criterion": (lambda m, x, y: nn.CrossEntropyLoss()(m.forward(x), y), lambda m, x, y: GCE(m(x), y).mean()),
    "nll": (lambda m, x, y: F.nll_loss(m(x).log_softmax(1), y), lambda m, x, y: GCE(m(x), y).mean()),
    "scaled": (lambda m, x, y: 0.5 * F.cross_entropy(m(x), y) / 3, lambda m, x, y: GCE(m(x), y).mean() / 6),
    "other terms": (
        lambda m, x, y: 0.5 * F.cross_entropy(m(x), y) + decay(m),
        lambda m, x, y: 0.5 * GCE(m(x), y).mean() + decay(m),
    ),
    "class weights": (
        lambda m, x, y: F.cross_entropy(m(x), y, WEIGHTS),
        lambda m, x, y: (GCE(m(x), y) * WEIGHTS[y]).sum() / WEIGHTS[y].sum(),
    ),
    "unreduced class weights": (
        lambda m, x, y: F.cross_entropy(m(x), y, WEIGHTS, reduction="none").mean(),
        lambda m, x, y: (GCE(m(x), y) * WEIGHTS[y]).mean(),
    ),
    "smoothing": (
        lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.2),
        lambda m, x, y: GCE(m(x), smoothed(y)).mean(),
    ),
    "sum": (
        lambda m, x, y: 0.1 * F.cross_entropy(m(x), y, reduction="sum"),
        lambda m, x, y: 0.1 * GCE(m(x), y).sum(),
    ),
    "ignored class": (
        lambda m, x, y: F.cross_entropy(m(x), y, ignore_index=2),
        lambda m, x, y: GCE(m(x), y)[y != 2].mean(),
    ),
    "temperature": (lambda m, x, y: F.cross_entropy(m(x) / 2, y), lambda m, x, y: GCE(m(x) / 2, y).mean()),
    "ramp by epoch": (
        lambda m, x, y: F.cross_entropy(m(x), y) / (1 + m.current_epoch),
        lambda m, x, y: GCE(m(x), y).mean() / (1 + m.current_epoch),
    ),
    "ramp by step": (
        lambda m, x, y: F.cross_entropy(m(x), y) / (1 + m.global_step),
        lambda m, x, y: GCE(m(x), y).mean() / (1 + m.global_step),
    ),
    "second view": (
        lambda m, x, y: F.cross_entropy(m(x), y) + m(-x).square().mean(),
        lambda m, x, y: GCE(m(x), y).mean() + m(-x).square().mean(),
    ),
    "second view from the second epoch": (
        lambda m, x, y: F.cross_entropy(m(x), y) + (m(-x).square().mean() if m.current_epoch else 0),
        lambda m, x, y: GCE(m(x), y).mean() + (m(-x).square().mean() if m.current_epoch else 0),
    ),
    "unused second cross-entropy": (
        lambda m, x, y: (F.cross_entropy(m(-x), y), F.cross_entropy(m(x), y))[1],
        lambda m, x, y: GCE(m(x), y).mean(),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_loss_callback_replaces_only_the_classification_term(form):
    theirs, written_out = FORMS[form]
    data = dataset(43)
    close(fitted(theirs, gce(), data=data), fitted(written_out, data=data))


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_of_one_changes_nothing(form):
    close(fitted(FORMS[form][0], KeepAll()), fitted(FORMS[form][0]))


def test_class_weights_and_smoothing_together_survive_a_selection():
    def theirs(rows):
        return lambda m, x, y: F.cross_entropy(m(x)[rows], y[rows], WEIGHTS, label_smoothing=0.2)

    close(fitted(theirs(slice(None)), KeepEven()), fitted(theirs(slice(None, None, 2))))


@pytest.mark.parametrize(
    "flags",
    [
        lambda: {"accumulate_grad_batches": 3},
        lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))},
    ],
)
def test_accumulation_and_loss_scaling(flags):
    theirs, written_out = FORMS["other terms"]
    close(fitted(theirs, gce(), **flags()), fitted(written_out, **flags()), 2e-3)


def test_callbacks_compose_the_same_in_any_order():
    def written_out(m, x, y):
        logits = m(x)
        return GCE(logits, (y + 1) % 3)[::2].mean() + 0.1 * logits.square().sum(1).mean()

    results = [
        fitted(None, *(make() for make in order)) for order in itertools.permutations([Relabel, gce, KeepEven, Shrink])
    ]
    assert all(torch.equal(result, results[0]) for result in results)
    close(results[0], fitted(written_out))


def test_our_module_and_a_users_agree():
    theirs = UserModule()
    ours = ln.NoisyClassifier(
        nn.Sequential(theirs.body, theirs.head),
        3,
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01),
    )
    trainer(gce(), KeepEven(), ln.ELRCallback()).fit(ours, loader())
    close(weights(ours), fitted(None, gce(), KeepEven(), ln.ELRCallback()))


def test_unlabelled_rows_count_for_nothing():
    data = dataset()
    data.tensors[1][3::4] = -100
    data.tensors[1][8:16] = -100

    def written_out(m, x, y):
        return GCE(m(x), y).sum() / (y >= 0).sum().clamp_min(1)

    ours = ln.NoisyClassifier(
        nn.Sequential(*UserModule().children()), 3, loss=GCE, optimizer=lambda p: torch.optim.SGD(p, 0.1, 0.9, 0, 0.01)
    )
    trainer().fit(ours, loader(data))
    close(weights(ours), fitted(written_out, data=data))


@pytest.mark.parametrize(
    "callbacks",
    [
        lambda: [gce(), ln.RobustLossCallback(MAELoss())],
        lambda: [ln.SELFIECallback(), ln.JointOptimizationCallback()],
    ],
)
def test_a_second_claim_is_refused_in_setup_and_leaves_nothing_behind(callbacks):
    runner = trainer(*callbacks())
    with pytest.raises(ValueError, match="each set the"):
        runner.fit(UserModule(), loader())
    assert runner.train_dataloader is None
    assert "process_dataloader" not in vars(runner.strategy)


def test_a_module_with_its_own_loss_refuses_another():
    with pytest.raises(ValueError, match="TRevisionModule and RobustLossCallback"):
        trainer(gce()).fit(ln.TRevisionModule(nn.Linear(6, 3), 3), loader())
    with pytest.raises(ValueError, match="mixtures"):
        trainer(gce()).fit(ln.ELRPlusModule(nn.Linear(6, 3), None, 3), loader())


def test_a_subclass_cannot_drop_callbacks_by_reducing_its_own_loss():
    class Reduces(ln.NoisyClassifier):
        def compute_loss(self, step):
            return F.cross_entropy(step.logits, step.labels)

    with pytest.raises(RuntimeError, match="would leave out KeepEven"):
        trainer(KeepEven()).fit(Reduces(nn.Linear(6, 3), 3), loader())


@pytest.mark.parametrize(("make", "decision"), [(gce, "loss"), (Relabel, "target")])
def test_a_subclass_that_ignores_a_callbacks_decision_is_reported(make, decision):
    class Ignores(ln.NoisyClassifier):
        def compute_loss(self, step):
            return F.cross_entropy(step.logits, step.labels, reduction="none")

    with pytest.warns(UserWarning, match=f"ignores the {decision}"):
        trainer(make()).fit(Ignores(nn.Linear(6, 3), 3), loader())


def test_a_penalty_that_would_broadcast_is_refused():
    class Column(ln.ObjectiveCallback):
        def penalty(self, step):
            return step.logits[:, :1]

    with pytest.raises(ValueError, match=r"penalty of Column.*\(8, 1\)"):
        fitted(None, Column())


def test_our_module_ignores_the_class_that_its_loss_ignores():
    loss, network = nn.CrossEntropyLoss(ignore_index=2), nn.Sequential(*UserModule().children())
    ours = ln.NoisyClassifier(network, 3, loss=loss, optimizer=lambda p: torch.optim.SGD(p, 0.1, 0.9, 0, 0.01))
    trainer().fit(ours, loader())
    close(weights(ours), fitted(lambda m, x, y: loss(m(x), y)))


def by_hand(logits, y):
    return -logits.log_softmax(1).gather(1, y[:, None]).mean()


def test_a_hand_written_loss_and_labels_made_in_the_step_need_no_argument():
    close(fitted(lambda m, x, y: by_hand(m(x), y), gce()), fitted(FORMS["plain"][1]))
    close(fitted(lambda m, x, y: F.cross_entropy(m(x), 2 - y), gce()), fitted(lambda m, x, y: GCE(m(x), 2 - y).mean()))


def test_of_two_outputs_the_first_is_followed_and_named():
    def auxiliary(m, x, y):
        return F.cross_entropy(m.body(x)[:, :3], y)

    with pytest.warns(UserWarning, match="2 outputs.*that of 'head'.*logits="):
        ours = fitted(lambda m, x, y: F.cross_entropy(m(x), y) + auxiliary(m, x, y), gce())
    close(ours, fitted(lambda m, x, y: GCE(m(x), y).mean() + auxiliary(m, x, y)))


def test_stating_the_term_the_logits_or_the_labels():
    expected = fitted(lambda m, x, y: GCE(m(x), y).mean() + decay(m))
    close(fitted(lambda m, x, y: by_hand(m(x), y) + decay(m), gce(classification_term=by_hand)), expected)

    def auxiliary(m, x, y):
        return F.cross_entropy(m.body(x)[:, :3], y)

    close(
        fitted(lambda m, x, y: F.cross_entropy(m(x), y) + auxiliary(m, x, y), gce(logits="head")),
        fitted(lambda m, x, y: GCE(m(x), y).mean() + auxiliary(m, x, y)),
    )
    close(
        fitted(lambda m, x, y: F.cross_entropy(m(x), 2 - y), gce(unpack=lambda batch: (batch[0], 2 - batch[1]))),
        fitted(lambda m, x, y: GCE(m(x), 2 - y).mean()),
    )


def test_a_penalty_needs_no_term():
    close(
        fitted(lambda m, x, y: by_hand(m(x), y), Shrink()),
        fitted(lambda m, x, y: by_hand(m(x), y) + 0.1 * m(x).square().sum(1).mean()),
    )


def test_dict_batches_and_outputs_with_logits():
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 3)

        def forward(self, input_ids, attention_mask):
            return SimpleNamespace(logits=self.layer(input_ids * attention_mask))

    rows = [{"input_ids": x, "attention_mask": torch.ones(6), "labels": y, "id": 0} for x, y in dataset()]
    module, audit = ln.NoisyClassifier(Wrapped(), 3), ln.LabelAuditCallback()
    runner = trainer(audit)
    runner.fit(module, loader(rows))
    assert torch.equal(audit.result.labels, dataset().tensors[1])
    assert torch.cat(runner.predict(module, loader(rows))).shape == (40, 3)


@pytest.mark.slow
def test_a_compiled_submodule():
    module = UserModule(lambda m, x, y: F.cross_entropy(m.net(x), y))
    module.net = torch.compile(nn.Sequential(module.body, module.head), backend="aot_eager")
    trainer(gce()).fit(module, loader())
    close(weights(module), fitted(FORMS["plain"][1]))


@pytest.mark.filterwarnings("error:Every training step")
def test_a_loss_outside_the_compiled_network_is_seen_without_setting_compilation_aside():
    module = UserModule(FORMS["temperature"][0])
    module.body = torch.compile(module.body, backend="aot_eager")
    trainer(gce()).fit(module, loader())
    close(weights(module), fitted(FORMS["temperature"][1]))
