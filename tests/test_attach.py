"""The audit and robust training on modules that are not one plain cross-entropy, with planted noise."""

import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, trainer, weights
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from test_contract import METHODS
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.ops import sigmoid_focal_loss
from torchvision.transforms import v2

import lightning_noisy as ln
from lightning_noisy.core import bookkeeping
from lightning_noisy.losses import GCELoss
from lightning_noisy.testing._cost import _Probe
from lightning_noisy.testing._problems import FEATURES, BinaryProblem, MultiLabelProblem, Problem

pytestmark = pytest.mark.filterwarnings("ignore:.*(starving|computed from the labels)")


class Module(LightningModule):
    def __init__(self, step, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Flatten(), nn.Linear(FEATURES, 64), nn.ReLU()), nn.Linear(64, width)
        self.step, self.parity = step, nn.Linear(64, 2)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        return self.step(self, *batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2e-3)


def plain(m, x, y):
    return F.cross_entropy(m(x), y)


def in_the_step(m, x, y):
    share, other = float(torch.rand(())), torch.randperm(len(y))
    logits = m(share * x + (1 - share) * x[other])
    return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[other])


def as_timm_does(m, x, y):
    share, smooth = float(torch.rand(())), F.one_hot(y, 4) * 0.9 + 0.025
    x.copy_(share * x + (1 - share) * x.flip(0))
    return torch.sum(-(share * smooth + (1 - share) * smooth.flip(0)) * F.log_softmax(m(x), dim=-1), dim=-1).mean()


def row_by_row(m, x, y):
    share, given = torch.rand(len(y), 1), F.one_hot(y, 4).float()
    return F.cross_entropy(m(x.flip(0).lerp(x, share)), given.flip(0).lerp(given, share))


def collating(mix):
    def collate(rows):
        x, y = default_collate(rows)
        return mix(x.view(-1, 1, 6, 8), y)

    return collate


def focal(m, x, y):
    p = m(x).softmax(1).gather(1, y[:, None])
    return -((1 - p) ** 2 * p.log()).mean()


# The step, the collate function, and whether it mixes.
CLASSES = {
    "mixup in the step": (in_the_step, None, True),
    "mixup now and then": (lambda m, x, y: (in_the_step if m.global_step % 3 == 2 else plain)(m, x, y), None, True),
    "timm's mixup": (as_timm_does, None, True),
    "mixup row by row": (row_by_row, None, True),
    "torchvision's mixup": (plain, collating(v2.MixUp(num_classes=4)), True),
    "torchvision's CutMix": (plain, collating(v2.CutMix(num_classes=4)), True),
    "focal": (focal, None, False),
    "class weights": (lambda m, x, y: F.cross_entropy(m(x), y, torch.tensor([1.0, 1, 8, 0.3])), None, False),
}


def run(problem, step, *callbacks, width=4, epochs=30, **options):
    x, noisy, clean = problem.draw(problem.size, 1)
    module, labels = Module(step, width), noisy if type(problem) is Problem else noisy.float()
    trainer(*callbacks, max_epochs=epochs).fit(module, DataLoader(TensorDataset(x, labels), 50, True, **options))
    return module, noisy != clean


def f1(flagged, wrong):
    return float(2 * (flagged & wrong).sum() / (flagged.sum() + wrong.sum()))


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_the_audit_finds_the_planted_noise_and_robust_training_gains(name):
    (step, collate, mixes), problem, audit = CLASSES[name], Problem(size=1000, noise_rate=0.3), ln.LabelAuditCallback()
    theirs, wrong = run(problem, step, audit, collate_fn=collate)
    assert audit.result.noise_rate == pytest.approx(0.3, abs=0.1 if mixes else 0.06)
    assert f1(audit.result.flagged, wrong) > 0.8
    assert ("mixed the examples" in (audit.result.caveat or "")) == mixes
    ours, _ = run(problem, step, robust := ln.RobustTrainingCallback(), collate_fn=collate)
    assert robust.correction > 0
    assert problem.accuracy(ours) > problem.accuracy(theirs) + 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_clean_labels_look_clean(name):
    (step, collate, _), problem, audit = CLASSES[name], Problem(size=1000, noise_rate=0), ln.LabelAuditCallback()
    module, _ = run(problem, step, audit, ln.RobustTrainingCallback(), collate_fn=collate, epochs=15)
    assert audit.result.noise_rate < 0.02
    assert problem.accuracy(module) > 0.97


