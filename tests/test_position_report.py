"""The report on labels per token and per pixel: what it shows, and its review in a browser."""

import base64
import io
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bs4 import BeautifulSoup
from PIL import Image
from test_review_page import browser, download, enter, on_stage, page, press  # noqa: F401
from torch.nn.utils.rnn import pad_sequence

from lightning_noisy.audit import PositionAudit, PositionView, Snapshots
from lightning_noisy.audit._orientation import Turn, find_turn
from lightning_noisy.audit._words import align
from lightning_noisy.posterior import Checked

IOB = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
BIOES = ["O", *(f"{prefix}-{kind}" for kind in ("PER", "LOC") for prefix in "BIES")]
# Each word, its given tag, and the tag that the network wants instead.
TEXTS = [
    "Ada/O/I-PER Byron/O/I-PER left/O London/B-LOC",
    "New/B-PER/B-LOC York/I-PER/I-LOC is/O big/B-LOC/O",
    "Bo/B-PER met/O Al/O/B-PER in/O Rio/O",
    "It/O rains/O/B-LOC",
    "Li/B-PER Na/I-PER won/O",
]
MARKUP = "</script><img src=x onerror=alert(1)>"


def build(labels, others, pictures, places, layouts, names):
    """The earlier rows are the more suspect."""
    doubts = [((own != other) * 255).byte() for own, other in zip(labels, others, strict=True)]
    tables = ([own + 1 for own in labels], others, doubts, pictures, places)
    return PositionAudit(
        scores=torch.linspace(0.9, 0.1, len(labels)),
        flagged=torch.tensor([bool(own.any()) for own in doubts]),
        noise_rate=0.123,
        noise_interval=(0.05, 0.2),
        transition_matrix=torch.eye(len(names)),
        background=0,
        missing_rate=0.4,
        class_names=names,
        snapshots=Snapshots(*(pad_sequence([own.flatten() for own in table], True) for table in tables), layouts),
    )


def tagged(texts=TEXTS, names=IOB):
    parts = [[word.split("/") for word in text.split()] for text in texts]
    labels, others = ([torch.tensor([names.index(word[at]) for word in own]) for own in parts] for at in (1, -1))
    layouts = torch.tensor([[0, len(own), 1, 0, 0, len(own)] for own in parts])
    places = [torch.arange(len(own)) for own in parts]
    return build(labels, others, places, places, layouts, names), lambda row: [word[0] for word in parts[row]]


def masked(pictures, flipped=True):
    """A cat at the top left is marked, and a dog at the bottom left is not. The network saw every second pixel."""
    seen = (pictures.flip(-1) if flipped else pictures)[..., ::2, ::2]
    labels = torch.zeros(seen.shape[2:], dtype=torch.long)
    labels[:4, :4] = 1
    others = labels.clone()
    others[8:12, 1:6] = 2
    count, (labels, others) = len(seen), (own.flip(-1) if flipped else own for own in (labels, others))
    layouts = torch.tensor([[*labels.shape, 2, 0, 3, 0]] * count)
    return build([labels] * count, [others] * count, seen, [torch.zeros(1)] * count, layouts, ["air", "cat", "dog"])


def photos(count, height=32, width=40):
    return (
        F.interpolate(torch.rand(count, 3, height // 4, width // 4), (height, width), mode="bilinear").mul(255).byte()
    )


def read(audit, show=None, **options):
    audit.to_html("report.html", show=show, **options)
    return BeautifulSoup(Path("report.html").read_text(encoding="utf-8"), "html.parser")


def texts(part, selector):
    return [" ".join(own.get_text().split()) for own in part.select(selector)]


def decoded(url):
    return Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))


def test_the_head_calls_a_range_a_confidence_interval_only_if_it_was_counted():
    audit, show = tagged()
    soup = read(replace(audit, caveat="Rough."), show, facts={"Epochs": "3"}, notes=["Read five."])
    bad, sure, step = texts(soup, ".summary li")
    assert bad == "At least 5.0% of the labelled words look wrong, and 4 of the 5 sentences are disputed."
    assert "the true rate needs a spot check" in sure and "spot check" in step
    assert texts(soup, "dd") == ["4 of 5", "3"] and texts(soup, "#notes li") == ["Read five."]
    assert texts(soup, "p.caveat")[0] == "Rough." and texts(soup, ".matrix tbody th") == IOB
    soup = read(replace(audit, num_verified=50), show)
    bad, sure, step = texts(soup, ".summary li")
    assert bad.startswith("Between 5.0% and 20% of the labelled words are wrong. In those checked, 40% of what")
    assert "95% confidence interval from 50 sentences checked at random" in sure and "suspects" in step
    assert texts(soup, ".matrix tbody th") == IOB * 2


