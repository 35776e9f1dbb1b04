"""The report's review, in a browser."""

import codecs
import csv
import json
import re
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from firefox import Firefox
from test_report import NAMES, audit  # noqa: F401

import lightning_noisy as ln
from lightning_noisy.app.cli import main

pytestmark = pytest.mark.slow
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


PROGRAMS = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox-esr", "firefox")}
# For tests that spend their time on training.
ONE_BROWSER = pytest.mark.parametrize("browser", ["chromium"], indirect=True)


@pytest.fixture(scope="module", params=PROGRAMS)
def browser(request, tmp_path_factory):
    program = next(filter(None, map(shutil.which, PROGRAMS[request.param])), None)
    if program is None:
        pytest.skip(f"no {request.param} on PATH")
    if request.param == "firefox":
        with closing(Firefox(program, tmp_path_factory.mktemp("firefox"))) as firefox:
            yield firefox
        return
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield (chromium := playwright.chromium.launch(executable_path=program, args=FLAGS.split()))
        chromium.close()


@contextmanager
def chromium_tabs(browser, problems):
    with closing(browser.new_context()) as context:
        for event in ("weberror", "dialog", "console"):
            context.on(event, lambda problem: problems.append(getattr(problem, "error", problem)))
        context.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
        yield context


@pytest.fixture
def page(browser):
    """No script may fail. In Chromium, nothing but the file may be fetched."""
    problems = []
    with browser.tabs(problems) if isinstance(browser, Firefox) else chromium_tabs(browser, problems) as tabs:
        yield tabs.new_page()
    assert problems == []


@pytest.fixture
def report(audit, page):  # noqa: F811
    def show(own=audit, **options):
        own.to_html("report.html", **options)
        return enter(page, "report.html")

    show.audit = audit
    return show


def enter(page, path):
    page.goto(Path(path).absolute().as_uri())
    page.evaluate("document.getElementById('review').scrollIntoView()")
    return page


def press(page, keys):
    for key in keys:
        page.keyboard.press(key)


def download(page, path="corrections.csv"):
    with page.expect_download() as started:
        page.click("#download")
    assert re.fullmatch(r"corrections(-[0-9a-f]{6})?\.csv", started.value.suggested_filename)
    assert page.inner_text("#download") == f"Download {started.value.suggested_filename}"
    started.value.save_as(path)
    assert Path(path).read_bytes().startswith(codecs.BOM_UTF8)
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def on_stage(page):
    return page.inner_text("#caption .id")


def test_one_key_decides_and_the_decisions_outlast_a_reload(report):
    page = report(show=lambda i: torch.rand(8, 8) if i % 2 else NAMES[1], notes=NAMES)
    assert page.inner_text("#example") == NAMES[1]
    press(page, "akd3sk")
    page.reload()
    assert (page.inner_text("#progress"), on_stage(page)) == ("5 of 90 decided", "4")
    assert download(page) == [
        ["index", "id", "given_label", "decision", "label", "queue"],
        ["0", "007", "'=1+1", "accept", NAMES[1], "suspects"],
        ["1", "'@home", NAMES[1], "keep", NAMES[1], "suspects"],
        ["2", "2", NAMES[2], "drop", "", "suspects"],
        ["3", "3", "'=1+1", "change", NAMES[2], "suspects"],
        ["5", "5", NAMES[2], "keep", NAMES[2], "suspects"],
    ]
    assert report(replace(report.audit, class_names="abc")).inner_text("#progress") == "0 of 90 decided"


def test_undo_takes_back_each_decision_in_turn_and_shows_its_example(report):
    page = report()
    press(page, "ak")
    page.click("button[data-queue='spot check']")
    press(page, ["1", "u", "Control+z"])
    assert (page.inner_text("#progress"), on_stage(page)) == ("1 of 90 decided", "@home")
    assert [line[0] for line in download(page)[1:]] == ["0"]


def test_a_second_click_or_a_held_key_does_not_decide_the_next_example(report):
    page = report()
    page.check("#undecided")
    page.dblclick("#drop")
    for _ in range(3):
        page.keyboard.down("k")
    assert [line[3] for line in download(page)[1:]] == ["drop", "keep"]
    assert page.locator("figure:visible .id").first.inner_text() == "2"