@pytest.mark.parametrize("name", CLASSES)
def test_the_audit_leaves_the_weights_bit_identical(name):
    step, collate, _ = CLASSES[name]
    modules = (
        run(Problem(size=200), step, *own, epochs=2, collate_fn=collate)[0] for own in ([], [ln.LabelAuditCallback()])
    )
    assert torch.equal(*map(weights, modules))


def test_rows_that_are_never_mostly_one_example_give_no_audit_and_say_why():
    def halves(m, x, y):
        return F.cross_entropy(z := m((x + x.flip(0)) / 2), y) + F.cross_entropy(z, y.flip(0))

    with pytest.warns(UserWarning, match="left 100% of the rows as they were"):
        run(Problem(size=200), halves, audit := ln.LabelAuditCallback(), ln.RobustTrainingCallback(), epochs=2)
    with pytest.raises(RuntimeError, match="too mixed"):
        _ = audit.result


def test_mixing_that_no_call_reveals_is_refused():
    def hidden(m, x, y):
        share = float(torch.rand(()))
        log_probs = m(share * x + (1 - share) * x.flip(0)).softmax(1).log()
        return -(share * log_probs.gather(1, y[:, None]) + (1 - share) * log_probs.gather(1, y.flip(0)[:, None])).mean()

    with pytest.raises(ValueError, match="rows went elsewhere"):
        run(Problem(size=500), hidden, ln.LabelAuditCallback())


def test_labels_smoothed_in_the_collate_function_give_the_audit_of_label_smoothing():
    ours, theirs, problem = ln.LabelAuditCallback(), ln.LabelAuditCallback(), Problem(size=300)
    run(problem, plain, ours, epochs=5, collate_fn=collating(lambda x, y: (x, F.one_hot(y, 4) * 0.6 + 0.1)))
    run(problem, lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.4), theirs, epochs=5)
    close(ours.result.scores, theirs.result.scores, 1e-4)


def test_soft_labels_of_the_datasets_own_count_as_their_likeliest_class():
    x, y, _ = Problem().draw(100, 1)
    soft, audit = F.one_hot(y, 4) * 0.3 + torch.rand(100, 4) * 0.2, ln.LabelAuditCallback()
    trainer(audit).fit(Module(plain), DataLoader(TensorDataset(x, soft / soft.sum(1, keepdim=True)), 20, True))
    assert torch.equal(audit.result.labels, y)
    assert "mixed" not in (audit.result.caveat or "")


BINARY = {
    "one logit": lambda m, x, y: F.binary_cross_entropy_with_logits(m(x).squeeze(1), y),
    "one probability": lambda m, x, y: nn.BCELoss()(m(x).sigmoid(), y[:, None]),
    "by hand": lambda m, x, y: F.softplus((1 - 2 * y) * m(x)[:, 0]).mean(),
}


@pytest.mark.parametrize("name", BINARY)
def test_one_logit_gives_the_audit_and_the_training_of_two(name):
    results, problem = [], BinaryProblem(size=600, noise_rate=0.3)
    for step in (BINARY[name], lambda m, x, y: F.cross_entropy(F.pad(m(x), (1, 0)), y.long())):
        callbacks = [audit := ln.LabelAuditCallback(), ln.RobustLossCallback(GCELoss())]
        results.append((weights(run(problem, step, *callbacks, width=1, epochs=5)[0]), audit.result.scores))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
    _, wrong = run(problem, BINARY[name], audit, robust := ln.RobustTrainingCallback(), width=1, epochs=10)
    assert robust.correction > 0
    assert f1(audit.result.flagged, wrong) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("pos_weight", [None, torch.tensor([1.0, 3, 5, 10])], ids=["plain", "pos_weight"])
