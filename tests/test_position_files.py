"""Reading tagged sentences and folders of masks."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from lightning_noisy.app.datasets._position_kind import find_kind
from lightning_noisy.app.datasets._source import labelled_rows
from lightning_noisy.app.formats import Request
from lightning_noisy.data import PositionDataModule
from lightning_noisy.networks import Tagger

WORDS = [["#", "Ada", "King", "saw", '"', "Paris", f"{i}"] if i % 2 else ["Rome", "Oslo", "#tag"] for i in range(12)]
TAGS = [["O", "B-PER", "I-PER", "O", "O", "B-LOC", "O"] if i % 2 else ["B-LOC", "B-LOC", "O"] for i in range(12)]
IOB1 = [["O", "I-PER", "I-PER", "O", "O", "I-LOC", "O"] if i % 2 else ["I-LOC", "B-LOC", "O"] for i in range(12)]
BIOES = [["O", "B-PER", "E-PER", "O", "O", "S-LOC", "O"] if i % 2 else ["S-LOC", "S-LOC", "O"] for i in range(12)]
HEADER = "index,id,given_label,decision,label,queue\n"


def conll(line="{word}\t{tag}", tags=TAGS, before=""):
    sentences = (enumerate(zip(*own, strict=True), 1) for own in zip(WORDS, tags, strict=True))
    return "\n\n".join(before + "\n".join(line.format(n=n, word=w, tag=t) for n, (w, t) in own) for own in sentences)


def json_lines(record=lambda i: {"tokens": WORDS[i], "tags": TAGS[i]}):
    return "".join(json.dumps(record(i)) + "\n" for i in range(12))


def read(name, content=None, **options):
    if content is not None:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = PositionDataModule(name, **options)
    assert data.description
    return data


def spelled(data, labels=None):
    names = data.class_names + data.source.unseen_names
    return [[names[c] for c in tags.tolist()] for tags in labels or data.given_labels]


def rows_of(chosen):
    return set(chosen.nonzero()[:, 0].tolist())


def reviewed(data):
    """The rows that are verified, that have checked labels, and that are left out."""
    review = data.source.review
    left_out = review.corrected & ~data.source.train.labelled
    return rows_of(review.verified), rows_of(labelled_rows(review.truth)), rows_of(left_out)


SAVED = {
    "tabs.tsv": conll(),
    "spaces.txt": conll("{word}  {tag} ") + "\n\n\n",
    "eng.train": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}", IOB1),
    "windows.bio": "\ufeff" + conll(tags=BIOES).replace("\n", "\r\n"),
    "zipped.conll.gz": gzip.compress(conll().encode()),
    "comments.iob": conll("{word} {tag}", before="# newdoc\n# text = a b\n"),
    "numbered.conllu": conll("{n}\t{word}\t_\tX\t{tag}\t_", before="# sent_id = 1\n"),
    "tag_first.txt": conll("{tag}\t{word}"),
    "spreadsheet.tsv": conll().replace('"', '""""').replace("\n\n", "\n\t\n"),
    "header.tsv": "token\ttag\n" + conll(),
    "plain.jsonl": json_lines(),
    "other_names.jsonl.gz": gzip.compress(json_lines(lambda i: {"words": WORDS[i], "ner_tags": BIOES[i]}).encode()),
    "array.json": json.dumps([{"tokens": w, "labels": t} for w, t in zip(WORDS, TAGS, strict=True)], indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_sentences_are_read_however_they_were_saved(name):
    data = read(name, SAVED[name])
    assert (data.source.train.inputs, spelled(data)) == (WORDS, TAGS)
    assert ("Rewrote" in data.description) == name.startswith(("eng", "windows", "other"))


def test_fields_are_dotted_and_test_sentences_need_only_true_tags():
    def record(i):
        noisy = {"noisy": {"rules": ["O"] * len(WORDS[i]) if i == 1 else TAGS[i]}}
        truth = ["B-NEW", *TAGS[i][1:]] if i == 0 else TAGS[i]
        return {"id": f"s{i}", "split": "train" if i else "test", "tokens": WORDS[i], "gold": truth} | (
            noisy if i else {}
        )

    data = read("a.jsonl", json_lines(record), label="noisy.rules", true_label="gold")
    assert (data.source.index.tolist(), data.source.ids[0]) == (list(range(1, 12)), "s1")
    assert (spelled(data)[0], spelled(data, data.source.test.labels)[0][0]) == (["O"] * 7, "B-NEW")
    assert next(iter(data.test_dataloader()))[1][0, 0] == -100
    with pytest.raises(ValueError, match=r"--label with one of: tokens, gold, noisy\.rules"):
        read("a.jsonl")


def test_numbers_take_their_names_from_a_file():
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    data = read("a.jsonl", json_lines(lambda i: {"tokens": WORDS[i], "ner_tags": list(map(names.index, TAGS[i]))}))
    assert (data.class_names, data.metric) == (["0", "1", "2", "3"], "accuracy")
    Path("classes.txt").write_text("\n".join(names))
    assert spelled(read("a.jsonl")) == TAGS


def test_a_folder_has_a_file_for_each_split_and_checked_tags_only_in_training():
    read("ner/dev.txt", conll())
    read("ner/eng.testb", conll())
    read(
        "ner/train.txt",
        conll().replace("\tB-LOC\n", "\tB-LOC\tO\n", 2).replace("\tO\n\n", "\tO\tO\n\n", 1),
        verified="3",
    )
    data = read("ner", verified="3")
    source = data.source
    assert [len(rows.labels) for rows in (source.train, source.validation, source.test)] == [12, 12, 12]
    assert (data.split.held_out.tolist(), reviewed(data)[0], source.review.truth[0].tolist()) == ([], {0}, [0, 0, 0])


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.conll", conll() + "\n\nBo", {}, "line 73: 'Bo' has 1 columns"),
        ("a.conll", conll() + "\n\nBo\tB-", {}, "the tag 'B-'"),
        ("a.conll", conll("{word} {tag}").replace("Rome", "New York", 1), {}, "separate all columns by tabs"),
        ("a.conll", conll().replace("\n\n", "\n"), {}, "an empty line ends each"),
        ("a.conll", conll(), {"label": "3"}, "from 1 to 2"),
        ("a.conll", conll(), {"image_size": 32}, "--image-size does not apply"),
        ("a.conll", conll(), {"background": "none"}, "not a class"),
        ("a.jsonl", json_lines()[:-9], {}, "line 12.*truncated"),
        ("a.jsonl", json_lines().replace('"Rome", ', "", 1), {}, "line 1: 2 words, and 3"),
    ],
    ids=range(9),
)
def test_bad_sentences_are_refused(name, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(name, content, **options)


def test_tables_and_class_folders_stay_what_they_were():
    def kind(name, content, **options):
        Path(name).write_text(content)
        return find_kind(Path(name), Request(**options))

    assert kind("a.tsv", "text\tlabel\n" + "good\tB\n\nbad\tA\n" * 20).name is None
    assert kind("a.tsv", "word\tlabel\n" + conll(), label="label").name == "sentences"
    assert kind("a.jsonl", '{"text": "a", "label": 1}\n').name is None
    name, hint = kind("a.txt", conll().replace("\n\n", "\n"))
    assert name is None
    assert "end its name with .conll" in hint
    write_masks(pictures="train/no_mask/{}.png", masks="train/mask/{}.png")
    Path("set/train.json").write_text('{"files": ["00.png"]}')
    assert find_kind(Path("set"), Request()) == (None, "")
    write_masks(pictures="images/a{}.png", masks="labels/b{}.png", root="other")
    assert find_kind(Path("other"), Request()).name is None


def test_corrections_of_sentences():
    ids = read("a.conll", conll()).source.ids
    lines = [
        f"0,{ids[0]},B-LOC B-LOC O,change,I-PER I-PER O,spot check",
        f"2,{ids[2]},B-LOC B-LOC O,keep,B-LOC B-LOC O,suspects",
        f"4,{ids[4]},B-LOC B-LOC O,redraw,,spot check",
    ]
    Path("c.csv").write_text(HEADER + "\n".join(lines))
    data = read("a.conll", corrections=["c.csv"])
    review = data.source.review
    assert reviewed(data) == ({0}, {0, 2}, {4})
    assert (spelled(data)[0], spelled(data, [review.truth[0]])) == (TAGS[0], [["B-PER", "I-PER", "O"]])
    assert "too low" in data.description
    assert 4 not in torch.cat(list(data.split))
    mended = conll(tags=[["B-PER", "I-PER", "O"], *TAGS[1:]])
    assert spelled(read("mended.conll", mended, corrections=["c.csv"]))[0] == TAGS[0]
    for other in (conll().replace("Rome", "Bern"), conll(tags=[["O"] * 3, *TAGS[1:]])):
        with pytest.raises(ValueError, match="other data"):
            read("other.conll", other, corrections=["c.csv"])


def test_a_later_round_overrules_an_earlier_one_and_is_handed_on_against_the_first_tags():
    Path("1.csv").write_text(HEADER + "0,,B-LOC B-LOC O,change,O O O,spot check\n2,,B-LOC B-LOC O,drop,,suspects")
    Path("2.csv").write_text(HEADER + "0,,O O O,change,B-PER O O,suspects\n2,,B-LOC B-LOC O,keep,,suspects")
    data = read("a.conll", conll(), corrections=["1.csv", "2.csv"])
    assert reviewed(data) == (set(), {0, 2}, set())
    assert [line[2:] for line in data.source.review.lines.values()] == [
        ["B-LOC B-LOC O", "change", "B-PER O O", "suspects"],
        ["B-LOC B-LOC O", "keep", "B-LOC B-LOC O", "suspects"],
    ]
    with pytest.raises(ValueError, match="row 0 is 'B-LOC B-LOC O' in the data, not 'O O O'"):
        read("a.conll", corrections=["2.csv"])


def test_padding_does_not_change_a_taggers_logits():
    for buckets, words in ((50, torch.randint(1, 50, (1, 4, 5))), (0, torch.randn(1, 4, 5))):
        tagger = Tagger(5, 3, buckets).eval()
        assert torch.allclose(tagger(words), tagger(torch.cat([words, 0 * words], 1))[:, :4], atol=1e-6)


def truth(i=0, classes=3):
    mask = np.zeros((24, 32), np.uint8)
    mask[2 : 10 + i % 3, 3:12], mask[14:22, 16 + i % 4 : 28] = 1, classes - 1
    return mask


COLOURS = np.array([[0, 0, 0], [0, 128, 0], [255, 0, 0]], np.uint8)


def write_masks(draw=None, pictures="images/{}.png", masks="masks/{}.png", root="set", count=12):
    for i in range(count):
        mask = truth(i) if draw is None else draw(i)
        for name, content in ((pictures, COLOURS[truth(i)]), (masks, mask)):
            if name:
                (path := Path(root, name.format(f"{i:02}"))).parent.mkdir(parents=True, exist_ok=True)
                (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)


def with_palette(i, order=(0, 1, 2)):
    mask = Image.fromarray(np.argsort(order).astype(np.uint8)[truth(i)])
    mask.putpalette(COLOURS[list(order)].tobytes())
    return mask


def smoothed(mask):
    return Image.fromarray(mask).filter(ImageFilter.GaussianBlur(0.6))


@pytest.mark.parametrize(
    ("pictures", "masks"),
    [
        ("images/{}.jpg", "labels/{}_mask.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("train/images/{}.png", "train/annotations/{}.PNG"),
        ("images/train/town/image_{}.png", "masks/train/town/mask_{}.tif"),
    ],
)
def test_pictures_find_their_masks(pictures, masks):
    write_masks(None, pictures, masks)
    assert [own.tolist() for own in read("set").source.train.labels] == [truth(i).tolist() for i in range(12)]


@pytest.mark.parametrize(
    ("draw", "names"),
    [
        (with_palette, ["0", "1", "2"]),
        (lambda i: with_palette(i, (2, 0, 1) if i % 2 else (0, 1, 2)), ["#000000", "#008000", "#ff0000"]),
        (lambda i: COLOURS[truth(i)], ["#000000", "#008000", "#ff0000"]),
        (lambda i: truth(i).astype(np.uint16) * 300, ["0", "300", "600"]),
        (lambda i: np.uint8([0, 128, 255])[truth(i)], ["0", "128", "255"]),
        (lambda i: truth(i, 2) * 255, ["0", "255"]),
        (lambda i: truth(i, 2) > 0, ["0", "255"]),
        (lambda i: truth(i, 2)[..., None] * np.uint8([0, 0, 0, 255]), ["0", "255"]),
    ],
)
def test_masks_are_read_however_they_were_saved(draw, names):
    write_masks(draw)
    data = read("set")
    assert data.class_names == names
    assert [own.tolist() for own in data.source.train.labels] == [truth(i, len(names)).tolist() for i in range(12)]


@pytest.mark.parametrize("lines", ["sky\nroad sign\ncar\n", "# mine\n2 car\n0 sky\n1 road sign\n255 void"])
def test_classes_have_names_and_255_is_no_label(lines):
    write_masks(lambda i: np.where(np.arange(32) == 0, 255, truth(i)).astype(np.uint8))
    Path("set/classes.txt").write_text(lines)
    data = read("set")
    assert (data.class_names, data.source.train.labels[0][0, 0], data.background) == (
        ["sky", "road sign", "car"],
        -100,
        0,
    )


@pytest.mark.parametrize(("masks", "save"), [("masks/{}.jpg", Image.fromarray), ("masks/{}.png", smoothed)])
def test_blended_masks_do_not_become_false_classes(masks, save):
    write_masks(lambda i: save(truth(i, 2) * 255), masks=masks)
    data = read("set")
    assert (data.source.train.labels[0].tolist(), "divided at 128" in data.description) == (truth(0, 2).tolist(), True)
    write_masks(lambda i: save(COLOURS[truth(i)]), masks=masks)
    with pytest.raises(ValueError, match="cannot all be classes"):
        read("set")
    Path("set/classes.txt").write_text("0 0 0 sky\n#008000 tree\n255,0,0 car")
    assert (read("set").source.train.labels[0].numpy() == truth()).mean() > 0.95


def test_missing_and_unfit_masks_are_named():
    write_masks()
    Path("set/masks/03.png").unlink()
    assert "1 pictures that have no mask: 03.png" in read("set").description
    Image.fromarray(truth()[:20]).save("set/masks/04.png")
    with pytest.raises(ValueError, match=r"04\.png is 32x20, and its picture 32x24"):
        read("set")
    write_masks(lambda i: truth(i, 2) * (255 if i else 1))
    with pytest.raises(ValueError, match="Say what 255 means"):
        read("set")
    write_masks(masks="labels/{}.png")
    with pytest.raises(ValueError, match="--label DIR"):
        read("set")
    assert read("set", label="labels").class_names == ["0", "1", "2"]


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_a_turned_picture_and_a_larger_one_stay_under_their_masks(drawn_upright):
    write_masks()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOURS[truth()])).save("set/images/00.png", exif=exif)
    Image.fromarray(truth() if drawn_upright else np.rot90(truth())).save("set/masks/00.png")
    for name in ("images", "masks"):
        Image.open(f"set/{name}/01.png").resize((96, 72), Image.Resampling.NEAREST).save(f"set/{name}/01.png")
    for pictures, labels in read("set").train_dataloader():
        assert ((pictures[:, 0] > 0) == (labels == 2)).all()
    assert next(iter(read("set", image_size=16).val_dataloader()))[1].shape == (1, 12, 16)


def test_a_spot_check_of_pictures_is_not_verified():
    write_masks()
    Path("c.csv").write_text(HEADER + "0,images/00.png,,keep,,spot check\n1,images/01.png,,redraw,,spot check\n")
    assert reviewed(read("set", corrections=["c.csv"])) == (set(), {0}, {1})
    write_masks(lambda i: truth(i + 1), None, "{}.png", "checked", 2)
    data = read("set", corrections=["c.csv"], verified="checked")
    assert reviewed(data) == ({0, 1}, {0, 1}, set())
    assert (data.given_labels[1].tolist(), data.source.train.labels[1].tolist()) == (
        truth(1).tolist(),
        truth(2).tolist(),
    )