def test_the_table_suggests_the_tags_that_the_page_does():
    audit, show = tagged(["Ada/O/I-PER Byron/O/I-PER left/O", "to/O/B-LOC Rio/B-LOC/I-LOC", "Li/B-PER/O Na/I-PER"])
    assert audit.to_frame()["where"].tolist() == [
        "word 0: O to B-PER; word 1: O to I-PER",
        "word 0: O to B-LOC; word 1: B-LOC to I-LOC",
        "word 0: B-PER to O; word 1: I-PER to B-PER",
    ]
    suggested = [[1, 2, 0], [3, 4], [0, 1]]
    assert [audit.positions(row).suggested.tolist() for row in range(3)] == suggested
    assert list(map(json.loads, re.findall(r'"suggested": ?(\[[\d, ]*\])', str(read(audit, show))))) == suggested


def test_entities_and_disputes_are_drawn_without_a_script():
    cards = read(*tagged()).select("figure.suspect")
    assert [texts(card, "mark") for card in cards] == [
        ["Ada Byron → PER"],
        ["New York PER → LOC", "big LOC → O"],
        ["Al → PER"],
        ["rains → LOC"],
    ]
    assert texts(cards[0], ".entity") == ["London LOC"]


@pytest.mark.parametrize(
    ("names", "sentences", "wanted"),
    [
        (IOB, ["a/O/I-PER b/O/I-PER c/B-LOC/O d/I-LOC"], "B-PER I-PER O B-LOC"),
        (BIOES, ["a/S-PER/B-PER b/O/I-PER c/O d/O/E-LOC"], "B-PER E-PER O S-LOC"),
        # IOB1 has a B- only between two entities of one type.
        (IOB, ["a/I-PER b/O/B-PER c/O d/O/B-LOC", "e/I-LOC"], "I-PER B-PER O I-LOC"),
        (["O", "B_X", "I_X"], ["a/B_X b/O c/O/I_X"], "B_X O B_X"),
        (["O", "X"], ["a/X b/O/X"], "X X"),
        (["NOUN", "VERB", "I-X"], ["a/NOUN/I-X b/VERB"], "I-X VERB"),
    ],
)
def test_the_suggestion_is_valid_in_the_datasets_own_scheme(names, sentences, wanted):
    row = json.loads(read(*tagged(sentences, names)).select_one("#data").string)["rows"][0]
    assert " ".join(names[label] for label in row["suggested"]) == wanted


@pytest.mark.parametrize(
    ("places", "offset", "length", "example", "wanted"),
    [
        ([1, 3], 0, 2, "Ada  left", ["Ada", "left"]),
        ([1, 3], 0, 2, np.array(["Ada", "left"]), ["Ada", "left"]),
        ([1, 3], 0, 2, ["[CLS]", "A", "##da", "left", "[SEP]", "[PAD]"], ["Ada", "left"]),
        ([1, 3], 0, 2, ["<s>", "▁A", "da", "▁le", "ft", "</s>"], ["Ada", "left"]),
        ([0, 2], 0, 2, ["Ada", "has", "left"], ["Ada", "left"]),
        ([2, 3], 1, 4, "a b c d", ["b", "c"]),
        ([2, 3], 1, 4, "[CLS] a b c d [SEP]", ["b", "c"]),
        # The words of a truncated sentence, too few words, and tokens without the batch's padding on the left.
        ([1, 3], 0, 2, "a b c d e f g", ["0", "1"]),
        ([0, 1], 0, 2, "a b c", ["0", "1"]),
        ([2, 3], 1, 4, "a", ["1", "2"]),
        ([2, 3], 0, 2, "[CLS] a b [SEP]", ["0", "1"]),
    ],
)
def test_words_are_shown_only_where_they_pair_up(places, offset, length, example, wanted):
    view = PositionView(*torch.zeros(4, 2), torch.tensor(places), offset=offset, length=length)
    (words,) = align([view], [example])
    assert words.words == wanted and bool(words.problem) == wanted[0].isdigit()


def test_the_page_says_why_it_shows_numbers():
    audit, _ = tagged()
    soup = read(audit)
    assert texts(soup.figure, ".word") == list("0123") and "show=" in texts(soup, "#review .caveat")[0]
    soup = read(audit, lambda row: "Too short")
    assert texts(soup.figure, ".text") == ["Too short"] and "In 4 of these 5" in texts(soup, "#review .caveat")[0]
    with pytest.raises(TypeError, match="show must be a function"):
        read(audit, ["words"])