@pytest.mark.parametrize("rate", [0, 0.3])
def test_tags(pos_weight, rate):
    def step(m, x, y):
        return nn.BCEWithLogitsLoss(pos_weight=pos_weight)(m(x), y)

    problem, audit = MultiLabelProblem(size=1000, noise_rate=rate), ln.LabelAuditCallback()
    theirs, wrong = run(problem, step, audit)
    ours, _ = run(problem, step, ln.RobustTrainingCallback())
    assert isinstance(audit.result, ln.MultiLabelAudit)
    assert audit.result.noise_rate == pytest.approx(float(wrong.float().mean()), abs=0.06)
    assert not rate or f1(audit.result.flagged, wrong) > 0.75
    assert problem.accuracy(ours) > problem.accuracy(theirs) + (0.01 if rate else -0.01)


def test_entries_that_the_loss_masks_have_no_label_and_other_methods_refuse_tags():
    def masked(m, x, y):
        return (F.binary_cross_entropy_with_logits(m(x), y, reduction="none") * (x[:, :4] > 0)).mean()

    problem, audit = MultiLabelProblem(size=100), ln.LabelAuditCallback(class_names="abcd")
    run(problem, masked, audit, epochs=2)
    x, labels, _ = problem.draw(100, 1)
    assert torch.equal(audit.result.labels, torch.where(x[:, :4] > 0, labels, -100))
    with pytest.raises(ValueError, match="SELFIECallback.*4 yes-or-no labels.*RobustTrainingCallback"):
        run(problem, masked, ln.SELFIECallback())


def test_each_head_has_its_own_audit_logs_and_saved_state():
    def two(m, x, y, parity):
        return F.cross_entropy(m.head(hidden := m.body(x)), y) + F.cross_entropy(m.parity(hidden), parity)

    def fit(epochs, resume=None):
        audits = [ln.LabelAuditCallback(logits=name) for name in ("head", "parity")]
        robust = [ln.RobustTrainingCallback(logits=name) for name in ("head", "parity")]
        runner, module = trainer(*audits, *robust, max_epochs=epochs), Module(two)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "training_step scores")
            runner.fit(module, DataLoader(TensorDataset(x, noisy, clean % 2), 50), ckpt_path=resume)
        runner.save_checkpoint("a.ckpt")
        return audits, runner.callback_metrics, weights(module)

    x, noisy, clean = Problem(noise_rate=0.3).draw(600, 1)
    (first, second), logs, unbroken = fit(12)
    assert torch.equal(first.result.labels, noisy)
    assert torch.equal(second.result.labels, clean % 2)
    assert logs["head/audit/noise_rate"] > 0.2 > 0.03 > logs["parity/audit/noise_rate"]
    fit(11)
    torch.testing.assert_close(fit(12, "a.ckpt")[2], unbroken)
    with pytest.raises(ValueError, match="Pass logits= to ELRCallback too"):
        trainer(first, second, ln.ELRCallback()).fit(Module(two), DataLoader(TensorDataset(x, noisy, clean % 2), 50))


@pytest.mark.parametrize("names", [("head", "parity"), ("parity", "head")])
def test_each_head_takes_the_labels_of_its_own_loss(names):
    def two(m, x, y, parity):
        return F.cross_entropy(m.head(hidden := m.body(x)), y) + F.cross_entropy(m.parity(hidden), parity)

    x, noisy, clean = Problem(noise_rate=0.3).draw(100, 1)
    audits = {name: ln.LabelAuditCallback(logits=name) for name in names}
    trainer(*audits.values(), max_epochs=2).fit(Module(two), DataLoader(TensorDataset(x, noisy, clean % 2), 50))
    assert torch.equal(audits["head"].result.labels, noisy)
    assert torch.equal(audits["parity"].result.labels, clean % 2)


def test_the_recorder_is_off_while_the_gradients_are_cleared():
    class Clearing(Module):
        def optimizer_zero_grad(self, *args):
            modes.append(torch.overrides._get_current_function_mode_stack())
            super().optimizer_zero_grad(*args)

    modes, (x, y, _) = [], Problem().draw(100, 1)
    trainer(ln.LabelAuditCallback(), max_epochs=2).fit(Clearing(plain), DataLoader(TensorDataset(x, y), 50))
    assert modes == [[]] * 4


def test_the_key_of_one_named_head_is_that_of_no_name():
    trainer(audit := ln.LabelAuditCallback(logits="head")).fit(UserModule(), DataLoader([(torch.ones(6), 0)] * 2, 2))
    assert audit.state_key == "LabelAuditCallback"


