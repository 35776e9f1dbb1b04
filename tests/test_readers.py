import gzip
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_noisy.app.formats import read_table, read_text
from lightning_noisy.data import FileDataModule, read_inputs

NAMES = ["NA", "café", "dog"]
TABLE = "path,label,split\n" + "".join(
    f"img/{i}.png,{NAMES[i % 3]},{'test' if i > 14 else 'train'}\n" for i in range(18)
)


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    (tmp_path / "img").mkdir()
    for i in range(18):
        Image.new("RGB", (8, 8), (i, i, i)).convert(["RGB", "L", "RGBA"][i % 3]).save(tmp_path / f"img/{i}.png")


def read(content, name="labels.csv", **options):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return FileDataModule(name, **options).source


def read_npz(options=None, **changes):
    arrays = {"x_train": np.arange(40.0).reshape(20, 2), "y_train": np.arange(20) % 2} | changes
    np.savez("data.npz", **{name: value for name, value in arrays.items() if value is not None})
    return FileDataModule("data.npz", **(options or {})).source


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        ("\ufeff" + TABLE).encode("utf-16-be"),
        TABLE.replace("\n", "\r\n").encode("cp1252"),
        TABLE.replace("\n", "\r"),
        TABLE.rstrip(),
        gzip.compress(TABLE.encode(), mtime=0),
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        "My labels,,\n\n" + TABLE.replace("\n", "\n,,\n"),
        TABLE.replace("\n", ",\n"),
        TABLE.replace("/", "\\"),
        TABLE.replace("label", " Label").replace("2.png,dog", "2.png, Dog ", 1),
    ],
    ids=range(15),
)
def test_tables_as_people_save_them(content):
    source = read(content)
    assert dict(zip(source.train.inputs[:, 0, 0, 0].tolist(), source.train.labels.tolist(), strict=True)) == {
        i: source.class_names.index(NAMES[i % 3]) for i in range(15)
    }
    assert source.class_names == ["café", "dog", "NA"]
    assert len(source.test.labels) == 3


def test_no_header_numbers_that_skip_and_empty_labels():
    source = read("".join(f"img/{i}.png {['10', '2', '2.0'][i % 3]}\n" for i in range(12)), "list.txt")
    assert (source.class_names, source.train.labels[:3].tolist()) == (["2", "10"], [1, 0, 0])
    assert read(TABLE.replace("0.png,NA", "0.png,", 1)).train.labels[0] == -100


def test_true_labels_score_and_never_define_a_class():
    rows = "".join(f"img/{i}.png,{'ab'[i % 2]},{'abc'[i % 3]},{'test' if i > 14 else 'train'}\n" for i in range(18))
    source = read("file,tag,truth,split\n" + rows, true_label="truth")
    assert source.class_names == ["a", "b"]
    assert source.test.labels.tolist() == source.true_labels[:3].tolist() == [0, 1, -1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "empty"),
        ("path,label\n", {}, "no rows"),
        (TABLE[:-8], {}, "line 19.*truncated"),
        (TABLE[:-16], {}, "line 19.*truncated"),
        (TABLE + '"img/1', {}, "truncated"),
        (gzip.compress(TABLE.encode(), mtime=0)[:-20], {}, "truncated"),
        (b"PK\x03\x04", {}, "Save it as CSV"),
        (TABLE.replace("3.png,NA", "3.png,a,b", 1), {}, "line 5: 4 cells"),
        (TABLE.replace("label,split", "a,b").replace("train", "x"), {}, "--label with one of: a, b"),
        (TABLE, {"label": "lable"}, "no column 'lable'.*label"),
        (TABLE.replace("test", "holdout"), {}, "line 17.*'holdout'"),
        (TABLE.replace("img/1.", "x/1.").replace("img/2.", "x/2."), {}, "(?s)2 of 18 pictures.*x/1.png.*x/2.png"),
        ("path,id\n" + "".join(f"img/{i}.png,{i}\n" for i in range(18)), {}, "Cannot tell which column"),
        ("".join(f"img/{i}.png,{i % 3 if i else '#N/A'}\n" for i in range(18)), {}, "except for '#N/A'"),
        ("code,label\n" + "".join(f"x{i},{i % 2}\n" for i in range(18)), {}, r"code \(ids\).*--input"),
    ],
    ids=range(15),
)
def test_bad_tables_name_the_cause(content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_npz_labels_of_every_usual_kind():
    for labels, names in [
        ([1, 5], ["1", "5"]),
        ([-1, 1], ["-1", "1"]),
        ([0.0, 1.0], ["0", "1"]),
        (["a", "b"], ["a", "b"]),
    ]:
        source = read_npz(y_train=np.array(labels * 10))
        assert (source.class_names, source.train.labels[:2].tolist()) == (names, [0, 1])
    assert read_npz(x_train=np.zeros((20, 6, 7, 3), np.uint8)).train.inputs.shape == (20, 3, 6, 7)


def test_a_limit_takes_the_first_rows_unless_that_loses_a_class():
    assert read_npz({"limit": 10}).index.tolist() == list(range(10))
    assert read_npz({"limit": 10}, y_train=np.arange(20) // 10).index.tolist() == list(range(0, 20, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": None, "y": np.zeros(20)}, "no array 'y_train'.*x_train, y"),
        ({"y_train": np.arange(19) % 2}, "one label for each of 20"),
        ({"y_train": np.arange(20) / 7}, "whole numbers"),
        ({"y_train": np.arange(20) % 3 - 2}, "contain -2"),
        ({"y_train": np.arange(20) % 3, "class_names": np.array(["a", "b"])}, "contain 2"),
        ({"y_train": np.zeros(20, int)}, "only the class '0'"),
        ({"y_train": np.array([{}] * 20)}, "Python objects"),
        ({"x_train": np.full((20, 2), np.nan)}, "NaN"),
        ({"x_test": np.zeros((3, 5)), "y_test": np.zeros(3)}, "rows must match"),
    ],
)
def test_bad_archives_name_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        read_npz(**changes)


