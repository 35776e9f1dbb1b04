import csv
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import T
from scipy.stats import binomtest

import lightning_noisy as ln
from lightning_noisy.audit._charts import charts
from lightning_noisy.audit._comparison import compare

NAMES = ["=1+1", "</script><img src=x onerror=alert(1)>", 'a,"b"\né']
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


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
    assert len(asked) == 500
    assert (tmp_path / "report.html").stat().st_size < 300_000


@pytest.fixture
def page():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("no Chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS.split())
        yield browser.new_page()
        browser.close()


@pytest.mark.slow
def test_a_reviewer_filters_decides_and_downloads_in_a_browser(audit, page, tmp_path):
    problems, requests = [], []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda request: requests.append(request.url))
    audit.to_html("report.html", show=lambda i: torch.rand(8, 8) if i % 2 else NAMES[1], notes=NAMES)
    address = (tmp_path / "report.html").as_uri()
    page.goto(address)
    cards = page.locator("figure:visible")
    assert cards.count() == 48
    assert cards.first.locator("p").inner_text() == NAMES[1]
    cards.first.scroll_into_view_if_needed()
    assert cards.nth(1).locator("img").evaluate("img => img.decode().then(() => img.naturalWidth)") == 8
    page.click("#more")
    assert cards.count() == 90
    page.select_option("#given", "2")
    assert cards.locator(".given").all_text_contents() == [NAMES[2]] * 30
    page.click("#pairs a[data-given='1']")
    assert cards.locator(".suggested").all_text_contents() == [NAMES[2]] * 30
    page.select_option("#given", "0")
    assert page.is_visible("#none")
    for side in ("#given", "#suggested"):
        page.select_option(side, "")

    for place, decision in [(0, "accept"), (1, "drop"), (1, "keep"), (2, "drop"), (4, "keep"), (4, "keep")]:
        cards.nth(place).locator(f"[value={decision}]").click()
    cards.nth(3).locator("[value=change]").click()
    cards.nth(3).locator("select").select_option("2")
    page.reload()
    assert page.inner_text("#progress") == "4 of 90 decided"
    with page.expect_download() as download:
        page.click("#download")
    assert download.value.suggested_filename == "corrections.csv"
    with open(download.value.path(), encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [
            ["index", "id", "given_label", "decision", "label"],
            ["0", "007", "'=1+1", "accept", NAMES[1]],
            ["1", "'@home", NAMES[1], "keep", NAMES[1]],
            ["2", "2", NAMES[2], "drop", ""],
            ["3", "3", "'=1+1", "change", NAMES[2]],
        ]
    page.check("#undecided")
    assert cards.first.locator("small").inner_text().startswith("4 ")

    replace(audit, class_names="abc").to_html("report.html")
    page.reload()
    assert page.inner_text("#progress") == "0 of 90 decided"
    assert (problems, set(requests)) == ([], {address})
