"""In a browser: no decision or edit is lost or made unseen, and only blind answers count as the spot check."""

import json
from dataclasses import replace

import pytest
import torch
from firefox import wait_for
from test_position_report import mark, masked, photos, tagged
from test_report import audit  # noqa: F401
from test_review_page import browser, download, enter, on_stage, page, press  # noqa: F401

from lightning_noisy.audit import MultiLabelAudit

pytestmark = pytest.mark.slow
TREES = ["ash", "beech", "cedar"]
SPOT, PHONE = "spot check", {"width": 360, "height": 640}
# Row 0 of the sentences.
GIVEN, SUGGESTED = "O O O B-LOC", "B-PER I-PER O B-LOC"


@pytest.fixture
def start(page):  # noqa: F811
    def start(audit, show=None, **options):  # noqa: F811
        audit.to_html("report.html", show=show, **options)
        return enter(page, "report.html")

    return start


@pytest.fixture
def trees(audit):  # noqa: F811
    """Row r is labelled r % 3, and the next class is suggested."""
    labels, flagged = audit.labels, torch.ones(120, dtype=torch.bool)
    return replace(audit, class_names=TREES, ids=None, flagged=flagged, suggested=(labels + 1) % 3)


def only(audit, row=0):  # noqa: F811
    """With a spot check of this one row."""
    audit.sample = lambda size: [row]
    return audit


def sentence():
    audit, show = tagged()  # noqa: F811
    return only(audit), show


def open_list(tab, queue):
    tab.click(f"button[data-queue='{queue}']")


def answers(tab):
    """The decision, the label and the queue of each line."""
    return [line[3:6] for line in download(tab)[1:]]


def tags(tab):
    return " ".join(tab.locator("#example .tag").all_inner_texts())


def store(tab, log):
    key = json.loads(tab.locator("#data").all_text_contents()[0])["key"]
    tab.evaluate("([key, log]) => localStorage.setItem(key, log)", [key, json.dumps(log)])


def test_a_blind_answer_that_differs_from_a_decision_shows_both_and_replaces_nothing_by_itself(start, trees):
    tab = start(only(trees))
    press(tab, "a")
    open_list(tab, SPOT)
    assert "beech" not in tab.inner_text("#caption") + tab.inner_text("#last") and tab.is_hidden("#standing")
    press(tab, "31d")
    assert (tab.inner_text("#before"), tab.inner_text("#after")) == ("beech", "cedar")
    assert answers(tab) == [["accept", "beech", "suspects"]]
    press(tab, "k")
    assert (answers(tab), tab.inner_text("#progress")) == ([["accept", "beech", "suspects"]], "1 of 1 decided")
    press(tab, "u3=")
    assert answers(tab) == [["change", "cedar", SPOT]]
    press(tab, "u2")
    assert answers(tab) == [["change", "beech", SPOT]]


def test_keep_in_the_spot_check_does_not_undo_a_corrected_sentence(start):
    tab = start(*sentence())
    press(tab, "a")
    open_list(tab, SPOT)
    assert tags(tab) == GIVEN
    press(tab, "k")
    assert tab.inner_text("#before") == "Ada → B-PER, Byron → I-PER"
    press(tab, "k")
    assert answers(tab) == [["accept", SUGGESTED, "suspects"]]


def test_a_decision_of_an_earlier_round_is_shown_before_it_is_replaced(start):
    earlier = ["0", "0", "", "redraw", "", "suspects"]
    tab = start(only(replace(masked(photos(2)), decisions=[earlier])))
    assert tab.inner_text("#standing") == "Decided in an earlier round: to be corrected in the data."
    open_list(tab, SPOT)
    press(tab, "k")
    assert tab.is_visible("#conflict") and download(tab)[1:] == [earlier]
    press(tab, "=")
    assert answers(tab) == [["keep", "", SPOT]]


def test_a_second_tab_moves_on_from_what_the_first_decides(start, trees):
    first = start(trees)
    second = enter(first.context.new_page(), "report.html")
    press(first, "a")
    wait_for(lambda: on_stage(second) == "#1")
    press(second, "k")
    wait_for(lambda: on_stage(first) == "#2")
    assert answers(first) == [["accept", "beech", "suspects"], ["keep", "beech", "suspects"]]


def test_a_tab_that_has_not_heard_of_other_decisions_loses_none(start, trees):
    tab = start(trees)
    store(tab, [{"place": place, "queue": "suspects", "label": 2} for place in (0, 7)])
    press(tab, "k")
    assert tab.inner_text("#before") == "cedar"
    press(tab, "kk")
    assert [line[::4] for line in download(tab)[1:]] == [["0", "cedar"], ["1", "beech"], ["7", "cedar"]]


def test_a_row_counts_for_the_spot_check_only_while_it_has_its_blind_answer(start, trees):
    tab = start(only(trees))
    open_list(tab, SPOT)
    press(tab, "1")
    open_list(tab, "suspects")
    for key, line in (("a", ["accept", "beech", "suspects"]), ("k", ["keep", "ash", SPOT])):
        tab.locator("figure").first.click()
        assert ("out of the spot check" in tab.inner_text("#standing")) == (key == "a")
        press(tab, key)
        assert answers(tab) == [line]


