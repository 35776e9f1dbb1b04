"""Layouts that are nearly another, and tags as tools write them."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from test_position_files import COLOURS, TAGS, WORDS, conll, json_lines, read, spelled, truth, with_palette, write_masks

from lightning_noisy._tags import entity_f1, find_spans
from lightning_noisy.app.datasets import find_kind
from lightning_noisy.app.formats import Request, read_new_sentences
from lightning_noisy.data import FileDataModule, PositionDataModule
from lightning_noisy.noise import drop_spans, shift_spans
from lightning_noisy.workflow import Settings, label, run

ROWS = [(i, n, *pair) for i in range(12) for n, pair in enumerate(zip(WORDS[i], TAGS[i], strict=True))]
MISSED = [["O"] * len(tags) for tags in TAGS]
RETYPED = [[tag.replace("PER", "LOC") for tag in tags] for tags in TAGS]


def respelled(spell, outside="O"):
    return [[outside if tag == "O" else spell(tag[0], tag[2:]) for tag in tags] for tags in TAGS]


def save(name, rows):
    frame = pd.DataFrame(rows)
    if name.endswith(".jsonl"):
        frame.to_json(name, orient="records", lines=True)
    elif name.endswith((".parquet", ".xlsx")):
        (frame.to_parquet if name.endswith(".parquet") else frame.to_excel)(name, index=False)
    else:
        frame.to_csv(name, index=False, sep="\t" if name.endswith(".tsv") else ",")
    return name


def sentences_of(name, content=None, **options):
    data = read(name, content, **options)
    return data.source.train.inputs, spelled(data)


WORD_ROWS = {
    "numbered": lambda i, n, word, tag: {"Sentence #": i, "Word": word, "POS": "NV"[n % 2], "Tag": tag},
    "first row only": lambda i, n, word, tag: {"Sentence #": f"Sentence: {i}" * (n == 0), "Word": word, "Tag": tag},
    "with a batch": lambda i, n, word, tag: {"sentence": i, "batch": "ab"[(i, n) > (5, 2)], "word": word, "tag": tag},
    "by document": lambda i, n, word, tag: {"doc": f"d{i // 2}", "sent_id": i % 2, "token": word, "ner": tag},
    "by position": lambda i, n, word, tag: {"position": n + 1, "words": word, "labels": tag},
    "other names": lambda i, n, word, tag: {"Satz": i, "Wort": word, "Marke": tag},
}


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
@pytest.mark.parametrize("form", WORD_ROWS)
def test_a_word_on_each_row_makes_sentences(form, suffix):
    name = save(f"t.{suffix}", rows := [WORD_ROWS[form](*row) for row in ROWS])
    assert sentences_of(name, label=list(rows[0])[-1]) == (WORDS, TAGS)
    assert sentences_of(name) == (WORDS, TAGS)


@pytest.mark.parametrize("header", [[["word", "tag"]], []])
def test_empty_rows_end_sentences(header):
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file).writerows(header + [r for _, n, *row in ROWS for r in [["", ""]] * (n == 0) + [row]])
    assert sentences_of("t.csv") == (WORDS, TAGS)


def test_parts_of_speech_are_tags_too():
    tags = [["NOUN" if word.istitle() else "X" for word in words] for words in WORDS]
    name = save("t.csv", [{"sentence_id": f"s{i}", "word": word, "pos": tags[i][n]} for i, n, word, _ in ROWS])
    assert sentences_of(name) == sentences_of("t.txt", conll(tags=tags)) == (WORDS, tags)


def test_bare_types_are_tags_even_if_few_sentences_have_any():
    tags = [[tag[2:] or "O" if i < 3 else "O" for tag in TAGS[i]] for i in range(12)]
    name = save("t.csv", [{"nr": i, "word": word, "label": tags[i][n]} for i, n, word, _ in ROWS])
    assert sentences_of(name) == (WORDS, tags)


@pytest.mark.parametrize(
    ("words", "tags"), [(" ".join, " ".join), (" ".join, ",".join), (str, str), (np.array, np.array), (json.dumps, str)]
)
def test_a_sentence_on_each_row_has_a_tag_for_each_word(words, tags):
    rows = [{"text": str(words(WORDS[i])), "labels": str(tags(TAGS[i]))} for i in range(12)]
    for name in ("t.csv", "t.jsonl"):
        assert sentences_of(save(name, rows)) == (WORDS, TAGS)
        with pytest.raises(ValueError, match="a tag for each word"):
            FileDataModule(name).train_dataloader()


def test_a_long_table_is_recognised_though_its_cells_span_lines():
    rows = [{"tokens": np.array(WORDS[1] * 9), "tags": np.array(TAGS[1] * 9)}] * 400
    assert sentences_of(save("t.csv", rows)) == ([WORDS[1] * 9] * 400, [TAGS[1] * 9] * 400)


def test_words_are_classified_alone_only_when_asked():
    rows = [{"word": word, "label": tag} for _, _, word, tag in ROWS]
    with pytest.raises(ValueError, match="nothing shows where a sentence ends"):
        read(save("t.csv", rows))
    Path("t.conll").write_text(conll("{word} {tag}").replace('"', "q"))
    for data in ("t.csv", "t.conll", pd.DataFrame(rows)):
        with pytest.raises(ValueError, match="a tag for each word"):
            FileDataModule(data).train_dataloader()
    assert len(FileDataModule("t.csv", label_separator="none").source.index) == len(ROWS)


@pytest.mark.parametrize(
    "row",
    [
        lambda i: {"word": f"w{i}", "label": ["noun", "verb"][i % 2]},
        lambda i: {"word": f"w{i}", "label": ["B-cell", "T-cell", "S-phase"][i % 3]},
        lambda i: {"name": f"w{i}", "label": "ABO"[i % 3]},
        lambda i: {"sentence": f"This is sentence {i // 4}", "word": f"w{i}", "label": i % 2},
        lambda i: {"sentence_id": i // 4, "text": f"This is number {i}", "label": i % 2},
        lambda i: {"text": f"w{i} too", "labels": ["a b", "b c"][i % 2]},
    ],
)
def test_tables_that_are_nearly_sentences_stay_tables(row):
    assert find_kind(Path(save("t.csv", list(map(row, range(60))))), Request()).name is None


@pytest.mark.slow
def test_a_run_that_began_with_lone_words_goes_on_and_labels_new_ones():
    name = save("t.csv", [{"sentence": i, "word": word, "label": tag} for i, _, word, tag in ROWS] * 2)
    first = run(Settings(name, "out", epochs=1, baseline=False, label_separator="none"))
    record = json.loads(Path("out/run.json").read_text())
    record["settings"]["label_separator"] = None
    Path("out/run.json").write_text(json.dumps(record))
    assert run(Settings(name, "out", epochs=1, baseline=False)).metrics.keys() == first.metrics.keys()
    assert len(pd.read_csv(label("out", name))) == 2 * len(ROWS)


@pytest.mark.slow
def test_a_tagger_trains_on_a_table_and_tags_one():
    rows = [WORD_ROWS["numbered"](*row) for row in ROWS]
    result = run(Settings(save("t.csv", rows), "out", label="Tag", epochs=1, baseline=False))
    assert "validation_entity_f1" in result.metrics
    assert not list(Path("out").glob("cleaned*"))
    new = save("new.csv", [{name: row[name] for name in ("Sentence #", "Word")} for row in rows])
    assert [json.loads(line)["tokens"] for line in label("out", new, out="p.jsonl").read_text().splitlines()] == WORDS


def test_new_sentences_may_be_a_column_of_a_table():
    name = save("new.csv", [{"id": 1, "text": "Ada left, at last."}, {"id": 2, "text": "So did Bo"}])
    found = read_new_sentences(Path(name), Request())[0]
    assert [one.words for one in found] == [["Ada", "left", ",", "at", "last", "."], ["So", "did", "Bo"]]


@pytest.mark.parametrize(
    "tags",
    [
        respelled(lambda prefix, kind: f"{kind}-{prefix}"),
        respelled(lambda prefix, kind: f"{kind}_{prefix}", "-"),
        respelled(lambda prefix, kind: f"{prefix.lower()}-{kind}", "o"),
        respelled(lambda prefix, kind: f"{prefix}:{kind}"),
    ],
)
def test_the_prefix_may_be_written_otherwise(tags):
    assert sentences_of("t.txt", conll(tags=tags)) == (WORDS, TAGS)
    assert sentences_of("t.jsonl", json_lines(lambda i: {"tokens": WORDS[i], "tags": tags[i]})) == (WORDS, TAGS)


def test_the_library_reads_and_writes_the_prefix_last():
    assert entity_f1([["PER-B", "O", "LOC-B"]], [["PER-B", "PER-I", "LOC-B"]]) == 0.5
    assert shift_spans([["PER_B", "O"], ["LOC_B", "LOC_I"]], 1.0)[0] == ["PER_B", "PER_I"]
    assert find_spans(["PER-S", "PER-B", "PER-E"], "-BIES") == [(0, 1, "PER"), (1, 3, "PER")]
    bare = [["DRUG", "O", "VITAMIN-B", "O", "DOSE"]] * 20
    assert {tag for tags in drop_spans(bare, 0.5) for tag in tags} == set(bare[0])


@pytest.mark.parametrize("line", ["{word} -X- _ {tag}", "{word} {tag}", "{word}\t{tag}", "{word} {tag} {tag}"])
def test_a_type_may_have_spaces(line):
    tags = respelled(lambda prefix, kind: f"{prefix}-{ {'PER': 'Hepatitis B', 'LOC': 'Name of a place'}[kind] }")
    assert sentences_of("t.txt", conll(line, tags)) == (WORDS, tags)


VERSIONS = {"ann": MISSED, "bo": TAGS, "cy": TAGS, "test": RETYPED}
CROWDS = {
    "lists": lambda i: [{"tags": [tags[i] for tags in VERSIONS.values()]}],
    "object": lambda i: [{"tags": {who: tags[i] for who, tags in VERSIONS.items()}}],
    "annotations": lambda i: [{"annotations": [{"by": who, "tags": tags[i]} for who, tags in VERSIONS.items()]}],
    "records": lambda i: [{"annotator": who, "tags": tags[i]} for who, tags in [("bo", MISSED), *VERSIONS.items()]],
}


@pytest.mark.parametrize("form", CROWDS)
def test_annotators_in_records_vote(form):
    lines = (json.dumps({"tokens": [*WORDS[i][:-1], f"w{i}"]} | more) for i in range(12) for more in CROWDS[form](i))
    data = read("t.jsonl", "\n".join(lines))
    assert spelled(data) == TAGS
    assert "12 sentences have several annotators' tags" in data.description


def test_annotators_in_columns_fields_rows_and_files_vote():
    columns = [["\t".join(tags[i][n] for tags in VERSIONS.values()) for n in range(len(TAGS[i]))] for i in range(12)]
    assert sentences_of("t.conll", conll("{word}\tB-NP\t?\t{tag}", columns)) == (WORDS, TAGS)
    assert sentences_of("t.conll", label="4,5") == (WORDS, TAGS)
    fields = json_lines(lambda i: {"tokens": WORDS[i]} | {who: tags[i] for who, tags in VERSIONS.items()})
    assert sentences_of("t.jsonl", fields, label="ann,bo,cy,test") == (WORDS, TAGS)
    wide = [{"sentence": i, "word": w} | {who: tags[i][n] for who, tags in VERSIONS.items()} for i, n, w, _ in ROWS]
    assert sentences_of(save("wide.csv", wide)) == (WORDS, TAGS)
    long = pd.DataFrame(wide).melt(["sentence", "word"], None, "annotator", "tag", ignore_index=False)
    assert sentences_of(save("long.csv", long.sort_index(kind="stable"))) == (WORDS, TAGS)
    blocks = zip(*(conll("{word} -X- _ {tag}", tags).split("\n\n") for tags in VERSIONS.values()), strict=True)
    assert sentences_of("studio.conll", "\n\n".join(map("\n\n".join, blocks))) == (WORDS, TAGS)
    Path("set").mkdir()
    Path("lines").mkdir()
    for who, tags in VERSIONS.items():
        Path(f"set/{who}.conll").write_text(conll(tags=tags))
        save(f"lines/{who}.jsonl", {"tokens": WORDS, "tags": tags})
    assert sentences_of("set") == sentences_of("lines") == (WORDS, TAGS)
    assert read("set").source.test is None


def test_a_sentence_has_its_id_and_a_limit():
    assert (
        read("t.conll", "\n\n".join(f"# sent_id = s{i}\n# text\nAda B-PER\n{i} O" for i in range(12))).source.ids[3]
        == "s3"
    )
    with pytest.raises(ValueError, match="line 1: a sentence has 10,002 words"):
        read("t.conll", "Ada B-PER\nleft O\n" * 5001)


def write_photos(*names):
    for number, name in enumerate(names):
        for i in range(12):
            (path := Path("set", name.format(i))).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.random.default_rng([number, i]).integers(256, size=(24, 32, 3), dtype=np.uint8)).save(
                path
            )


@pytest.mark.parametrize(
    ("pictures", "masks"),
    [
        ("images/{}.jpg", "masks/{}-fox-0.png"),
        ("images/{}.jpg", "masks/fox/{}.png"),
        ("train/images/{}.jpg", "train/masks/task-{}.jpg"),
        ("frames/{}.jpg", "gt_masks/{}.png"),
        ("input/{:02}.jpg", "target/{}.png"),
        ("case{:02}/image.png", "case{}/mask.png"),
        ("benign/{}.png", "benign/{}_mask.png"),
        ("ill/images/{}.png", "ill/masks/{}.png"),
        (None, "SegmentationClass/{}.png"),
    ],
)
def test_masks_never_become_classes_or_examples(pictures, masks):
    write_photos(*[pictures] * bool(pictures))
    write_masks(lambda i: truth(i, 2) * 255, "" if pictures else "SegmentationObject/{}.png", masks)
    with pytest.raises(ValueError, match=r"holds \d+ masks .* put the pictures in images/"):
        run(Settings("set", "out"))
    assert not Path("out/run.json").exists()


def test_classes_may_be_named_as_masks_are_or_look_like_them():
    write_photos("with_mask/{}.png", "photos/{}.png")
    assert FileDataModule("set").class_names == ["photos", "with_mask"]
    write_masks(None, "", "sketch/a{}.png")
    assert FileDataModule("set").class_names == ["photos", "sketch", "with_mask"]
    write_masks(None, "images/a{}.png", "masks/b{}.png", "other")
    assert FileDataModule("other", label_separator="none").class_names == ["images", "masks"]


def test_folders_of_splits_are_no_classes():
    write_photos("seg_train/cat/{}.png", "seg_train/dog/{}.png", "seg_test/cat/{}.png", "seg_pred/{}.png")
    source = FileDataModule("set").source
    assert (source.class_names, len(source.index), len(source.test.labels)) == (["cat", "dog"], 24, 12)


@pytest.mark.parametrize("draw", [lambda i: COLOURS[truth(i)], lambda i: with_palette(i, (2, 0, 1)), truth])
def test_cvats_labelmap_names_the_classes(draw):
    write_masks(draw, "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    write_masks(None, "", "SegmentationObject/{}.png")
    lines = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nold tree:0,128,0::\ncar:255,0,0:door,wheel:parked\n"
    Path("set/labelmap.txt").write_text(lines + "unused:9,9,200::\n")
    data = PositionDataModule("set")
    assert data.class_names == ["background", "old tree", "car"]
    assert data.source.train.labels[0].tolist() == truth().tolist()