def test_keys_decide_nothing_unseen(report):
    page = report()
    page.evaluate("scrollTo(0, 0), document.getElementById('review').style.marginTop = '2000px'")
    press(page, "d")
    assert page.inner_text("#progress") == "0 of 90 decided"
    press(page, ["Control+a", "k"])
    assert [line[3] for line in download(page)[1:]] == ["keep"]


def test_among_many_classes_typing_saves_only_the_one_chosen(report):
    names = ["cat", "caterpillar", "dog", *(f"kind {number}" for number in range(47))]
    page = report(replace(report.audit, class_names=names, transition_matrix=torch.eye(50)))
    press(page, ["/", *"kind", "ArrowDown", "Enter"])
    assert page.inner_text("#progress") == "0 of 90 decided"
    press(page, [*" 4", "Enter", "/", *"cat", "Enter", "/", *"pil", "Enter"])
    assert [line[4] for line in download(page)[1:]] == ["kind 4", "cat", "caterpillar"]


def test_classes_that_are_digits_have_their_own_keys(report):
    page = report(replace(report.audit, class_names=None))
    press(page, "20")
    assert [line[4] for line in download(page)[1:]] == ["2", "0"]


def test_back_restores_the_filter(report):
    page = report()
    cards = page.locator("figure:visible")
    assert cards.count() == 48
    page.click("#more")
    assert cards.count() == 90
    page.select_option("#given", "2")
    page.click("#pairs a[href*='given=1']")
    assert cards.locator(".suggested").all_text_contents() == [NAMES[2]] * 30
    page.select_option("#given", "0")
    assert page.is_visible("#none")
    page.go_back()
    page.go_back()
    assert [page.input_value(side) for side in ("#given", "#suggested")] == ["2", ""]
    assert cards.locator(".given").all_text_contents() == [NAMES[2]] * 30
    page.go_back()
    assert (page.input_value("#given"), cards.count()) == ("", 48)


def test_every_common_pair_opens_some_examples(report):
    # The ranking is sorted by pair, so its top holds only the first.
    labels = torch.arange(12_000) // 1000
    own = {"labels": labels, "suggested": (labels + 1) % 12, "scores": torch.linspace(1, 0.5, 12_000), "ids": None}
    page = report(replace(report.audit, **own, flagged=labels >= 0, class_names=None, transition_matrix=torch.eye(12)))
    assert page.locator("#pairs a").count() == 10
    for link in page.locator("#pairs a, #health a").all():
        link.click()
        assert page.locator("figure:visible").count() >= 10


def test_a_long_text_can_be_read_whole_and_a_picture_enlarged(report):
    page = report(show=lambda i: torch.rand(3, 300, 300) if i else "word " * 2000 + "end")
    press(page, "zk")
    assert page.inner_text("#zoomed").endswith("word end")
    assert page.inner_text("#progress") == "0 of 90 decided"
    press(page, "zk")
    page.click("#example img")
    assert page.locator("#zoomed img").evaluate("img => img.decode().then(() => img.naturalWidth)") == 300
    assert page.locator("#zoomed img").bounding_box()["height"] > 600


def test_the_spot_check_is_blind_in_order_and_only_it_counts_as_random(report):
    own = replace(
        report.audit, class_names=["ash", "beech", "cedar"], ids=None, flagged=torch.ones(120, dtype=torch.bool)
    )
    page, sample = report(own), own.sample(3)
    page.click("#more")
    page.click("#more")
    for row in sample[::2]:
        page.locator("figure").nth(row).click()
        press(page, "d")
    page.click(".summary a")
    assert (page.inner_text("#progress"), on_stage(page)) == ("0 of 100 decided", f"#{sample[0]}")
    assert not page.locator("#review :is(.given, .suggested, figure, #accept, #keep, #skip):visible").count()
    press(page, "aks2=2")
    lines = {int(line[0]): line[4:] for line in download(page)[1:]}
    assert [lines[row] for row in sample] == [["beech", "spot check"]] * 2 + [["", "suspects"]]


def review(page, queue, count, truth):
    page.click(f"button[data-queue='{queue}']")
    for _ in range(count):
        press(page, str(truth[on_stage(page)]))


