"""MultiLabelNoisyClassifier, its low-rank head, and the audit of (example, label) pairs."""

import csv
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import UserModule, close, trainer, weights
from lightning.pytorch.tuner import Tuner
from test_binary import batches
from torch import nn
from torch.utils.data import DataLoader

import lightning_noisy as ln
from lightning_noisy.audit import audit_pairs
from lightning_noisy.losses import unbiased_loss
from lightning_noisy.noise import corrupt_multilabel
from lightning_noisy.testing._pool import WORLD, on_each_rank
from lightning_noisy.testing._problems import Problem
from lightning_noisy.testing._subject import Subject

POSITIVE, NEGATIVE = [0.5, 0.1, 0.3], [0.05, 0.3, 0.0]


def tags(size, count=3):
    clean = (torch.rand(size, count) < 0.4).long()
    return 4 * clean - 2 + torch.randn(size, count), clean


def module_of(model=None, rate=0.05, **options):
    model = model or nn.Linear(3, 3)
    return ln.MultiLabelNoisyClassifier(model, 3, optimizer=lambda own: torch.optim.Adam(own, rate), **options)


def test_the_loss_is_the_sum_of_each_observed_labels_unbiased_loss():
    x, y = tags(20)
    y[::3, 1], y[4] = -100, -100
    module = module_of(positive_rate=POSITIVE, negative_rate=NEGATIVE, correction="unbiased", non_negative=False)
    expected = unbiased_loss(module(x), y, POSITIVE, NEGATIVE).sum().item() / 19
    (fit := trainer(max_epochs=1)).fit(module, batches(x, y))
    close(fit.callback_metrics["train_loss"], expected)


@pytest.mark.parametrize(
    ("non_negative", "expected"), [(True, 1.25 * 0.474077), (False, 2.25 * 0.474077 - 0.25 * 0.974077)]
)
def test_a_class_whose_estimated_error_is_below_zero_is_paused(non_negative, expected):
    # Every label is fitted, at a margin of 0.5, though a fifth of the negatives read positive. So the positives'
    # error is estimated below zero, and only the negatives' part of the risk is left.
    y, network = torch.tensor([[1, 1, 0], [0, 0, 1]]), nn.Linear(3, 3, bias=False)
    nn.init.eye_(network.weight)
    options = {"positive_rate": 0.0, "negative_rate": 0.2, "correction": "unbiased", "non_negative": non_negative}
    (fit := trainer(max_epochs=1)).fit(module_of(network, **options), batches(y - 0.5, y))
    close(fit.callback_metrics["train_loss"], 3 / 2 * expected)


def test_scores_are_means_over_the_observed_entries():
    x, y = tags(50)
    y[::3, 1], y[4] = -100, -100
    module, known = module_of(), y != -100
    logits, labels = module(x)[known], y[known]
    (scores,) = trainer().test(module, batches(x, y, 7), verbose=False)
    f1 = 2 * ((logits >= 0) * labels).sum() / ((logits >= 0).sum() + labels.sum())
    expected = [
        F.binary_cross_entropy_with_logits(logits, labels.float()),
        ((logits >= 0) == labels).float().mean(),
        f1,
    ]
    close([scores.pop(f"test_{name}") for name in ("loss", "accuracy", "f1")], torch.stack(expected).detach().double())
    assert not scores
    second = trainer().validate(module, [batches(x[:9], y[:9]), batches(x, y)], verbose=False)[1]
    close(second["val_accuracy/dataloader_idx_1"], expected[1].item())


@pytest.mark.parametrize(
    ("options", "positive", "negative"),
    [
        ({}, POSITIVE, NEGATIVE),
        ({"negative_rate": NEGATIVE}, POSITIVE, NEGATIVE),
        ({"per_label": False}, [0.4] * 3, [0.1] * 3),
        ({"noise": "partial"}, [0] * 3, [0.5, 0.1, 0.3]),
        ({"noise": "weak"}, POSITIVE, [0] * 3),
    ],
    ids=["per label", "one given", "uniform", "partial", "weak"],
)
def test_rates_are_estimated_and_the_audit_finds_the_flips(options, positive, negative):
    x, clean = tags(10_000)
    noisy = corrupt_multilabel(clean, positive, negative, seed=7)
    noisy[torch.rand(noisy.shape) < 0.1] = -100
    module, audit = module_of(**options), ln.LabelAuditCallback()
    trainer(audit, max_epochs=6).fit(module, batches(x, noisy, 400))
    close(torch.stack([module.positive_rate, module.negative_rate]), [positive, negative], 0.08)
    assert options.get("per_label", True) or len(module.positive_rate.unique()) == 1
    assert ((module(x) >= 0) == clean).float().mean() > 0.96
    result, known = audit.result, noisy != -100
    wrong = known & (noisy != clean)
    close(result.noise_rate, (wrong.sum() / known.sum()).item(), 0.04)
    assert 2 * (wrong & result.flagged).sum() / (wrong.sum() + result.flagged.sum()) > 0.9
    assert torch.equal(result.labels, noisy)
    assert torch.equal(result.suggested != noisy, result.flagged)
    assert not result.scores[~known].any()
    low, high = result.noise_interval
    assert low < wrong.sum() / known.sum() < high < low + 0.12