def test_checked_rows_are_not_asked_again_and_no_rows_make_a_page():
    audit, show = tagged()
    audit.checked = Checked(torch.tensor([0]), torch.tensor([-100]), torch.tensor([False]))
    data = json.loads(read(audit, show, top=2).select_one("#data").string)
    queues = {name: [data["rows"][place]["index"] for place in own] for name, own in data["queues"].items()}
    assert queues == {"suspects": [1, 2], "spot check": audit.sample(2)}
    assert not read(audit, show, top=0).figure and not read(masked(photos(1)), top=0).figure


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("flipped", [(), (-1,), (-2,), (-2, -1)])
def test_every_flip_and_quarter_turn_is_undone(transposed, flipped):
    original = photos(1)[0]
    seen = original.flip(flipped).mT if transposed else original.flip(flipped)
    assert find_turn(seen[:, ::2, ::2] * 0.5 + 3, original) == Turn(transposed, flipped)


def test_a_cropped_shifted_symmetrical_or_other_picture_does_not_match():
    first, second = photos(2)
    symmetrical, smooth = (
        first // 2 + first.flip(-1) // 2,
        F.interpolate(first[None].float(), (128, 160), mode="bicubic")[0],
    )
    pairs = [(first[:, 4:, 6:], first), (second, first), (symmetrical, symmetrical), (first * 0, first * 0)]
    for seen, original in [*pairs, (smooth[:, 1:], smooth[:, :-1])]:
        assert find_turn(seen, original) is None


def test_overlays_are_turned_onto_a_matching_original_and_otherwise_left_on_the_stored_picture():
    pictures = photos(2)
    matching, other = read(masked(pictures), lambda row: pictures[0]).select("figure")
    for card, size, cat, dog in ((matching, (40, 32), 0, 1), (other, (20, 16), 16, 14)):
        assert decoded(re.search(r"url\((.*)\)", card.select_one(".panels")["style"])[1]).size == size
        mask, suggestion = (np.array(decoded(own["src"]).convert("RGBA")) for own in card.select(".frame img"))
        assert mask[:4, cat : cat + 4, 3].all() and np.count_nonzero(mask[..., 3]) == 16
        assert suggestion[8:12, dog : dog + 5, 3].all() and np.count_nonzero(suggestion[..., 3]) == 20
        assert card.select(".legend i")[1]["style"] == f"background: #{mask[0, cat, :3].tobytes().hex()}"
        assert card.path["d"] == f"M{dog} 8h5M{dog} 12h5M{dog} 8v4M{dog + 5} 8v4"
        assert texts(card, ".legend .key") == ["air", "cat"] and texts(card, ".dispute") == ["air → dog6.2%"]
    assert [len(card.select("img[alt='The original']")) for card in (matching, other)] == [0, 1]


def test_a_volume_names_its_slice_and_a_mask_needs_no_picture():
    pictures = photos(6)
    audit = masked(pictures[4:5])
    audit.snapshots.layouts[0, 3] = 4
    soup = read(audit, lambda row: pictures.transpose(0, 1))
    assert "Slice 4" in soup.figure.text and not soup.select("img[alt='The original']")
    audit.snapshots.layouts[0, 4] = 0
    assert len(read(audit).select(".panel")) == 2


def test_even_pictures_of_pure_noise_keep_three_hundred_examples_under_ten_megabytes():
    audit, large = masked(torch.randint(256, (2, 3, 256, 256), dtype=torch.uint8)), torch.rand(3, 600, 800)
    assert all(len(str(card)) < 30_000 for card in read(audit, lambda row: large).select("figure"))


@pytest.fixture
def review(page):  # noqa: F811
    def start(audit, show=None):
        audit.to_html("report.html", show=show)
        return enter(page, "report.html")

    return start


def mark(tab, first, last, choice):
    tab.locator(".token").nth(first).click()
    tab.locator(".token").nth(last).click(modifiers=["Shift"])
    tab.click(f"#classes button[title='{choice}']")


