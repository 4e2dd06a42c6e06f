"""Object detection annotations, read from COCO JSON, Pascal VOC XML or a table of boxes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from shardserve_client.errors import DataError

from ..options import Csv
from ..reading import Reading, readable
from .table import Table
from .textfile import TextFile, is_garbled

CORNERS = ("xmin", "ymin", "xmax", "ymax")
_COLUMNS = {
    "filename": "filename|file|image|imagename|imagepath|path",
    "class": "class|classname|label",
    **{corner: corner for corner in CORNERS},
}


class Box(NamedTuple):
    place: str
    name: str
    corners: list[float]
    """In pixels, in the order of CORNERS."""
    extras: dict[str, float]
    id: int | None = None


@dataclass
class Annotated:
    """An image and its boxes. Its size is the one that the source states, with 0 for none."""

    place: str
    source: Path
    name: str
    width: float
    height: float
    boxes: list[Box] = field(default_factory=list)
    id: str | None = None
    problem: str | None = None
    """Why one of its boxes could not be read."""


def read_coco(
    path: Path, encoding: str | None, reading: Reading
) -> tuple[list[Annotated], list[tuple[int, str]]]:
    """The images, and each category's id and name."""

    def without_masks(entry: dict[str, Any]) -> dict[str, Any]:
        entry.pop("segmentation", None)  # They would take most of the memory.
        return entry

    with readable(path, json.JSONDecodeError, RecursionError):
        document = json.loads(_text(path, encoding, reading), object_hook=without_masks)
    images: dict[Any, Annotated] = {}
    place = str(path)
    try:
        entries = document["images"]
        categories = [(int(c["id"]), str(c["name"])) for c in document["categories"]]
        for number, entry in enumerate(entries):
            place = f"{path}, images[{number}]"
            if entry["id"] in images:
                raise DataError(f"{place}: two images have the id {entry['id']!r}.")
            width, height = (_number(entry.get(side) or 0) for side in ("width", "height"))
            name = str(entry["file_name"])
            images[entry["id"]] = Annotated(place, path, name, width, height, id=str(entry["id"]))
        annotations = list(document.get("annotations", []))
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{place} is not in COCO's format: {_explain(error)}.") from None
    names = dict(categories)
    for number, entry in enumerate(annotations):
        place = f"{path}, annotations[{number}]"
        if not isinstance(entry, dict) or not (image := images.get(entry.get("image_id"))):
            reading.fault(place, "its image_id is that of no image")
            continue
        try:
            x, y, width, height = map(_number, entry["bbox"])
            if (category := int(entry["category_id"])) not in names:
                raise ValueError(f"there is no category {category}")
            area = _number(entry.get("area", width * height))
            extras = {"is_crowd": int(entry.get("iscrowd", 0)), "area": area}
            corners = [x, y, x + width, y + height]
            image.boxes.append(Box(place, names[category], corners, extras, category))
        except (KeyError, TypeError, ValueError) as error:
            image.place, image.problem = place, _explain(error)
    return list(images.values()), categories


def read_voc(path: Path, encoding: str | None, reading: Reading) -> Iterator[Annotated]:
    try:
        with reading.open(path, counts=False) as file:  # XML declares its own encoding.
            root = ElementTree.fromstring(
                _text(path, encoding, reading) if encoding else file.read()
            )
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        reading.fault(path, f"it is not XML, or needs --encoding ({error})")
        return
    if root.tag != "annotation":
        reading.fault(path, f"it is not in Pascal VOC's format: its root is <{root.tag}>")
        return
    image = Annotated(str(path), path, root.findtext("filename", "").strip() or path.stem, 0, 0)
    try:
        sides = (root.findtext(f"size/{side}") or 0 for side in ("width", "height"))
        image.width, image.height = map(_number, sides)
        for number, node in enumerate(root.findall("object"), 1):
            image.place = f"{path}, object {number}"
            corners = [_number(_child(node, f"bndbox/{corner}")) for corner in CORNERS]
            flags = {n: node.findtext(n, "").strip() for n in ("difficult", "truncated")}
            extras: dict[str, float] = {
                n: int(v.lower() in ("1", "true")) for n, v in flags.items()
            }
            image.boxes.append(Box(image.place, _child(node, "name"), corners, extras))
        image.place = str(path)
    except (KeyError, ValueError) as error:
        image.problem = _explain(error)
    yield image


def read_table(path: Path, encoding: str | None, reading: Reading) -> list[Annotated]:
    """A row for each box. One with only a file name is an image with no objects."""
    table = Table(TextFile(path, encoding, reading), Csv(skip_footer=0))
    names = [re.sub(r"[\W_]", "", name.lower()) for name in table.names]
    columns = {}
    for column, pattern in {**_COLUMNS, "width": "width", "height": "height"}.items():
        if found := [names.index(name) for name in pattern.split("|") if name in names]:
            columns[column] = found[0]
        elif column in _COLUMNS:
            raise DataError(
                f"{path} has no column {column!r}. A table of boxes has {', '.join(_COLUMNS)}."
            )
    images: dict[str, Annotated] = {}
    for row in table.rows(reading.fault):
        cells = {column: row.cells[at].strip() for column, at in columns.items()}
        place, name = table.file.place(row.line), cells["filename"]
        image = images.setdefault(name, Annotated(place, path, name, 0, 0))
        try:
            width, height = (_number(cells.get(side) or 0) for side in ("width", "height"))
            if width or height:
                if (image.width, image.height) not in ((0, 0), (width, height)):
                    raise ValueError("an earlier row gives the image another size")
                image.width, image.height = width, height
            if cells["class"] or any(cells[corner] for corner in CORNERS):
                corners = [_number(cells[corner]) for corner in CORNERS]
                if not cells["class"]:
                    raise KeyError("class")
                image.boxes.append(Box(place, cells["class"], corners, {}))
        except (KeyError, ValueError) as error:
            image.place, image.problem = place, _explain(error)
    return list(images.values())


def _text(path: Path, encoding: str | None, reading: Reading) -> str:
    file = TextFile(path, encoding, reading)
    if is_garbled(text := "".join(file.lines(counts=False))):
        raise DataError(f"{path}: {file.garbled}.")
    return text


def _child(node: ElementTree.Element, name: str) -> str:
    if not (text := node.findtext(name, "").strip()):
        raise KeyError(name)
    return text


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{value!r:.40} is not a number") from None


def _explain(error: Exception) -> str:
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)
