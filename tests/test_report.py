from dataclasses import replace

import pytest
import torch
from bs4 import BeautifulSoup
from helpers import T
from scipy.stats import binomtest

import lightning_noisy as ln
from lightning_noisy.audit.report._charts import charts
from lightning_noisy.audit.report._comparison import compare
from lightning_noisy.posterior._checked import Checked

NAMES = ["=1+1", "</script><img src=x onerror=alert(1)>", 'a,"b"\né']


@pytest.fixture
def audit():
    labels = torch.arange(120) % 3
    flagged = torch.arange(120) < 90
    return ln.LabelAudit(
        labels=labels,
        scores=torch.linspace(1, 0, 120),
        flagged=flagged,
        suggested=torch.where(flagged, (labels + 1) % 3, labels),
        noise_rate=0.3,
        noise_interval=(0.2, 0.4),
        transition_matrix=T,
        class_names=NAMES,
        ids=["007", "@home", *map(str, range(2, 120))],
    )


def outcomes(only_first, only_second, both=50):
    first = torch.tensor([True] * only_first + [False] * only_second + [True] * both)
    return {"robust": first, "plain": torch.cat([~first[:-both], first[-both:]])}


@pytest.mark.parametrize("only", [(0, 6), (7, 7), (12, 5), (5100, 4900)])
def test_the_paired_test_is_mcnemars(only):
    assert compare(outcomes(*only)).p == pytest.approx(binomtest(only[0], sum(only)).pvalue)


@pytest.mark.parametrize(("only", "p"), [((0, 0), 1), ((0, 6), 2 / 64), ((4, 1), 2 * 6 / 32)])
def test_worked_p_values(only, p):
    assert compare(outcomes(*only)).p == pytest.approx(p)


@pytest.mark.parametrize(
    ("only", "verdict"),
    [((12, 5), "within chance"), ((0, 0), "within chance"), ((20, 5), "robust did better"), ((5, 20), "did worse")],
)
def test_the_report_says_whether_the_difference_is_chance(audit, only, verdict, tmp_path):
    audit.to_html("report.html", comparison=outcomes(*only))
    assert verdict in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "options",
    [
        {"comparison": {"one": [True]}},
        {"comparison": {"one": [True], "two": [True, False]}},
        {"comparison": {"one": [0.7], "two": [0.8]}},
        {"curves": {"loss": 0.3}},
        {"top": -1},
        {"show": ["a"]},
    ],
)
def test_bad_arguments_are_named(audit, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        audit.to_html("report.html", **options)


def test_curves_share_a_chart_by_kind_and_survive_gaps():
    curves = {"a accuracy": [0.5, 0.7], "loss": [0.0], "b accuracy": [float("nan"), None, 0.6], "empty": []}
    accuracy, loss = charts(curves)
    assert [line["points"] for line in accuracy["lines"]] == [["48.0,150.0", "199.0,10.0"], ["350.0,80.0"]]
    assert [line["name"] for line in loss["lines"]] == ["loss"]


def test_the_page_does_not_grow_with_the_dataset(audit, tmp_path):
    many = {name: getattr(audit, name).repeat(8000) for name in ("labels", "scores", "flagged", "suggested")}
    asked = []
    replace(audit, ids=None, **many).to_html("report.html", show=asked.append)
    # The suspects, the spot check and the rows worth reviewing.
    assert len(set(asked)) == len(asked) == pytest.approx(500 + 100 + 100, abs=3)
    assert (tmp_path / "report.html").stat().st_size < 300_000


def test_the_page_opens_with_how_bad_how_sure_and_what_next(audit, tmp_path):
    def sentences(audit):
        audit.to_html("report.html")
        page = BeautifulSoup((tmp_path / "report.html").read_text(encoding="utf-8"), "html.parser")
        return [item.text for item in page.h1.find_next_sibling().find_all("li")]

    bad, sure, then = sentences(audit)
    assert bad == "At least 20.0% of the 120 labels look wrong, and 90 are disputed."
    assert "only a lower bound: the true rate needs a spot check" in sure
    assert "spot check" in then
    rows = torch.arange(40)
    bad, sure, then = sentences(replace(audit, checked=Checked(rows, rows % 3, rows >= 0), num_verified=40))
    assert bad == "Between 20% and 40% of the 120 labels are wrong."
    assert (
        sure == "The range is the 95% confidence interval from 40 labels checked at random. The best estimate is 30%."
    )
    assert "worth reviewing" in then
