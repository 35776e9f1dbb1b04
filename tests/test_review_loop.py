"""From a run's page back to a run, by the page's own instructions; and whether the next page agrees with itself."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from test_position_files import HEADER, conll, read, truth, write_masks
from test_report import audit  # noqa: F401
from test_review_page import browser, enter, on_stage, page, press  # noqa: F401

from lightning_noisy.app.datasets._corrections import position_cell
from lightning_noisy.data import PositionDataModule
from lightning_noisy.parts._position_checks import PositionChecks
from lightning_noisy.workflow import Settings, run

IN_CHROMIUM = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
NAMES = np.array(["ash", "beech", "cedar"])


def run_on(data, out, **options):
    return run(Settings(data, out, **{"epochs": 3, "lr": 0.01, "baseline": False} | options), say=lambda _: None)


def hand_back(tab):
    """Download the file, and return the name that the page says to pass."""
    with tab.expect_download() as started:
        tab.click("#download")
    started.value.save_as(started.value.suggested_filename)
    return re.search(r"--corrections (\S+)", tab.inner_text("#tools"))[1]


def soup_of(folder):
    return BeautifulSoup(Path(folder, "report.html").read_text(encoding="utf-8"), "html.parser")


def without_car(row):
    return np.where(truth(row) == 2, 0, truth(row)).astype(np.uint8)


def check_masks(tab, count, wrong):
    tab.click("button[data-queue='spot check']")
    rows = []
    for _ in range(count):
        rows.append(int(Path(on_stage(tab)).stem))
        press(tab, "r" if rows[-1] in wrong else "k")
    return rows


@pytest.mark.slow
@IN_CHROMIUM
@pytest.mark.parametrize("method", ["auto", "ce"])
def test_masks_that_are_redrawn_in_place_measure_the_rate_and_are_trained_on(page, method):  # noqa: F811
    def draw():
        write_masks(lambda row: without_car(row) if row in wrong else truth(row), count=30)

    wrong, everything, checked, file = set(range(0, 30, 3)), set(range(0, 30, 3)), [], None
    draw()
    run_on("set", "0", method=method)
    for number in (1, 2):
        rows = check_masks(enter(page, f"{number - 1}/report.html"), 10, wrong)
        assert not set(rows) & set(checked) and "over the old one" in page.inner_text("#tools")
        checked += rows
        file = hand_back(page)
        wrong -= set(rows)
        draw()
        result = run_on("set", str(number), method=method, corrections=file)
        redrawn = everything - wrong
        mistakes = sum((truth(row) == 2).sum() for row in redrawn) / truth().size
        assert (result.metrics["verified"], result.metrics["corrected"]) == (len(checked), len(redrawn))
        assert result.audit.noise_rate == pytest.approx(mistakes / len(checked) - mistakes / 30)
        left = sum((truth(row) == 2).sum() for row in wrong) / truth().size / 30
        assert result.audit.noise_interval[0] <= left < result.audit.noise_interval[1]
        assert redrawn and result.audit.seen.all()
    data = PositionDataModule("set", corrections=[file])
    assert all(data.source.train.labels[row].tolist() == truth(row).tolist() for row in checked)


@pytest.mark.slow
@IN_CHROMIUM
def test_sentences_are_corrected_on_the_page_or_in_the_file(page):  # noqa: F811
    def write(long):
        sentences = [f"Ada\t{'B-PER' if row % 3 else 'O'}\nsaw\tO\nw{row}\tO\nRome\tB-LOC\n" for row in range(30)]
        Path("a.conll").write_text("\n".join([*sentences, f"Ada\t{long}\nsaw\tO\n" * 1500]))

    write("B-LOC")
    run_on("a.conll", "first", epochs=6, batch_size=4)
    tab = enter(page, "first/report.html")
    tab.locator("figure:visible", has_text="a.conll line 151 ").click()
    press(tab, "r")
    tab.click("button[data-queue='spot check']")
    rows = []
    for _ in range(12):
        line = int(re.match(r"a\.conll line (\d+) ", on_stage(tab))[1])
        rows.append(line // 5)
        assert (
            Path("a.conll").read_text().splitlines()[line + 1].split()[0]
            == tab.locator("#example .word").nth(2).inner_text()
        )
        if rows[-1] % 3:
            press(tab, "k")
        else:
            tab.locator(".token").first.click()
            tab.click("#classes button[title='PER']")
            tab.click("#confirm")
    file = hand_back(tab)
    write("B-PER")
    result = run_on("a.conll", "second", corrections=file)
    assert (result.metrics["verified"], result.metrics["corrected"]) == (12, 1 + sum(row % 3 == 0 for row in rows))
    assert result.audit.seen.all() and not set(result.audit.sample(30)) & set(rows)


@pytest.mark.slow
def test_an_object_that_was_drawn_on_a_blank_mask_is_trained_on(monkeypatch):
    write_masks(lambda row: truth(row) * (row > 1), count=20)
    source = read("set").source
    lines = (
        f"{row},,{position_cell(source, source.train.labels[row])},{'keep' if row > 1 else 'redraw'},,spot check\n"
        for row in range(10)
    )
    Path("c.csv").write_text(HEADER + "".join(lines))
    write_masks(count=20)
    record, targets = PositionChecks.record, []

    def recorded(checks, step):
        labels = record(checks, step)
        targets.extend(step.positions.grid(labels)[step.positions.ids < 2].tolist())
        return labels

    monkeypatch.setattr(PositionChecks, "record", recorded)
    run_on("set", "out", corrections="c.csv")
    assert sorted(targets[-2:]) == sorted(truth(row).tolist() for row in range(2))


def test_masks_can_be_trained_at_another_size_than_they_were_reviewed_at():
    write_masks(lambda row: truth(row) if row else without_car(row))
    source = read("set", image_size=16).source
    cells = [position_cell(source, mask) for mask in source.train.labels]
    Path("c.csv").write_text(HEADER + f"0,,{cells[0]},redraw,,spot check\n1,,{cells[1]},keep,,spot check\n")
    assert not read("set", corrections=["c.csv"]).source.train.labelled[0]
    write_masks()
    data = read("set", corrections=["c.csv"])
    assert data.source.review.verified[:2].all()
    assert [mask.tolist() for mask in data.given_labels[:2]] == [without_car(0).tolist(), truth(1).tolist()]


def test_a_sentence_is_named_by_its_place_and_found_again_when_that_changes():
    ids = read("a.conll", conll()).source.ids
    assert re.fullmatch(r"a\.conll line 5 \(r\w{10}\)", ids[1])
    moved = "New\tO\n\n" + conll()
    for index, name, content, row in ((1, "b.conll", "\n\n" + conll(), 1), ("", "a.conll", moved, 2)):
        Path("c.csv").write_text(f"{HEADER}{index},{ids[1]},,drop,,suspects\n")
        assert read(name, content, corrections=["c.csv"]).source.review.corrected.nonzero().tolist() == [[row]]


def write_data(kind):
    """Clean data, and the cell given_label of each row."""
    if kind == "sentences":
        Path("a.conll").write_text(f"{conll()}\n\n" * 5)
    if kind == "masks":
        write_masks(count=60)
    if kind in ("sentences", "masks"):
        source = PositionDataModule(name := "set" if kind == "masks" else "a.conll").source
        return name, [position_cell(source, labels) for labels in source.train.labels]
    labels = np.arange(300) % 3
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)) + 3 * np.eye(3)[labels], columns=list("uvw"))
    columns = ["label"] if kind == "classes" else ["annotator1", "annotator2", "annotator3"]
    table.assign(**dict.fromkeys(columns, NAMES[labels])).to_csv("a.csv", index=False)
    return "a.csv", NAMES[labels]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classes", "crowd", "sentences", "masks"])
def test_thirty_checks_with_no_error_give_an_interval_and_the_page_agrees_with_itself(kind):
    data, cells = write_data(kind)
    lines = [f"{row},,{cells[row]}," + ("keep,,spot check" if row < 30 else "drop,,suspects") for row in range(50)]
    Path("c.csv").write_text(HEADER + "\n".join(lines))
    result, shown = run_on(data, "out", corrections="c.csv"), soup_of("out")
    high = re.match(r"Between 0% and ([\d.]+)% of ", shown.select_one(".summary li").text)[1]
    assert 8 < float(high) < 13 and f"0% to {high}% (95% interval)" in result.summary
    assert re.findall(r"(\d+) (?:unlabelled|dropped)", shown.select_one("#notes").text) == ["20", "20"]
    for hidden in shown.select("script, #cards"):
        hidden.decompose()
    assert not re.search(r"\w=|to_html", shown.body.get_text(" "))


@pytest.mark.slow
def test_scores_on_noisy_labels_say_so_beside_those_of_the_test():
    write_data("classes")
    pd.read_csv("a.csv").assign(split=["train"] * 294 + ["test"] * 6).to_csv("a.csv", index=False)
    run_on("a.csv", "out", baseline=True)
    captions = [caption.text for caption in soup_of("out").select("#comparison dt, #training small")]
    assert sum("noisy validation" in caption for caption in captions) == 4


@pytest.mark.parametrize("top", [500, 20])
def test_a_count_opens_as_many_examples_as_it_says(audit, top):  # noqa: F811
    audit.to_html("report.html", top=top)
    shown = soup_of(".")
    listed = [caption.text for caption in shown.select("figure.suspect .given")]
    for row in shown.select("#pairs tbody tr, #health tbody tr"):
        assert int(row.a.text) == listed.count(row.select_one("th, td").text) > 0
        assert "30" in [cell.text for cell in row.select("td")]