def test_a_truncated_archive(tmp_path):
    read_npz()
    with pytest.raises(ValueError, match="truncated"):
        read((tmp_path / "data.npz").read_bytes()[:300], "cut.npz")


def test_inputs_are_standardised_and_a_tenth_is_held_out():
    np.savez("data.npz", x_train=np.c_[np.arange(50.0), np.full(50, 0.1)], y_train=np.arange(50) % 2)
    data = FileDataModule("data.npz")
    train, held = (torch.cat([x for x, _ in batches]) for batches in (data.train_dataloader(), data.val_dataloader()))
    both = torch.cat([train, held])
    assert (len(held), len(both[:, 0].unique())) == (5, 50)
    assert both.mean(0).abs().max() < 1e-5
    assert both.std(0, correction=0).tolist() == pytest.approx([1, 0])


WORDS = ["the", "café", "small", "big", "furry", "loud", "sings", "barks", "purrs", "flies", "sleeps"]
SENTENCES = [" ".join(WORDS[(i * j + i) % 11] for j in range(4)) + f" n{i:02}" for i in range(30)]
TEXTS = "id,text,label\n" + "".join(f"{i:03},{text},{NAMES[i % 3]}\n" for i, text in enumerate(SENTENCES))
PRICES = [round(137.25 * (i * 7 % 30) - 600, 2) for i in range(30)]
CITIES = ["Köln", "New York", "None"]