def test_a_log_in_the_earlier_format_loads_and_its_second_answers_are_not_blind(start, trees):
    tab = start(trees)
    steps = [(0, "suspects", 1), (1, SPOT, 1), (1, SPOT, 2), (2, "suspects", None), (2, SPOT, 2)]
    store(tab, [dict(zip(("place", "queue", "label"), step, strict=True)) for step in steps])
    tab.reload()
    assert answers(tab) == [["accept", "beech", "suspects"], ["accept", "cedar", "suspects"], ["keep", "cedar", SPOT]]


def test_without_storage_decisions_last_and_the_page_says_to_download_them(start, trees):
    tab = start(trees)
    tab.evaluate("() => { window.Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    press(tab, "ak")
    assert tab.is_visible("#unstored") and len(answers(tab)) == 2


def test_undo_goes_back_one_edit(start):
    tab = start(*tagged())
    press(tab, "k")
    seen = [tags(tab)]
    for word in range(3):
        mark(tab, word, word, "LOC")
        seen.append(tags(tab))
    assert len(set(seen)) == 4
    press(tab, ["Enter"])
    for wanted in reversed(seen):
        press(tab, ["Control+z"])
        assert (tags(tab), tab.inner_text("#progress")) == (wanted, "1 of 4 decided")
    press(tab, "u")
    assert (on_stage(tab), tab.inner_text("#progress")) == ("#0", "0 of 4 decided")


def test_unconfirmed_edits_outlast_escape_skip_a_reload_and_the_download(start):
    tab = start(*sentence())
    mark(tab, 0, 0, "LOC")
    edited = "B-LOC O O B-LOC"
    press(tab, ["ArrowRight", "Escape"])
    assert (tags(tab), tab.locator(".selected").count()) == (edited, 0)
    # A suggestion that was only looked at is no edit.
    press(tab, "ses")
    assert tab.locator("figure output").first.inner_text() == "edited, not confirmed"
    assert (tab.inner_text("#edits"), answers(tab)) == ("1", [["change", edited, "unconfirmed"]])
    open_list(tab, SPOT)
    assert tags(tab) == GIVEN
    tab.reload()
    tab.click("#resume")
    assert tags(tab) == edited
    tab.click("#reset")
    assert tags(tab) == GIVEN and tab.is_hidden("#unconfirmed")
    press(tab, ["u", "Enter"])
    assert answers(tab) == [["change", edited, "suspects"]]


def test_unconfirmed_edits_of_the_spot_check_neither_count_nor_replace_a_decision(start):
    tab = start(*sentence())
    open_list(tab, SPOT)
    mark(tab, 0, 0, "PER")
    assert answers(tab) == [["change", "B-PER O O B-LOC", "unconfirmed"]]
    open_list(tab, "suspects")
    press(tab, "a")
    open_list(tab, SPOT)
    assert (tags(tab), answers(tab)) == ("B-PER O O B-LOC", [["accept", SUGGESTED, "suspects"]])


def space_clicks(tab, milliseconds):
    """Give the page's events a clock of their own, so that the machine's speed does not matter."""
    script = """gap => {
      let now = 0;
      window.addEventListener("mousedown", () => (now += gap), true);
      Object.defineProperty(window.Event.prototype, "timeStamp", { get: () => now });
    }"""
    tab.evaluate(script, milliseconds)


@pytest.mark.parametrize(("clicks", "gap", "decided"), [(5, 120, 5), (5, 350, 5), (2, 120, 1), (2, 350, 2)])
def test_every_quick_click_counts_but_a_double_click_counts_once(start, trees, clicks, gap, decided):
    tab = start(trees)
    space_clicks(tab, gap)
    tab.click("#accept", click_count=clicks)
    assert tab.inner_text("#progress") == f"{decided} of 120 decided"


def test_the_button_stays_under_the_pointer_as_sentences_change_in_length(start):
    tab = start(*tagged([" ".join(["a/O/B-PER", *["word/O"] * length]) for length in (110, 2, 100, 5, 90, 3)]))
    space_clicks(tab, 120)
    tab.click("#accept", click_count=5)
    assert [line[0] for line in answers(tab)] == ["accept"] * 5


def test_quick_clicks_stop_at_a_row_that_was_answered_differently(start, page):  # noqa: F811
    page.set_viewport_size(PHONE)
    tab = start(*sentence())
    press(tab, "a")
    open_list(tab, SPOT)
    space_clicks(tab, 120)
    tab.click("#keep", click_count=5)
    assert tab.is_visible("#conflict") and answers(tab) == [["accept", SUGGESTED, "suspects"]]


def test_on_a_phone_only_a_sentence_on_the_screen_is_decided(start, page):  # noqa: F811
    page.set_viewport_size(PHONE)
    tab = start(*tagged([" ".join(["a/O/B-PER", *["word/O"] * length]) for length in (120, 120, 2, 2)]))
    for decided in (1, 2):
        tab.click("#keep")
        assert tab.inner_text("#progress") == f"{decided} of 4 decided"
        assert 0 <= tab.locator(".token").first.bounding_box()["y"] < PHONE["height"] - 40
    tab.evaluate("document.getElementById('keep').scrollIntoView()")
    tab.click("#keep")
    assert tab.inner_text("#progress") == "2 of 4 decided" and tab.locator(".token").first.bounding_box()["y"] >= 0
    tab.click("#keep")
    assert tab.inner_text("#progress") == "3 of 4 decided"


def test_on_a_phone_the_last_of_many_classes_can_be_chosen(start, page, trees):  # noqa: F811
    page.set_viewport_size(PHONE)
    names = [f"a class with a long name, {number}" for number in range(30)]
    tab = start(replace(trees, class_names=names, transition_matrix=torch.eye(30)), lambda row: "A short text.")
    tab.locator("#stage").evaluate("stage => stage.scrollIntoView()")
    tab.locator("#classes").evaluate("list => list.scrollBy(0, list.scrollHeight)")
    tab.click("#classes button[data-label='29']")
    assert answers(tab) == [["change", names[29], "suspects"]]


def test_filters_stay_between_lists_and_never_narrow_the_spot_check(start, trees):
    tab = start(trees)
    tab.select_option("#given", "2")
    tab.check("#undecided")
    open_list(tab, SPOT)
    assert tab.inner_text("#progress") == "0 of 100 decided"
    for queue in ("worth reviewing", "suspects"):
        open_list(tab, queue)
        assert set(tab.locator("figure:visible .given").all_text_contents()) == {"cedar"}
        assert (tab.input_value("#given"), tab.evaluate("document.getElementById('undecided').checked")) == ("2", True)


def test_each_round_downloads_under_the_name_that_its_command_has(start, trees):
    names, lines = [], []
    for _ in range(3):
        tab = start(replace(trees, decisions=lines, file_rows=torch.arange(120)))
        press(tab, "s" * len(lines) + "a")
        lines = download(tab)[1:]
        names.append(tab.inner_text("#download").split()[1])
        assert f"--corrections {names[-1]} " in tab.inner_text("#tools")
        assert "show=" not in tab.evaluate("document.querySelector('style').textContent")
    assert names[0] == "corrections.csv" and len(set(names)) == len(lines) == 3


def test_with_several_labels_drop_is_about_every_card_of_the_example(start):
    labels, rates = (
        torch.zeros(2, 2, dtype=torch.long),
        {"positive_rate": torch.zeros(2), "negative_rate": torch.zeros(2)},
    )
    scores = torch.tensor([[0.9, 0.8], [0.7, 0.6]])
    noise = {"noise_rate": 0.1, "noise_interval": (0.0, 0.2)}
    tab = start(
        MultiLabelAudit(labels=labels, scores=scores, flagged=scores > 0, suggested=1 - labels, **rates, **noise)
    )
    press(tab, "d")
    assert (on_stage(tab), tab.inner_text("#progress")) == ("#1", "2 of 4 decided")
    assert answers(tab) == [["drop", "", "suspects"]]
    tab.locator("figure").nth(1).click()
    assert tab.inner_text("#standing") == "Decided: dropped."
    press(tab, "a")
    assert (answers(tab), tab.inner_text("#progress")) == ([["accept", "1", "suspects"]], "1 of 4 decided")


# The contrast, as WCAG defines it, of each visible text and of each line of a chart with what lies behind it.
CONTRASTS = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) Object.assign(canvas, { fillStyle: colour }).fillRect(0, 0, 1, 1);
    const linear = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const behind = (part) => (part ? [...behind(part.parentElement), getComputedStyle(part).backgroundColor] : []);
  const hasText = (part) => [...part.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  const parts = [...document.querySelectorAll("body *")].filter((part) => part.checkVisibility());
  return parts.filter((part) => hasText(part) || part.matches("polyline")).map((part) => {
    const style = getComputedStyle(part);
    const colour = part.matches("text") ? style.fill : style.color;
    const [back, front] = [luminance(behind(part)), luminance([colour])];
    return [Math.max(back / front, front / back), part.outerHTML.slice(0, 120), back];
  });
}"""


def test_the_dark_theme_follows_the_system_and_is_legible(start, page, trees):  # noqa: F811
    page.emulate_media(color_scheme="dark")
    curves = {f"loss {number}": [1, number] for number in range(6)}
    for shown in ((replace(trees, caveat="Rough."),), tagged(), (masked(photos(2)),)):
        contrasts = start(*shown, curves=curves).evaluate(CONTRASTS)
        assert contrasts[0][2] < 0.1 and min(contrasts)[0] >= 4.5, min(contrasts)
    page.emulate_media(color_scheme="light")
    assert page.evaluate(CONTRASTS)[0][2] > 1