@pytest.mark.slow
def test_sentences_are_accepted_edited_kept_and_dropped(review):
    audit, show = tagged()
    earlier = [[14, 14, "O O O", "change", "B-PER I-PER O", "spot check"], [11, 11, "O O O O", "change", "", ""]]
    tab = review(replace(audit, file_rows=torch.arange(10, 15), decisions=earlier), show)
    assert "--corrections corrections-" in tab.inner_text("#tools")
    press(tab, "aksdu")
    assert on_stage(tab) == "#13"
    press(tab, "de")
    mark(tab, 4, 3, "LOC")
    # Unconfirmed edits are not thrown away by a stray key.
    press(tab, "ak")
    assert tab.locator(".tag").all_inner_texts() == ["B-PER", "O", "B-PER", "B-LOC", "I-LOC"]
    press(tab, ["ArrowRight"] * 4 + ["1", "Enter"])
    tab.reload()
    assert tab.inner_text("#progress") == "4 of 4 decided" and tab.inner_text("#differing") == "2"
    assert download(tab) == [
        ["index", "id", "given_label", "decision", "label", "queue"],
        ["10", "10", "O O O B-LOC", "accept", "B-PER I-PER O B-LOC", "suspects"],
        ["11", "11", "O O O O", "change", "B-PER I-PER O B-LOC", "suspects"],
        ["12", "12", "B-PER O O O O", "change", "B-PER O B-PER O B-LOC", "suspects"],
        ["13", "13", "O O", "drop", "", "suspects"],
        ["14", "14", "O O O", "change", "B-PER I-PER O", "spot check"],
    ]


@pytest.mark.slow
def test_the_spot_check_is_blind_and_says_that_it_leaves_out_windows(review):
    audit, show = tagged(["a/O b/O/S-PER", "c/B-PER d/I-PER e/E-PER f/O/S-LOC", "g/O/S-LOC"], BIOES)
    audit.snapshots.layouts[[0, 2], 5] = 9
    tab = review(audit, lambda row: show(row) if row == 1 else list("123456789"))
    assert tab.is_hidden("#accept") and tab.is_hidden("#editing") and "0 to 1 of 9" in tab.inner_text("#example")
    press(tab, "arsk")
    tab.click("button[data-queue='spot check']")
    assert (
        tab.inner_text("#too-long").startswith("2 of those drawn") and tab.inner_text("#progress") == "0 of 1 decided"
    )
    assert not re.search("LOC|score", tab.inner_text("#example") + tab.inner_text("#caption"))
    assert tab.locator(".disputed").count() == 0 and tab.is_hidden("#accept") and tab.is_hidden("#skip")
    mark(tab, 1, 1, "O")
    tab.click("#confirm")
    assert download(tab)[1:] == [
        ["0", "0", "", "redraw", "", "suspects"],
        ["1", "1", "B-PER I-PER E-PER O", "change", "S-PER O S-PER O", "spot check"],
        ["2", "2", "", "keep", "", "suspects"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "given", "label"),
    [
        (["=A", "-B-", "@C"], "'=A -B-", "'@C @C"),
        (["a b", MARKUP, "é"], f'["a b","{MARKUP}"]', '["é","é"]'),
        (None, "0 1", "2 2"),
    ],
)
def test_users_text_stays_text_and_right_to_left_words_run_that_way(review, page, names, given, label):  # noqa: F811
    page.set_viewport_size({"width": 360, "height": 700})
    audit, _ = tagged(["a/0/1 b/1"], list("012"))
    tab = review(replace(audit, class_names=names, ids=["=1+1"]), lambda row: ["<b>", "שלוםשלום"])
    assert tab.locator(".token .word").all_inner_texts() == ["<b>", "שלוםשלום"]
    first, second = (own.bounding_box() for own in tab.locator(".token").all())
    assert first["x"] > second["x"] or first["y"] < second["y"]
    assert tab.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0
    tab.locator(".token").first.click()
    tab.check("#range")
    tab.locator(".token").last.click()
    tab.click("#classes button[data-label='2']")
    tab.click("#confirm")
    assert download(tab)[1:] == [["0", "'=1+1", given, "change", label, "suspects"]]


@pytest.mark.slow
def test_masks_are_kept_redrawn_and_dropped(review):
    audit = masked(photos(4))
    tab = review(audit)
    assert tab.locator("#example .panel").count() == 3 and "verified=" in tab.inner_text("#tools")
    tab.click("#example .hint")
    assert tab.is_visible("#zoomed svg")
    press(tab, "zkrdk")
    tab.click("button[data-queue='spot check']")
    assert tab.locator("#example .panel").count() == 2 and not re.search("dog|score", tab.inner_text("#stage"))
    press(tab, "r=")
    wanted = [
        [str(row), str(row), "", own, "", "suspects"] for row, own in enumerate(["keep", "redraw", "drop", "keep"])
    ]
    wanted[audit.sample(1)[0]][3:] = ["redraw", "", "spot check"]
    assert download(tab)[1:] == wanted