def test_a_margin_on_the_labelled_class_is_reported_or_refused():
    def margin(m, x, y):
        return F.cross_entropy(m(x) - 3 * F.one_hot(y, 4), y)

    with pytest.warns(UserWarning, match="computed from the labels"):
        run(Problem(size=100), margin, audit := ln.LabelAuditCallback(), epochs=2)
    assert "margin" in audit.result.caveat
    with pytest.raises(ValueError, match="margin.*RobustTrainingCallback"):
        run(Problem(size=100), margin, ln.RobustTrainingCallback())


def test_a_contrastive_or_adversarial_loss_is_not_taken_for_the_classification():
    def contrastive_first(m, x, y):
        pairs = m.body(x) @ m.body(x).T
        return F.cross_entropy(pairs, torch.arange(len(x))) + plain(m, x, y)

    def adversarial_first(m, x, y):
        m.manual_backward(F.binary_cross_entropy_with_logits(m.parity(m.body(x))[:, 0], torch.ones(len(x))))
        m.manual_backward(plain(m, x, y))

    x, y, _ = Problem().draw(100, 1)
    for step in (contrastive_first, adversarial_first):
        module, audit = Module(step), ln.LabelAuditCallback()
        module.automatic_optimization = step is contrastive_first
        trainer(audit).fit(module, DataLoader(TensorDataset(x, y), 20, True))
        assert torch.equal(audit.result.labels, y)


@pytest.mark.parametrize(
    "method", [m for m in METHODS if issubclass(m, ln.ObjectiveCallback)], ids=lambda m: m.__name__
)
def test_the_shared_arguments_show_in_the_signature_and_arrive(method):
    shared = {"unpack": tuple, "logits": "head", "classification_term": F.cross_entropy, "ids": 2, "num_examples": 9}
    assert shared.keys() <= inspect.signature(method).parameters.keys()
    assert (
        vars(bookkeeping(method(*[F.cross_entropy][: method is ln.RobustLossCallback], **shared)).options).items()
        >= shared.items()
    )


@pytest.mark.parametrize("name", ["log_softmax", "soft", "focal", "one logit", "tags"])
def test_no_step_waits_for_the_device(name, monkeypatch):
    # On a CPU, Adam itself reads its step count.
    monkeypatch.setattr(Module, "configure_optimizers", lambda self: torch.optim.SGD(self.parameters(), 0.1))
    steps = {
        "log_softmax": lambda m, x, y: -(F.log_softmax(m(x), -1) * torch.eye(4)[y]).sum(1).mean(),
        "soft": lambda m, x, y: F.cross_entropy(m(x), torch.eye(4)[y]),
        "one logit": lambda m, x, y: F.binary_cross_entropy_with_logits(m(x)[:, 0], (y > 1).float()),
        "tags": lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), torch.eye(4)[y], reduction="none").mean(),
        "focal": focal,
    }
    with (probe := _Probe()).stack:
        run(Problem(size=200), steps[name], ln.ELRCallback(), ln.LabelAuditCallback(), probe, epochs=2)
    assert not probe.faults


@pytest.mark.parametrize("epochs", [3, 5])
def test_tags_resume_from_a_checkpoint_taken_in_validation(epochs, tmp_path):
    class Validated(Module):
        def validation_step(self, batch, batch_idx):
            pass

    def fit(*callbacks, resume=None):
        module, audit = Validated(lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), y)), ln.LabelAuditCallback()
        runner = trainer(audit, ln.RobustTrainingCallback(), *callbacks, max_epochs=epochs, enable_checkpointing=True)
        runner.fit(module, DataLoader(data, 50), DataLoader(data, 200), ckpt_path=resume)
        return weights(module), audit.result.scores

    x, y, _ = MultiLabelProblem().draw(200, 1)
    data = TensorDataset(x, y.float())
    unbroken = fit(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=False))
    torch.testing.assert_close(fit(resume=tmp_path / "epoch=2.ckpt"), unbroken)