@pytest.mark.parametrize("users_module", [False, True])
def test_the_audits_scores_are_probabilities(users_module):
    x, clean = tags(3000)
    noisy = corrupt_multilabel(clean, 0.2, 0.1, seed=7)
    # They are only as calibrated as the predictions, so this one learns fast.
    module, audit = module_of(rate=0.2, positive_rate=0.2, negative_rate=0.1), ln.LabelAuditCallback()
    if users_module:
        module, x = UserModule(lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), y.float())), F.pad(x, (0, 3))
    trainer(audit, max_epochs=4).fit(module, batches(x, noisy, 100))
    result, wrong = audit.result, (noisy != clean).float()
    close(result.scores.mean(), wrong.mean(), 0.03)
    for chosen in (result.scores < 0.2, result.scores > 0.8):
        close(result.scores[chosen].mean(), wrong[chosen].mean(), 0.05)
    assert result.noise_interval[0] < wrong.mean() < result.noise_interval[1]
    assert wrong[result.next_to_review(100)].sum(1).mean() > 1.5


def test_targets_may_be_integer_bool_float_or_lists():
    x, y = tags(12)

    def fitted(labels):
        torch.manual_seed(0)
        trainer().fit(module := module_of(), DataLoader(list(zip(x, labels, strict=True)), 3))
        return weights(module)

    assert all(torch.equal(fitted(y), fitted(form)) for form in (y.bool(), y.float(), y.byte(), y.tolist()))


@pytest.mark.slow
def test_the_trace_penalty_lowers_the_rank():
    x = torch.randn(1000, 8)
    y = (x[:, :1] + 0.3 * x[:, 1:4] > 0).long()

    def spectrum(penalty):
        head = ln.LowRankHead(8, 3, rank=3)
        module = module_of(head, positive_rate=0.0, negative_rate=0.0, trace_penalty=penalty)
        trainer(max_epochs=12).fit(module, batches(x, y, 100))
        return torch.linalg.svdvals(head.weight.detach()), head.penalty().item()

    (free, _), (penalised, penalty) = spectrum(0), spectrum(0.2)
    assert free[1] > 1 > 0.05 > penalised[1]
    close(penalty, penalised.sum().item(), 0.1)


def test_the_audit_resumes():
    x, clean = tags(60)
    data = DataLoader(list(zip(x, corrupt_multilabel(clean, 0.3, 0.1), strict=True)), 16)

    def fitted(epochs, **options):
        torch.manual_seed(0)
        (fit := trainer(audit := ln.LabelAuditCallback(), max_epochs=epochs)).fit(
            module_of(estimation_epochs=1), data, **options
        )
        fit.save_checkpoint(f"{epochs}.ckpt")
        return audit.result.scores

    assert not torch.equal(fitted(2), unbroken := fitted(4))
    assert torch.equal(fitted(4, ckpt_path="2.ckpt"), unbroken)


@pytest.mark.slow
def test_the_audit_is_the_same_on_two_ranks():
    def scores(**flags):
        fit = Subject(ln.MultiLabelNoisyClassifier).build(Problem(size=45, dtype=torch.float64))
        fit.run([audit := ln.LabelAuditCallback()], max_epochs=3, **flags)
        return audit.result.scores

    for own in on_each_rank(lambda: scores(devices=WORLD, strategy="ddp")):
        close(own, scores().double(), 1e-3)


def test_the_audits_files_list_each_observed_pair_and_keep_text_as_text():
    labels = torch.tensor([[1, 0], [1, -100], [0, 1], [0, 0]])
    probs = torch.tensor([[0.9, 0.99], [0.9, 0.5], [0.1, 0.9], [0.1, 0.1]])
    audit = audit_pairs(labels, probs, torch.tensor([0, 0.5]), torch.zeros(2), class_names=["sea", "=<b>"])
    ids = ["@a", "b", "c", "d"]
    audit.to_csv("issues.csv", ids=ids)
    header, first, *rest = csv.reader(Path("issues.csv").read_text().splitlines())
    assert header == list(audit.to_frame()) and len(rest) == 6
    assert first[:5] + first[6:] == ["0", "'@a", "'=<b>", "0", "1", "True"]
    audit.to_html("report.html", ids=ids, show=lambda row: f"<script>{row}")
    page = Path("report.html").read_text(encoding="utf-8")
    assert page.count("<figure ") == 1 and "&lt;script&gt;0" in page and "=&lt;b&gt;" in page and "=<b>" not in page
    with pytest.raises(ValueError, match="Got 2 ids for 4 examples"):
        audit.to_csv("issues.csv", ids=ids[:2])


@pytest.mark.parametrize("callback", [ln.RobustTrainingCallback, ln.ELRCallback, ln.SelfPacedCallback])
def test_single_label_callbacks_are_refused(callback):
    with pytest.raises(ValueError, match=f"{callback.__name__} takes each example to have one class.*Remove"):
        trainer(callback()).fit(module_of(), batches(*tags(8)))


def test_mistakes_are_named():
    x, y = tags(8)
    with pytest.raises(ValueError, match="a column of 0 and 1 for each of 3 labels"):
        trainer().fit(module_of(), batches(x, y[:, 0]))
    with pytest.raises(ValueError, match="Expected logits of shape"):
        trainer().validate(module_of(nn.Linear(3, 1)), batches(x, y))
    with pytest.raises(ValueError, match="one for each of 3 labels"):
        module_of(positive_rate=[0.1, 0.2])
    with pytest.raises(ValueError, match="Leave positive_rate unset"):
        module_of(noise="partial", positive_rate=POSITIVE)
    with pytest.raises(ValueError, match="holds no LowRankHead"):
        module_of(trace_penalty=0.1)


def test_lightnings_tuner_can_try_learning_rates():
    finder = Tuner(trainer()).lr_find(
        module_of(), batches(*tags(40), 8), num_training=20, update_attr=False, attr_name="trace_penalty"
    )
    assert 1 < finder.results["loss"][0] < 5
