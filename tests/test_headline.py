"""The log, the terminal and the page say only what the evidence supports, and all say the same."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from bs4 import BeautifulSoup
from helpers import UserModule, loader, trainer
from test_audit_kinds import CLASSES, KINDS, VERIFIED, each_kind, fitted
from test_report import NAMES, audit  # noqa: F401
from torch.utils.data import TensorDataset

import lightning_noisy as ln
from lightning_noisy._checks import worded, worded_for_run
from lightning_noisy.audit import audit_pairs
from lightning_noisy.audit.report import Matrix
from lightning_noisy.workflow import Settings, run

SPOT_CHECK = "the true rate needs a spot check"


def read(path="report.html"):
    return BeautifulSoup(Path(path).read_text(encoding="utf-8"), "html.parser")


def page_of(result, **options):
    result.to_html("report.html", **options)
    return read()


def cells(page, anchor):
    return [[cell.text.strip() for cell in row.select("td")] for row in page.select(f"#{anchor} tbody tr")]


def counted(page):
    return sum(int(cell.replace(",", "") or 0) for row in cells(page, "disputes") for cell in row)


@pytest.mark.parametrize("rate", [0.0, 0.33])
def test_with_no_bound_the_estimate_is_nowhere_and_the_labels_are_not_called_clean(audit, rate):  # noqa: F811
    page = page_of(replace(audit, noise_rate=rate, noise_interval=(0.0, 0.45), transition_matrix=torch.eye(3)))
    bad, sure, _ = (item.text for item in page.select(".summary li"))
    assert bad == "The error rate of the 120 labels is not known; 90 are disputed."
    assert SPOT_CHECK in sure and re.findall(r"[\d.]+%", bad + sure) == ["0%"]
    assert cells(page, "disputes") == [["", "", "30"], ["30", "", ""], ["", "30", ""]]
    assert not page.select("#transition")


@pytest.mark.parametrize(("low", "said"), [(0.1999, "At least 19.9%"), (0.29, "At least 29.0%"), (0.0009, "The error")])
def test_the_bound_is_rounded_down(audit, low, said):  # noqa: F811
    assert replace(audit, noise_interval=(low, 0.4)).summary().how_bad.startswith(said)


@each_kind
def test_every_kind_gives_the_number_disputed_or_an_interval(kind):
    result = fitted(kind).result
    bad, sure, *_ = result.summary()
    if result.num_verified:
        assert re.match(r"Between [\d.]+% and [\d.]+% of the 120 labels are wrong", bad)
    else:
        assert re.search(rf" {int(result.flagged.sum())} (of the 120 \w+ )?(are|is) disputed", bad)
        assert SPOT_CHECK in sure and SPOT_CHECK in next(iter(result.overview().values()))
    page = page_of(result)
    assert bool(page.select("#transition")) == bool(result.num_verified)
    assert not isinstance(result, ln.LabelAudit) or counted(page) == result.flagged.sum()


def test_thirty_checks_with_no_mistake_give_the_interval_and_no_perfect_matrix():
    labels = torch.arange(900) % 3
    probs = (6 * F.one_hot(labels) + torch.randn(900, 3)).softmax(1)
    rows = ln.find_label_issues(labels, probs).sample(30)
    result = ln.find_label_issues(labels, probs, verified={row: int(labels[row]) for row in rows})
    bad, sure, *_ = result.summary()
    low, high = map(float, re.fullmatch(r"Between (.+)% and (.+)% of the 900 labels are wrong\.", bad).groups())
    assert low == 0 and 8 < high < 13 and "estimate" not in sure
    assert not page_of(result).select("#transition")


def test_a_matrix_that_contradicts_the_interval_is_not_shown(audit):  # noqa: F811
    measured = replace(audit, num_verified=50, transition_matrix=0.55 * torch.eye(3) + 0.15)
    assert cells(page_of(measured), "transition")[0] == ["70", "15", "15"]
    assert not page_of(replace(measured, noise_interval=(0.02, 0.1))).select("#transition")


def test_of_many_classes_the_matrix_keeps_the_commonest_pairs():
    given, suggested = torch.tensor([[900, 900, 900, 5, 7], [40, 40, 40, 6, -100]])
    matrix = Matrix.of_flags(given, suggested, str, 1000)
    assert len(matrix.names) == 20 and sum(map(sum, matrix.values)) == 4
    assert matrix.values[matrix.names.index("40")][matrix.names.index("900")] == 3


@pytest.fixture
def log(caplog):
    """Lightning's logger passes nothing on to pytest's."""
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("verified", [None, VERIFIED])
def test_the_log_opens_as_the_report_does(verified, log):
    callbacks = ln.RobustTrainingCallback(verified=verified), ln.LabelAuditCallback()
    trainer(*callbacks, max_epochs=4).fit(UserModule(), loader(CLASSES, 30))
    assert f"RobustTrainingCallback: {' '.join(callbacks[1].result.summary()[:2])}" in log.text


@pytest.mark.parametrize("kind", ["crowd", "sentences"])
def test_the_log_of_other_kinds_asks_for_a_spot_check_too(kind, log):
    make, fit = KINDS[kind]
    fit(make() if kind == "crowd" else ln.RobustTrainingCallback())
    assert SPOT_CHECK in log.text and re.search(r"(none|[\d.%]+) (is|are) disputed", log.text)


def checkerboard(seed):
    x = np.random.default_rng(seed).normal(size=(3000, 20)).astype("float32")
    return x, np.floor(x[:, :2]).sum(1).astype(int) % 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The predictions match", "ignore:The inputs predict")
@pytest.mark.parametrize("seed", [0, 1])
def test_features_that_barely_predict_clean_labels_support_no_bound(seed):
    x, labels = checkerboard(seed)
    answers = pd.DataFrame({"task": range(3000), "worker": np.arange(3000) % 9, "label": labels})
    for result in (ln.find_label_issues(labels, features=x), ln.aggregate_labels(answers, features=x)):
        assert result.noise_interval[0] == 0


def test_tags_have_a_bound_only_if_they_are_disputed_where_the_model_is_sure():
    generator = torch.Generator().manual_seed(0)
    logits, draws = 1.5 * torch.randn(4000, 5, generator=generator), torch.rand(4000, 5, generator=generator)
    rates = torch.full((2, 5), 0.2)
    assert audit_pairs((draws < logits.sigmoid()).long(), logits.sigmoid(), *rates).noise_interval[0] == 0
    flipped = ((logits > 0) ^ (draws < 0.2)).long()
    assert 0.15 < audit_pairs(flipped, logits.sigmoid(), *rates).noise_interval[0] < 0.2


@pytest.mark.slow
def test_a_run_does_not_call_a_hard_clean_table_wrong():
    x, labels = checkerboard(0)
    np.savez("data.npz", x_train=x[:1000], y_train=labels[:1000])
    result = run(Settings("data.npz", "out", epochs=5, baseline=False, model="mlp"), say=str)
    assert result.metrics["estimated_noise_rate"] > 0.1
    assert re.search(rf"Estimated wrong labels: +not known \(lower bound 0%\); {SPOT_CHECK}\n", result.summary)
    assert f"{result.metrics['flagged']} disputed" in result.summary
    page = read("out/report.html")
    assert counted(page) == result.metrics["flagged"] and not re.search(r"\b(verified|reviewed|show)=", str(page))


def test_a_caveat_names_the_class_that_is_never_predicted():
    labels = torch.arange(600) % 3
    probs = (5 * F.one_hot(labels.where(labels < 2, torch.arange(600) % 2), 3) + torch.randn(600, 3) / 2).softmax(1)
    names = ["cat", "dog", "fox"]
    assert "predicts class 'fox'," in ln.find_label_issues([names[label] for label in labels], probs).caveat


@pytest.mark.parametrize("method", [ln.RobustTrainingCallback, lambda: ln.LossCorrectionCallback(warmup_epochs=1)])
def test_a_fit_names_the_class_that_is_never_predicted(method, recwarn):
    class Blind(UserModule):
        def forward(self, x):
            return super().forward(x) - torch.tensor([0, 0, 50])

    x, labels = CLASSES.tensors
    named = ln.LabelAuditCallback(class_names=["cat", "dog", "fox"])
    trainer(method(), named, max_epochs=4).fit(Blind(), loader(TensorDataset(0 * x, labels), 30))
    said = " ".join(str(warning.message) for warning in recwarn)
    for text in (said, named.result.caveat):
        assert "'fox'" in text and not re.search(r"class \d|predicted \(\d", text)


def test_options_are_worded_for_a_run_only_inside_one():
    with worded_for_run():
        assert worded("verified=", "--verified") == "--verified"
    assert worded("verified=", "--verified") == "verified="


@pytest.fixture
def with_copies(audit):  # noqa: F811
    duplicates, outliers = torch.full((120,), -1), torch.zeros(120)
    # The labels are the rows modulo 3, so only the second group conflicts.
    duplicates[[0, 3]], duplicates[[4, 5, 8]] = 0, 1
    outliers[[10, 11, 12]] = torch.tensor([0.6, 0.9, 0.5])
    return replace(audit, duplicates=duplicates, outliers=outliers, shared_with_test=torch.arange(120) == 20)


def test_copies_and_outliers_are_reported_apart_from_wrong_labels(audit, with_copies):  # noqa: F811
    with_copies.write("out", show=lambda row: f"<b>text {row}</b>")
    found = {"rows_with_copies": 5, "conflicting_groups": 1, "shared_with_test": 1, "outliers": 2}
    assert json.loads(Path("out/metrics.json").read_text()) == audit.metrics() | found
    assert with_copies.summary() == audit.summary() and list(with_copies.overview().values())[1:] == list("5112")
    page = read("out/report.html")
    assert cells(page, "conflicts") == [["<b>text 5</b>5", NAMES[2], "2"], ["<b>text 4</b>4", NAMES[1], "1"]]
    assert [row[0] for row in cells(page, "outliers")] == ["<b>text 11</b>11", "<b>text 10</b>10"]
    assert cells(page, "shared") == [["<b>text 20</b>20", NAMES[2]]]
    table = pd.read_csv("out/issues.csv")
    assert list(table) == [*audit.to_frame(), "duplicate_group", "shared_with_test", "outlier"]
    assert table.duplicate_group[:6].tolist() == [0, -1, -1, 0, 1, 1] and table.outlier.sum() == 2


def test_an_audit_that_found_none_keeps_its_columns_and_its_page(audit):  # noqa: F811
    none = replace(audit, duplicates=torch.full((120,), -1), outliers=torch.zeros(120))
    assert list(none.to_frame()) == list(audit.to_frame()) and none.metrics() == audit.metrics()
    assert page_of(none) == page_of(audit)


def test_the_lists_of_copies_and_outliers_do_not_grow_with_the_dataset(audit):  # noqa: F811
    many = {name: getattr(audit, name).repeat(500) for name in ("labels", "scores", "flagged", "suggested")}
    rows = torch.arange(60_000)
    result = replace(audit, ids=None, **many, duplicates=rows // 2, outliers=rows * 0 + 1.0, shared_with_test=rows >= 0)
    page = page_of(result, show=lambda row: "long " * 1000, top=0)
    assert [len(cells(page, anchor)) for anchor in ("conflicts", "shared", "outliers")] == [30, 30, 30]
    assert "largest 15 of 30,000" in page.select_one("#conflicts p").text and len(str(page)) < 80_000


def test_copies_conflict_in_their_tags_only_where_both_were_observed():
    labels = torch.tensor([[1, 0], [1, -100], [1, 0], [1, 1]])
    result = audit_pairs(labels, labels.clamp_min(0), *torch.zeros(2, 2), class_names=["red", "big"])
    result = replace(result, duplicates=torch.tensor([0, 0, 1, 1]))
    assert result.metrics()["conflicting_groups"] == 1
    assert [row[1] for row in cells(page_of(result), "conflicts")] == ["red", "red, big"]
    assert result.to_frame().groupby("index").duplicate_group.max().tolist() == [0, 0, 1, 1]
