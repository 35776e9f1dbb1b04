"""A file of corrections that has been through a spreadsheet, or whose data has been edited."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from PIL import Image
from test_position_files import COLOURS, HEADER, TAGS, WORDS, conll, read, reviewed, truth, with_palette, write_masks
from test_report import audit  # noqa: F401

from lightning_noisy.app.datasets._corrections import position_cell
from lightning_noisy.app.datasets._saved_names import SavedNames
from lightning_noisy.app.datasets._sentence_names import hash_of
from lightning_noisy.data import FileDataModule


def table(ids=None, classes="ab", size=60):
    ids = [f"{row + 1:05}" for row in range(size)] if ids is None else ids
    rows = (f"{name},{row * 7 % size}.5,{classes[row % len(classes)]}\n" for row, name in enumerate(ids))
    Path("t.csv").write_text("id,size,label\n" + "".join(rows))


def applied(content, **options):
    Path("c.csv").write_text(content, encoding="utf-8")
    source = FileDataModule("t.csv", corrections=["c.csv"], **options).source
    rows = source.review.corrected.nonzero()[:, 0].tolist()
    return {row: source.class_names[source.train.labels[row]] for row in rows}, source


@pytest.mark.parametrize(
    ("name", "saved", "others"),
    [
        ("00227", "227", ["00228", "2270"]),
        ("1234567", "1,234,567", ["1234568"]),
        ("2.50", "2,5", ["2.51", "25"]),
        ("5%", "5.00%", ["5", "50%"]),
        ("12E3", "1.20E+04", ["12E4", "13E3"]),
        ("4006381333931", "4,00638E+12", ["4006391333931"]),
        ("1234567890123456789", "1234567890123450000", ["1234567890123466789"]),
        ("1234567890123456789", "1.2345678901234568e+18", ["1234567890123556789"]),
        ("1234567890123456789", "1234567890123456789", ["1234567890123456788"]),
        ("999999999999998", "999999999999998", ["999999999999999"]),
        ("true", "TRUE", ["false"]),
        ("2024-03-15", "3/15/2024", ["2024-03-16", "2023-03-15"]),
        ("2024-03-15", "15.03.24", ["2024-03-16"]),
        ("2024-03-15T14:05:09", "3/15/2024 2:05 PM", ["2024-03-15T02:05:09", "2024-03-15"]),
        ("9:30", "09:30:00", ["9:31", "21:30"]),
        ("1-5", "5-Jan", ["6-10", "1-4"]),
        ("6-10", "2027-06-10", ["1-5", "10-12"]),
        ("10-45", "Oct-45", ["10-46"]),
        ("MARCH1", "1-Mar", ["MARCH2", "SEPT1"]),
        ("SEPT2", "02.09.2027", ["SEPT1"]),
        ("-5 to 5", "'-5 to 5", ["5"]),
        ("cat/1.png", "cat\\1.png", ["cat/2.png"]),
    ],
)
def test_a_name_is_found_as_a_spreadsheet_saved_it_and_no_other(name, saved, others):
    assert SavedNames([*others, name]).find(saved) == [len(others)]
    assert SavedNames(others).find(saved) == []


@pytest.mark.parametrize(
    "content",
    [
        "index;id;given_label;decision;label;queue\n;3;a;change;b;suspects\n;18;b;keep;b;Spot_Check\n",
        "id,given_label,decision,label,queue\n18,b,keep,b,spot check\n3,a,change,b,suspects\n",
        "queue,label,decision,given_label,index\nsuspects,b,change,a,2.0\nspot check,,keep,b,17\n",
        "My review\n\n" + HEADER + "2,3,a,change,b,suspects\n17,18,b,keep,b,spot check\n",
    ],
)
def test_the_index_or_the_id_is_enough(content):
    table()
    labels, source = applied(content)
    assert (labels, source.review.verified.nonzero().tolist()) == ({2: "b", 17: "b"}, [[17]])


@pytest.mark.parametrize("column", ["given_label", "decision", "label", ["index", "id"]])
def test_a_column_that_nothing_replaces_is_asked_for(column):
    table()
    lines = pd.DataFrame([[2, 3, "a", "change", "b", "suspects"]], columns=HEADER.strip().split(","))
    with pytest.raises(ValueError, match=r"has no column .*Download the file again"):
        applied(lines.drop(columns=column).to_csv(index=False))


def test_a_spot_check_that_lost_its_queue_is_refused_and_other_decisions_are_not(audit):  # noqa: F811
    table(size=120)

    def lines(rows):
        given = ["ab"[row % 2] for row in rows]
        return pd.DataFrame({"index": rows, "given_label": given, "decision": "keep", "label": given})

    drawn = lines(replace(audit, held_out=FileDataModule("t.csv").split.held_out).sample(12))
    for lost in (drawn, drawn.assign(queue="")):
        with pytest.raises(ValueError, match="lost the column queue"):
            applied(lost.to_csv(index=False))
    assert applied(drawn.assign(queue="spot check").to_csv(index=False))[1].review.verified.sum() == 12
    labels, source = applied(lines(range(40)).to_csv(index=False))
    assert len(labels) == 40 and "none counts as checked at random" in source.notes[-1]


@pytest.mark.parametrize("above", [2, 25, 40])
def test_a_header_that_was_sorted_among_the_lines_loses_none(above):
    table()
    lines = [f"{row},{row + 1},{'ab'[row % 2]},change,a,suspects\n" for row in range(40)]
    with pytest.raises(ValueError, match="put it back"):
        applied("".join([*lines[:above], HEADER, *lines[above:]]))


def test_ids_that_a_spreadsheet_merges_are_refused_with_remedies_that_work():
    table(["007", "7", *(f"n{row}" for row in range(58))])
    with pytest.raises(ValueError, match="2 training rows have the id '7'"):
        applied(HEADER + ",7,b,change,a,suspects\n")
    for line in (",'7,b,change,a,suspects\n", "1,7,b,change,a,suspects\n"):
        assert applied(HEADER + line)[0] == {1: "a"}
    assert applied(HEADER + ",7,b,change,a,suspects\n,007,a,change,b,suspects\n")[0] == {0: "b", 1: "a"}
    with pytest.raises(ValueError, match="empty the cells of the column id"):
        applied(HEADER + "2,??,a,change,b,suspects\n")
    assert applied(HEADER + "2,,a,change,b,suspects\n")[0] == {2: "b"}


def test_classes_that_a_spreadsheet_merges_are_never_confused(audit):  # noqa: F811
    table(classes=["07", "7", "x"])
    assert applied(HEADER + "0,1,7,keep,7,suspects\n1,2,7,change,x,suspects\n")[0] == {0: "07", 1: "x"}
    with pytest.raises(ValueError, match=r"may be any of .*after an apostrophe"):
        applied(HEADER + "0,1,7,change,7,suspects\n")
    assert applied(HEADER + "0,1,07,change,7,suspects\n")[0] == {0: "7"}
    labels, source = applied(HEADER + "2,3,x,change,'7,suspects\n")
    assert (labels, source.review.lines[2][4]) == ({2: "7"}, "'7")
    replace(audit, class_names=["07", "7", "x"], file_rows=torch.arange(120)).to_html("report.html")
    page = BeautifulSoup(Path("report.html").read_text(encoding="utf-8"), "html.parser")
    assert json.loads(page.select_one("#data").text)["cells"] == ["'07", "'7", "x"]


def test_classes_that_became_dates_keep_their_meaning():
    table(classes=["1-5", "6-10", "11-20"])
    assert applied(HEADER + "0,1,5-Jan,change,20-Nov,suspects\n1,2,10-Jun,keep,10-Jun,suspects\n")[0] == {
        0: "11-20",
        1: "6-10",
    }


def test_an_answer_that_was_changed_with_its_label_showing_is_no_longer_random():
    table()
    Path("1.csv").write_text(HEADER + "0,1,a,change,b,spot check\n2,3,a,change,b,spot check\n")
    Path("2.csv").write_text(HEADER + "0,1,b,change,a,suspects\n2,3,b,keep,b,suspects\n")
    review = FileDataModule("t.csv", corrections=["1.csv", "2.csv"]).source.review
    assert [line[-1] for line in review.lines.values()] == ["suspects", "spot check"]
    assert review.verified.nonzero().tolist() == [[2]]


@pytest.mark.parametrize("drop", ["1,2,1,drop,,suspects,b", "1,2,,drop,,suspects,"])
def test_with_several_labels_a_drop_is_of_the_whole_example(drop):
    table(classes=["a;b", "b;c", "c"])
    Path("c.csv").write_text(f"{HEADER.strip()},tag\n{drop}\n1,2,0,accept,1,suspects,a\n2,3,0,accept,1,suspects,a\n")
    data = FileDataModule("t.csv", corrections=["c.csv"], keep_given_labels=True)
    assert data.source.train.labels[:3].tolist() == [[1, 1, 0], [-100] * 3, [1, 0, 1]]
    assert 1 not in data.split.fitted and len(data.source.review.lines) == 3


def test_a_long_sentence_is_settled_once_it_is_corrected_in_the_data():
    given = " ".join(TAGS[0])
    Path("c.csv").write_text(f"{HEADER}0,,{given},redraw,,suspects\n1,,,keep,,suspects\n2,,,redraw,,suspects\n")
    assert reviewed(read("a.conll", conll(), corrections=["c.csv"])) == (set(), {1}, {0, 2})
    data = read("a.conll", conll(tags=[["O"] * 3, *TAGS[1:]]), corrections=["c.csv"])
    assert reviewed(data) == (set(), {0, 1}, {2})
    assert "1 redrawn, 1 kept, 1 to redraw" in data.description


def test_the_hash_alone_still_names_a_sentence():
    lines = "".join(f"{index},{hash_of(WORDS[row])},,drop,,suspects\n" for index, row in ((1, 1), ("", 3)))
    Path("c.csv").write_text(HEADER + lines)
    records = ({"id": f"s{row}", "tokens": WORDS[row], "tags": TAGS[row]} for row in range(12))
    for name, content in (("a.conll", conll()), ("a.jsonl", "\n".join(map(json.dumps, records)))):
        assert reviewed(read(name, content, corrections=["c.csv"]))[2] == {1, 3}


def spot_check(decisions, **options):
    source = read("set", **options).source
    cells = (position_cell(source, mask) for mask in source.train.labels)
    lines = zip(source.ids, cells, decisions, strict=False)
    Path("c.csv").write_text(HEADER + "".join(f",{','.join(line)},,spot check\n" for line in lines))


def without_car(row):
    return np.where(truth(row) == 2, 0, truth(row)).astype(np.uint8)


@pytest.mark.parametrize("saved", [with_palette, truth, lambda row: COLOURS[truth(row)]])
def test_a_mask_that_was_redrawn_in_place_is_compared_with_the_old_one(saved):
    write_masks(with_palette)
    wrong = Image.fromarray(without_car(0))
    wrong.putpalette(COLOURS.tobytes())
    wrong.save("set/masks/00.png")
    spot_check(["redraw", "keep", "drop"])
    data = read("set", corrections=["c.csv"])
    assert reviewed(data) == (set(), {1}, {0, 2}) and "only once they are redrawn" in data.description
    write_masks(saved, None, count=1)
    data = read("set", corrections=["c.csv"])
    assert reviewed(data) == ({0, 1}, {0, 1}, {2})
    assert data.given_labels[0].tolist() == without_car(0).tolist()
    assert data.source.train.labels[0].tolist() == truth(0).tolist()
    write_masks(without_car, None, count=2)
    with pytest.raises(ValueError, match=r"01\.png was kept, and has changed"):
        read("set", corrections=["c.csv"])


def test_kept_masks_count_beside_a_folder_of_the_redrawn_ones():
    write_masks()
    spot_check(["redraw", "keep", "keep"])
    write_masks(without_car, None, "{}.png", "checked", 1)
    assert reviewed(read("set", corrections=["c.csv"], verified="checked")) == ({0, 1, 2}, {0, 1, 2}, set())


def test_kept_masks_of_an_earlier_release_do_not_look_like_a_perfect_sample():
    write_masks()
    Path("c.csv").write_text(HEADER + "0,images/00.png,,keep,,spot check\n")
    data = read("set", corrections=["c.csv"])
    assert (reviewed(data), data.source.review.lines[0][-1]) == ((set(), {0}, set()), "")


def test_the_cell_of_any_mask_fits_a_spreadsheet_and_a_damaged_one_is_refused():
    write_masks()
    source = read("set").source
    assert len(position_cell(source, torch.randint(3, (512, 512)))) <= 32_767
    Path("c.csv").write_text(f"{HEADER}0,,{position_cell(source, source.train.labels[0])[:-12]},keep,,suspects\n")
    with pytest.raises(ValueError, match="download the file again"):
        read("set", corrections=["c.csv"])


def test_a_label_that_was_typed_on_a_dropped_line_is_pointed_out():
    table()
    Path("c.csv").write_text("index,given_label,decision,label\n0,a,drop,b\n2,a,drop,b\n")
    source = FileDataModule("t.csv", corrections=["c.csv"]).source
    assert source.train.labels[[0, 2]].tolist() == [-100, -100]
    assert sum("drop has a new label" in note for note in source.notes) == 1