@ONE_BROWSER
def test_two_rounds_of_a_run_lose_no_decision_and_compare(page):
    random = np.random.default_rng(0)
    cluster = np.arange(600) % 6
    truth, given = cluster % 3, np.where(cluster == 3, 1, cluster % 3)
    table = pd.DataFrame(random.normal(size=(600, 30)) + 6 * np.eye(30)[cluster]).add_prefix("x")
    table.assign(label=given).to_csv("data.csv", index=False)
    command = ["run", "data.csv", "--epochs", "12", "--lr", "0.01"]
    main([*command, "--out", "first"])
    ids = pd.read_csv("first/issues.csv", index_col="index").sort_index()["id"]
    enter(page, "first/report.html")
    review(page, "spot check", 60, answers := dict(zip(ids, truth, strict=True)))
    assert "x29: " in page.inner_text("#example")
    press(page, "d")
    first = download(page)

    main([*command, "--out", "second", "--corrections", "corrections.csv"])
    metrics = json.loads(Path("second/metrics.json").read_text())
    left = (100 - metrics["corrected"]) / 599
    assert metrics["verified"] == 60
    assert metrics["estimated_noise_rate_low"] < left < metrics["estimated_noise_rate_high"]
    assert metrics["true_accuracy"] > 0.9
    enter(page, "second/report.html")
    assert "60 labels checked at random" in page.inner_text(".summary")
    for word in ("McNemar", "cross-entropy", "auto"):
        assert word not in page.inner_text("body")
    review(page, "worth reviewing", 5, answers)
    review(page, "spot check", 5, answers)
    second = download(page)
    assert len(second) == len(first) + 10
    assert all(line in second for line in first)
    main([*command, "--out", "third", "--corrections", "corrections.csv", "--no-baseline"])
    assert json.loads(Path("third/metrics.json").read_text())["verified"] == 65


@ONE_BROWSER
def test_tags_get_decisions_too(page):
    inputs = torch.randn(400, 3)
    given = (inputs > 0) ^ (torch.rand(400, 3) < 0.15)
    tags = [";".join(["all", *np.array(["a", "b", "c"])[row]]) for row in given.numpy()]
    pd.DataFrame(inputs.numpy(), columns=["u", "v", "w"]).assign(tags=tags).to_csv("data.csv", index=False)
    command = ["run", "data.csv", "--epochs", "16", "--lr", "0.01", "--no-baseline"]
    main([*command, "--out", "first"])
    press(enter(page, "first/report.html"), "akd")
    lines = download(page)
    main([*command, "--out", "second", "--corrections", "corrections.csv"])
    before, after = (pd.read_csv(f"{out}/issues.csv", index_col=["index", "label"]) for out in ("first", "second"))
    accepted, kept, dropped = before.index[:3]
    assert 1 - after.suggested_label[accepted] == after.given_label[accepted] == before.given_label[accepted]
    assert after.suggested_label[kept] == after.given_label[kept] == before.given_label[kept]
    assert not after.flagged[[accepted, kept]].any()
    assert dropped not in after.index
    press(enter(page, "second/report.html"), "a")
    assert len(again := download(page)) == 5
    assert all(line in again for line in lines)


def test_checked_labels_from_python_are_handed_on(page):
    labels = torch.arange(90) % 3
    ln.find_label_issues(labels, torch.eye(3)[labels] * 0.7 + 0.1, None, {0: 0}, {1: 2}).to_html("report.html")
    lines = download(enter(page, "report.html"))
    assert lines[1:] == [["0", "0", "0", "keep", "0", "spot check"], ["1", "1", "1", "change", "2", ""]]


def test_the_spot_check_hides_ids_that_name_the_label_unless_there_is_nothing_else_to_see(report):
    names = ["cat", "dog", "owl"]
    ids = [f"{names[label]}/{row}.jpg" for row, label in enumerate(report.audit.labels.tolist())]
    own = replace(report.audit, class_names=names, ids=ids)
    for show, visible in ((lambda i: torch.rand(8, 8), False), (None, True)):
        page = report(own, show=show)
        page.click("button[data-queue='spot check']")
        press(page, "2")
        assert (".jpg" in page.inner_html("#stage"), page.inner_text("#last")) == (visible, "Last: dog")


def test_space_does_not_repeat_a_click_and_a_finished_list_counts_its_changes(report):
    page = report(top=3)
    page.click("#accept")
    press(page, ["Space", "Enter"])
    assert page.inner_text("#progress") == "1 of 3 decided"
    press(page, "kd")
    assert "you changed 1." in page.inner_text("#finished")