def test_a_hinge_loss_is_audited_and_replaced_only_when_it_is_stated():
    def hinge(m, x, y):
        return F.multi_margin_loss(m(x), y)

    problem = Problem(size=600, noise_rate=0.3)
    theirs, wrong = run(problem, hinge, audit := ln.LabelAuditCallback(), epochs=10)
    assert f1(audit.result.flagged, wrong) > 0.8
    with pytest.raises(ValueError, match="classification_term="):
        run(problem, hinge, ln.RobustLossCallback(GCELoss()), epochs=10)
    ours, _ = run(problem, hinge, ln.RobustTrainingCallback(classification_term=F.multi_margin_loss), epochs=10)
    assert problem.accuracy(ours) > problem.accuracy(theirs)


def test_a_call_for_each_tag_gives_the_audit_of_one_call():
    def by_column(m, x, y):
        logits = m(x)
        return sum(F.binary_cross_entropy_with_logits(logits[:, k], y[:, k]) for k in range(4)) / 4

    audits = [ln.LabelAuditCallback(), ln.LabelAuditCallback()]
    for step, audit in zip(
        (by_column, lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), y)), audits, strict=True
    ):
        run(MultiLabelProblem(size=200), step, audit, epochs=3)
    close(audits[0].result.scores, audits[1].result.scores, 1e-4)


def test_bce_on_one_hot_rows_is_audited_as_one_class_per_example():
    def step(m, x, y):
        return F.binary_cross_entropy_with_logits(m(x), F.one_hot(y, 4) * 0.9 + 0.025)

    _, wrong = run(Problem(size=600, noise_rate=0.3), step, audit := ln.LabelAuditCallback(), epochs=10)
    assert f1(audit.result.flagged, wrong) > 0.8


def test_a_cross_entropy_on_the_networks_own_labels_is_another_term_and_no_mixture():
    def step(own):
        return lambda m, x, y: 0.4 * F.cross_entropy(z := m(x), z.argmax(1)) + 0.6 * own(z, y).mean()

    ours, _ = run(Problem(size=200), step(F.cross_entropy), ln.RobustLossCallback(GCELoss()), epochs=2)
    close(weights(ours), weights(run(Problem(size=200), step(GCELoss()), epochs=2)[0]))


@pytest.mark.parametrize(
    ("step", "width", "warns"),
    [
        (lambda m, x, y: (F.cross_entropy(m(x), y.long(), reduction="none") * (1 + 4 * y)).mean(), 2, True),
        (lambda m, x, y: F.binary_cross_entropy_with_logits(m(x)[:, 0], y, 1 + 4 * y), 1, True),
        (lambda m, x, y: sigmoid_focal_loss(m(x)[:, 0], y, reduction="mean"), 1, True),
        (lambda m, x, y: (F.softplus((1 - 2 * y) * m(x)[:, 0]) * (1 + 4 * y)).mean(), 1, True),
        (lambda m, x, y: sigmoid_focal_loss(m(x)[:, 0], y, alpha=-1, reduction="mean"), 1, False),
        (lambda m, x, y: F.binary_cross_entropy_with_logits(m(x)[:, 0], y, torch.rand(len(y))), 1, False),
        (lambda m, x, y: F.binary_cross_entropy_with_logits(m(x)[:, 0], y, pos_weight=torch.tensor(5.0)), 1, False),
    ],
)
def test_class_weights_that_cannot_be_undone_are_reported(step, width, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(BinaryProblem(size=100), step, ln.LabelAuditCallback(), width=width, epochs=1)
    assert any("weights its rows by their class" in str(warning.message) for warning in caught) == warns


@pytest.mark.slow
def test_rare_clean_tags_are_neither_flagged_nor_explained_away():
    generator = torch.Generator().manual_seed(0)
    y = (torch.rand(4000, 20, generator=generator) < torch.linspace(0.01, 0.12, 20)).float()
    x = y @ (4 * F.normalize(torch.randn(20, FEATURES, generator=generator))) + torch.randn(
        4000, FEATURES, generator=generator
    )
    audit, scores = ln.LabelAuditCallback(), []
    for callbacks in ([], [ln.RobustTrainingCallback(), audit]):
        module = Module(lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), y), 20)
        trainer(*callbacks, max_epochs=40).fit(module, DataLoader(TensorDataset(x[:2000], y[:2000]), 128, True))
        scores.append(f1(module(x[2000:]) > 0, y[2000:] == 1))
    assert scores[1] > scores[0] - 0.02
    assert audit.result.noise_rate < 0.01