def numbers(write=str, separator=",", header="price,city,species"):
    rows = [header.split(","), *([write(x), CITIES[i // 10], NAMES[i % 3]] for i, x in enumerate(PRICES))]
    return "".join(separator.join(row) + "\n" for row in rows)


def same(a, b):
    return torch.allclose(a.train.inputs, b.train.inputs) and torch.equal(a.train.labels, b.train.labels)


@pytest.mark.parametrize(
    "content",
    [
        TEXTS.encode("utf-16"),
        TEXTS.encode("cp1252"),
        TEXTS.partition("\n")[2],
        "Export of 3 May\nRows,30\n\n" + TEXTS + "Total,,\n",
        "Keys,Data,Data\n" + TEXTS.replace("id,text,label", "Nr,Satz,Tier"),
        f"```csv\n{TEXTS}```\n",
        TEXTS.replace(SENTENCES[1], '"' + SENTENCES[1].replace(" ", ",\r\n") + '"'),
        TEXTS.replace(",", "\t").replace(SENTENCES[1], '"' + SENTENCES[1]).replace(SENTENCES[4], SENTENCES[4] + '"'),
        TEXTS.replace("é", "e\u0301").replace("dog", "Dog.", 1),
        TEXTS.replace("\n", ",remark\n", 1).replace("dog\n", "dog,seen twice\n"),
    ],
    ids=range(10),
)
def test_texts_as_people_save_them(content):
    source = read(content)
    assert same(source, read(TEXTS))
    assert source.ids[7] == "007"
    assert source.show(2) == SENTENCES[2]


def continental(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    "content",
    [
        numbers(continental, ";"),
        numbers(continental, ";").partition("\n")[2].replace(".", "\xa0"),
        numbers(lambda x: f'"{x:,.2f}"'),
        numbers(lambda x: f"${x}" if x >= 0 else f"(${-x})"),
        numbers(lambda x: f"{x:e} kg".replace("-", "−", x < 0)),
        numbers().replace("\n", "\nEUR,,\n", 1),
        numbers().replace("\n", "\n-,-,-\n", 1),
    ],
    ids=range(7),
)
def test_numbers_as_people_write_them(content):
    source = read(content, label="species" if "species" in content else "column3")
    assert source.train.inputs[:, 0].tolist() == PRICES
    assert source.train.inputs[:, 1:].argmax(1).tolist() == [i // 10 for i in range(30)]


def test_a_missing_number_is_filled_and_marked():
    source = read(numbers(header="price,city,label").replace("-600.0", "n/a"))
    assert source.train.inputs[:2, :2].tolist() == [[np.median(PRICES[1:]), 1], [PRICES[1], 0]]
    assert any("missing in price" in note for note in source.notes)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (numbers(), {}, "--label with one of: city, species"),
        (numbers().replace("360.75", "about 3"), {"label": "species"}, "line 3: 'about 3' in column price"),
        (numbers().replace("360.75", "inf"), {"label": "species"}, "line 3: 'inf'"),
        (numbers(), {"label": "species", "inputs": ["species"]}, "cannot be an input"),
        (numbers(), {"label": "price"}, "does not look like classes"),
        (numbers(), {"label": "species", "encoder": "any"}, "reads texts or pictures"),
        (TEXTS.replace("café", "кофе").encode("cp1251"), {"encoding": "UTF-8"}, "--encoding, such as.*cp1251"),
        (TEXTS.encode() + b"99,caf\xe9,dog\n", {"encoding": "UTF-8"}, "line 32: not valid UTF-8"),
        (TEXTS, {"encoding": "klingon"}, "klingon is not known"),
        (TEXTS + f"99,{'x' * 1_000_001},dog\n", {}, "line 32: a cell is longer than 1,000,000"),
        ("x,label\n" + "".join(f"0.{i},c{i // 2}\n" for i in range(40_002)), {}, "limit is 20,000"),
        ('{"text": "a", "label": 1}\n{"text": "b", "la', {}, "line 2.*truncated"),
        (TEXTS + "".join(f"9{i},so it is,{'dog' if i else 'NA;dog'}\n" for i in range(30)), {}, "--label-separator"),
    ],
    ids=range(13),
)
def test_bad_texts_and_numbers_name_the_cause(content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_another_encoding_can_be_named():
    russian = TEXTS.replace("café", "кофе")
    assert same(read(russian.encode("cp1251"), encoding="cp1251"), read(russian))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("content", [TABLE, TEXTS.replace("café", "кофе")], ids=["pictures", "texts"])
def test_utf16_with_no_byte_order_mark_must_be_named(content, encoding):
    with pytest.raises(ValueError, match=f"no byte-order mark, pass --encoding .*{encoding}"):
        read(content.encode(encoding))
    assert same(read(content.encode(encoding), encoding=encoding), read(content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "Größe", "informação", "12 °C", "£5", "„Spaß“ für", "<meta charset=cp1251> é"])
def test_ordinary_encodings_are_read_exactly_however_short(word, encoding):
    Path("one.csv").write_text(f"BMI,label\n1,{word}\n", encoding=encoding)
    table = read_table(Path("one.csv"))
    assert table.columns == {"BMI": ["1"], "label": [word]}
    assert any("Windows-1252" in note for note in table.notes) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXTS.replace("café", "猫が好き").encode("cp932"), "line 3: not valid UTF-8.*--encoding"),
        ((TEXTS + "99,café").encode()[:-1], "line 32: not valid UTF-8.*truncated"),
        (TEXTS.encode("utf-16")[:-1], "UTF-16, it is truncated"),
        (b"\xef\xbb\xbf" + TEXTS.encode("cp1252"), "line 3: not valid UTF-8.*mixes encodings"),
    ],
    ids=range(4),
)
def test_text_that_cannot_be_decoded_names_the_cause(content, message):
    with pytest.raises(ValueError, match=message):
        read(content, encoding="UTF-8")


@pytest.mark.parametrize(
    "content", [TEXTS.replace("café", "кофе").encode("cp1251"), TEXTS.encode() + b"99,caf\xe9,dog"]
)
def test_a_guess_of_windows_1252_is_reported_with_its_remedies(content):
    Path("one.csv").write_bytes(content)
    assert any(
        "Windows-1252" in note and "cp1251" in note and "damaged" in note for note in read_table(Path("one.csv")).notes
    )


def test_truncated_utf16_is_never_read_as_windows_1252():
    with pytest.raises(ValueError, match="UTF-16, it is truncated"):
        read(TEXTS.encode("utf-16")[:-1])
    with pytest.raises(ValueError, match="not valid utf-16.*truncated"):
        read(TEXTS.encode("utf-16")[:-1], encoding="utf-16")


@pytest.mark.parametrize("text", ["£", "×", "1е*", "\u200fé", "½ × ÷ §§§ ±±"])
def test_unusual_utf8_is_not_taken_for_windows_1252(text):
    Path("one.txt").write_bytes(text.encode())
    assert read_text(Path("one.txt")) == (text, [])


def test_a_damaged_file_that_is_marked_as_utf8_is_refused_at_its_line():
    Path("one.txt").write_bytes("café\n".encode("utf-8-sig") + "thé\n".encode("cp1252"))
    with pytest.raises(ValueError, match="line 2: not valid UTF-8"):
        read_text(Path("one.txt"))


def test_a_byte_order_mark_wins_over_the_encoding_named_for_other_files():
    Path("one.txt").write_bytes("кофе".encode("utf-8-sig"))
    assert read_text(Path("one.txt"), "cp1251") == ("кофе", [])


def test_a_folder_names_the_texts_whose_encoding_was_guessed():
    for i, sentence in enumerate(SENTENCES):
        Path("mail", NAMES[i % 3]).mkdir(parents=True, exist_ok=True)
        Path("mail", NAMES[i % 3], f"{i}.txt").write_text(f"{sentence} é", encoding="utf-8" if i else "cp1252")
    assert any(re.match("NA/0.txt: .*Windows-1252", note) for note in FileDataModule("mail").source.notes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_text_is_read_with_no_warning(encoding, caplog):
    Path("empty.txt").write_bytes("".encode(encoding))
    assert read_text(Path("empty.txt")) == ("", [])
    assert not caplog.records


@pytest.mark.parametrize("cell", ["a|b|c", "a;b", "it's a 'big' dog"])
def test_punctuation_in_every_row_is_not_the_separator(cell):
    Path("two.csv").write_text("path,tags\n" + "".join(f"img/{i}.png,{cell}\n" for i in range(12)))
    assert read_table(Path("two.csv")).columns["tags"] == [cell] * 12


def test_ids_and_other_labels_are_never_inputs_by_accident():
    random = np.random.default_rng(0)
    truth = random.integers(4, size=200)
    names = np.array(["ant", "bee", "cow", "doe"])
    given = np.where(random.random(200) < 0.3, random.integers(4, size=200), truth)
    kept = {
        "size": truth + random.random(200),
        "age": random.integers(18, 90, 200),
        "coin": random.integers(2, size=200),
    }
    left = {
        "": np.arange(200),
        "customerId": random.integers(50, size=200),
        "serial": random.permutation(200) + 5000,
        "barcode": [f"{i * 7919:08}" for i in random.permutation(200)],
        "token": [f"{i:x}q" for i in random.integers(1 << 40, size=200)],
        "when": [f"2024-01-{i % 28 + 1:02}" for i in range(200)],
        "second_opinion": names[truth],
        "code": given * 10,
        "gold": truth,
        "label_confidence": random.random(200),
    }
    columns = left | kept | {"label": names[given]}
    table = "\n".join([",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values(), strict=True))])

    def used(**options):
        return {entry["column"] for entry in read(table, **options).features["numbers"]}

    source = read(table)
    assert source.train.inputs.shape[1] == 3
    assert all(name in source.notes[1] for name in left)
    assert used() == set(kept)
    assert used(ignore=["age,coin"]) == {"size"}
    assert used(inputs=["serial", "size"]) == {"serial", "size"}


@pytest.mark.parametrize("cell", ["{};{}", "{} | {}", '"{}, {}"', "\"['{}', '{}']\""])
def test_several_labels_in_a_cell(cell):
    cells = [cell.format(NAMES[i % 3], NAMES[(i + 1) % 3]) if i else "" for i in range(30)]
    source = read("text,tags\n" + "".join(f"{a},{b}\n" for a, b in zip(SENTENCES, cells, strict=True)))
    assert source.class_names == ["café", "dog", "NA"]
    assert source.train.labels[:3].tolist() == [[-100] * 3, [1, 1, 0], [0, 1, 1]]


def test_a_class_may_have_a_comma_in_its_name():
    assert read(TEXTS.replace("dog", '"food, drink"')).class_names == ["café", "food, drink", "NA"]


@pytest.mark.parametrize(
    "words", [["猫が好き", "犬と散歩"], ["แมวนอน", "หมาวิ่ง"], ["किताब", "कुतुब"], ["قطة", "كلب"], "😀😡"]
)
def test_text_in_any_script_tells_classes_apart(words):
    source = read("text,label\n" + "".join(f"{words[i % 2]}{chr(0x4E00 + i)},{i % 2}\n" for i in range(30)))
    similarity = source.train.inputs @ source.train.inputs[0]
    assert similarity[::2].min() > 0.9
    assert similarity[1::2].max() < 0.5


@pytest.mark.slow
def test_a_large_vocabulary_is_projected_and_read_the_same_way_later():
    random = np.random.default_rng(0)
    rows = (f"{' '.join(f'w{w}' for w in random.integers(400, size=20) + 400 * (i % 2))},{i % 2}\n" for i in range(300))
    Path("texts.csv").write_text("text,label\n" + "".join(rows))
    data = FileDataModule("texts.csv")
    torch.save(data.preprocessing, "saved.pt")
    inputs = read_inputs("texts.csv", torch.load("saved.pt", weights_only=True))
    assert inputs.shape == (300, 512)
    assert torch.equal(inputs, torch.cat([x for x, _ in data.predict_dataloader()]))
    assert (inputs[200:] @ inputs[:200:2].mean(0) > 0).tolist() == [True, False] * 50


@pytest.mark.parametrize("path", ["img/{}", "{}", "{}.png", "IMG\\{}.PNG", "C:\\data\\img\\{}.png", "/gone/img/{}.png"])
def test_paths_as_people_write_them(path):
    content = re.sub(r"img/(\d+).png", lambda match: path.format(match[1]), TABLE)
    assert same(read(content.replace("path", "id")), read(TABLE))


def test_pictures_are_upright_opaque_and_of_limited_size(monkeypatch):
    sideways, exif = Image.new("RGB", (8, 8)), Image.Exif()
    sideways.paste("white", (0, 0, 4, 8))
    exif[0x0112] = 6
    sideways.save("img/0.png", exif=exif)
    Image.new("RGBA", (8, 8)).save("img/1.png")
    Image.new("I;16", (8, 8), 1 << 15).save("img/2.png")
    pixels = read(TABLE).train.inputs
    assert pixels[0, 0, :, 0].tolist() == [255] * 4 + [0] * 4
    assert (pixels[1].min(), pixels[2].max()) == (255, 128)
    monkeypatch.setattr("lightning_noisy.app.formats._pictures.MAX_PIXELS", 100)
    Image.new("RGB", (11, 11)).save("img/3.png")
    Path("img/4.png").write_text("<html>")
    Path("img/5.png").unlink()
    with pytest.raises(ValueError, match=r"(?s)3 of 18.*3.png: over.*4.png: unreadable.*5.png: missing"):
        read(TABLE)


@pytest.mark.parametrize("splits", [False, True])
def test_class_folders(splits):
    for i in range(18):
        folder = Path("pets", ("test" if i > 14 else "Train") * splits, ["cat", "dog", "Dog "][i % 3])
        folder.mkdir(parents=True, exist_ok=True)
        Path(f"img/{i}.png").rename(folder / (f"{i}.png" if i else "no extension"))
        for clutter in (".DS_Store", "Thumbs.db", "._1.png"):
            (folder / clutter).write_text("x")
    source = FileDataModule("pets").source
    assert [name.lower() for name in source.class_names] == ["cat", "dog"]
    assert source.train.labels.tolist() == [int(i % 3 > 0) for i in source.train.inputs[:, 0, 0, 0]]
    assert len(source.train.labels) == 18 - 3 * splits
    assert any("Merged" in note for note in source.notes)


def test_folders_of_texts_and_a_folder_that_is_not_of_classes():
    read(TABLE)
    with pytest.raises(ValueError, match="has only img. If the labels are in labels.csv"):
        FileDataModule(".").class_names  # noqa: B018
    for i, sentence in enumerate(SENTENCES):
        Path("mail", NAMES[i % 3]).mkdir(parents=True, exist_ok=True)
        Path("mail", NAMES[i % 3], f"{i:02}.txt").write_text(sentence, encoding="utf-8")
    source = FileDataModule("mail").source
    assert (source.ids[1], source.show(1)) == ("NA/03.txt", SENTENCES[3])


def test_npz_matrices_are_one_hot_or_several_labels():
    assert read_npz(y_train=np.eye(2)[np.arange(20) % 2]).train.labels[:2].tolist() == [0, 1]
    assert read_npz(y_train=np.array([[1, 1], [np.nan, 0]] * 10)).train.labels[:2].tolist() == [[1, 1], [-100, 0]]


def test_a_one_hot_row_with_no_1_has_no_label():
    labels, checked = np.eye(2)[np.arange(20) % 2], np.full((20, 2), np.nan)
    labels[3], checked[0] = np.nan, [0, 1]
    source = read_npz({"true_label": "y_true"}, y_train=labels, y_true=checked)
    assert (source.train.labels[:4].tolist(), source.true_labels[:2].tolist()) == ([0, 1, 0, -100], [1, -100])
    with pytest.raises(ValueError, match="Row 0 of y_true has several 1s"):
        read_npz({"true_label": "y_true"}, y_train=labels, y_true=np.ones((20, 2)))


@pytest.mark.parametrize(("other", "tested"), [("eval", 3), ("unlabeled", 0), ("holdout", None)])
def test_splits_are_not_taken_for_classes_in_silence(other, tested):
    for i in range(18):
        (folder := Path("pets", other if i > 14 else "train", ["cat", "St. Bernard"][i % 2])).mkdir(0o777, True, True)
        Path(f"img/{i}.png").rename(folder / (f"{i}.png" if i > 1 else str(i)))
    source = FileDataModule("pets").source
    if tested is None:
        assert any("If they are splits" in note for note in source.notes)
    else:
        assert (source.class_names, len(source.train.labels)) == (["cat", "St. Bernard"], 15)
        assert (len(source.test.labels) if source.test else 0) == tested


def test_true_tags_that_training_lacks_are_named():
    def table(truths):
        return "x,label,truth\n" + "".join(f"{i / 7},{['a', 'b', 'a;b'][i % 3]},{truths[i % 2]}\n" for i in range(30))

    assert any("left out a|b" in note for note in read(table(["a", "a|b"]), true_label="truth").notes)
    with pytest.raises(ValueError, match="none of which is among the training classes"):
        read(table(["b|a", "a|b"]), true_label="truth")


def test_an_uncertain_mark_in_a_class_column_is_counted():
    rows = "".join(f"{i / 7},{i % 2},{-1 if i < 2 else i % 3 > 0:d}\n" for i in range(30))
    assert any("-1 for 0 in 2 rows" in note for note in read("x,a,b\n" + rows, label="a,b").notes)


def test_a_few_blanks_among_numbered_positives():
    rows = "".join(f"{i / 7},{i % 2 if i else ''}\n" for i in range(30))
    assert read("x,label\n" + rows, positive="1").train.labels[:3].tolist() == [0, 1, 0]


def test_positive_and_unlabelled_rows():
    source = read(TEXTS.replace(",NA", ",").replace(",café\n", ",\n"), positive="dog")
    assert (source.class_names, source.train.labels[:3].tolist()) == (["not dog", "dog"], [0, 0, 1])


@pytest.mark.parametrize("name", ["lines.txt", "other.csv", "same.csv"])
def test_new_texts_as_lines_or_under_any_heading(name):
    read(TEXTS)
    lines = "".join(sentence.replace(" ", ", ", 1) + "\n" for sentence in SENTENCES)
    contents = {"lines.txt": lines, "other.csv": TEXTS.replace("text", "Satz"), "same.csv": "Text\n" + lines}
    Path(name).write_text(contents[name], encoding="utf-8")
    data = FileDataModule("labels.csv")
    assert torch.equal(read_inputs(name, data.preprocessing), next(iter(data.predict_dataloader()))[0])


def test_a_batch_is_fetched_whole(monkeypatch):
    read(TEXTS)
    loader = FileDataModule("labels.csv").train_dataloader()
    monkeypatch.delattr(type(loader.dataset), "__getitem__")
    assert [len(labels) for _, labels in loader] == [27]
