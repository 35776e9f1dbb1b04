"""CVAT's exports of tags: its own XML, Datumaro's JSON, and ImageNet's lists. ImageNet's folders are class folders."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from lightning_noisy._spelling import SPLITS, class_key
from lightning_noisy.app.exports._export import Answer, Export, choose, regions
from lightning_noisy.app.formats import Request, Table, listed, read_lines, read_text

_SHAPES = {"box": "boxes", "bbox": "boxes", "polygon": "polygons", "mask": "masks", "track": "tracks"}
#: A picture's name, its subset, and its answers to each question.
_Picture = tuple[str, str, dict[str, list[str]]]


def from_cvat(path: Path, request: Request) -> Export | None:
    """``path`` is the unzipped folder, or a file in it."""
    if not path.is_dir():
        if path.suffix.lower() == ".xml":
            return _of_xml(path, request)
        if path.suffix == ".json" and path.parent.name == "annotations":
            return _of_datumaro(path.parent.parent, [path], request)
        # Any dataset in ImageNet's style has a train.txt, which is a table as it stands.
        is_list = (
            path.suffix == ".txt" and path.stem not in ("synsets", *SPLITS) and (path.parent / "synsets.txt").exists()
        )
        return _of_lists(path.parent, [path], request) if is_list else None
    if (path / "annotations.xml").exists():
        return _of_xml(path / "annotations.xml", request)
    if (path / "synsets.txt").exists():
        return _of_lists(path, [file for file in sorted(path.glob("*.txt")) if file.name != "synsets.txt"], request)
    return _of_datumaro(path, sorted(path.glob("annotations/*.json")), request)


def _of_xml(path: Path, request: Request) -> Export:
    try:
        root = ElementTree.fromstring(read_text(path, request.encoding)[0].lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"{path} is not whole XML: {error}. If it is truncated, export it again.") from None
    if root.tag != "annotations":
        raise ValueError(f"{path} is XML, but not CVAT's. Export it as 'CVAT for images', or save it as a table.")
    pictures: list[_Picture] = []
    for image in root.iterfind("image"):
        answers = defaultdict(list)
        for tag in image.iterfind("tag"):
            answers["label"].append(tag.get("label", ""))
            for attribute in tag.iterfind("attribute"):
                answers[attribute.get("name", "")].append(attribute.text or "")
        pictures.append((image.get("name", ""), image.get("subset", ""), answers))
    shapes = [node.tag for node in (*root.iterfind("image/*"), *root.iterfind("track")) if node.tag != "tag"]
    return _export(path, pictures, shapes, request)


def _of_datumaro(root: Path, files: list[Path], request: Request) -> Export | None:
    pictures: list[_Picture] = []
    shapes: list[str] = []
    for path in files:
        try:
            whole = json.loads(read_text(path, request.encoding)[0])
            if "images" in whole and "annotations" in whole:
                return Export("in COCO's format", Table(path, {}, []), [], problem=regions(["boxes or polygons"]))
            names = [label["name"] for label in whole["categories"]["label"]["labels"]]
            for item in whole["items"]:
                tags = [names[mark["label_id"]] for mark in item["annotations"] if mark["type"] == "label"]
                shapes += [mark["type"] for mark in item["annotations"] if mark["type"] != "label"]
                pictures.append((item.get("image", {}).get("path") or item["id"], path.stem, {"label": tags}))
        except (ValueError, LookupError, TypeError):
            return None
    return _export(root, pictures, shapes, request) if files else None


def _of_lists(root: Path, files: list[Path], request: Request) -> Export | None:
    """A line has a picture's name, then its labels' places in synsets.txt."""
    names = [line.strip() for line in read_text(root / "synsets.txt", request.encoding)[0].splitlines()]
    pictures: list[_Picture] = []
    for path in files:
        for line in read_lines(path, request.encoding):
            match = re.fullmatch(r'("[^"]+"\S*|\S+)((?:\s+[0-9]+)*)', line)
            if not match or any(int(number) >= len(names) for number in match[2].split()):
                return None
            pictures.append(
                (match[1].replace('"', ""), path.stem, {"label": [names[int(n)] for n in match[2].split()]})
            )
    return _export(root, pictures, [], request) if pictures else None


def _export(path: Path, pictures: list[_Picture], shapes: Iterable[str], request: Request) -> Export:
    root = Path(request.image_folder).expanduser() if request.image_folder else path if path.is_dir() else path.parent
    folders = {}
    for subset in {subset for _, subset, _ in pictures}:
        options = [f"images/{subset}/", f"{subset}/", "images/"] if subset else ["images/"]
        folders[subset] = next((option for option in options if (root / option).is_dir()), "")
    columns = {"image": [folders[subset] + name for name, subset, _ in pictures]}
    splits = [SPLITS.get(class_key(subset), "train") for _, subset, _ in pictures]
    if "train" in splits and len(set(splits)) > 1:
        columns["split"] = splits
    table = Table(path, columns, list(range(1, len(pictures) + 1)), unit="picture")
    export = Export("CVAT's export", table, ["image"])
    if request.label:
        questions = [*dict.fromkeys(name for _, _, answers in pictures for name in answers)]
        export.question, export.problem = choose(questions, request)
    labels = ([*dict.fromkeys(filter(None, answers.get(export.question, ())))] for _, _, answers in pictures)
    export.answers = [Answer(row, "", given) for row, given in enumerate(labels) if given]
    if drawn := sorted({_SHAPES.get(shape, shape) for shape in shapes}):
        table.notes.append(f"Read its tags, and left out its {listed(drawn)}.")
        export.problem = export.problem or regions(drawn) * (not export.answers)
    return export
