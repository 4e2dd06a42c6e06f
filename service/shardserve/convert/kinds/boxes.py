"""Images with bounding boxes, as the TensorFlow Object Detection API's features.

The annotations are COCO JSON, Pascal VOC XML or a table of boxes.
"""

import contextlib
import hashlib
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import PIL.Image

from shardserve_client.errors import DataError, RequestError, unknown_name
from shardserve_client.specs import Image, Spec, Text, VarLen

from ..options import (
    Boxes,
    Csv,
    Images,
    parse_list,
)
from ..reading import Reading, Unreadable, chunked, readable
from ..sources import has_suffix
from ..staging import LABEL_MAP, LABEL_MAP_HEADER
from .delimited import Table
from .images import load
from .labels import is_file
from .text import TextFile, is_garbled

CORNERS = ("xmin", "ymin", "xmax", "ymax")
_COLUMNS = {
    "filename": "filename|file|image|imagename|imagepath|path",
    "class": "class|classname|label",
    **{corner: corner for corner in CORNERS},
}
_OBJECT = "image/object"
_ROUNDING = 0.5
"""A box may pass its image's edge by less than so many pixels, and is then clipped."""
_MOST_NAMED_IDS = 1 << 16


class Box(NamedTuple):
    """A bounding box, in pixels, and its class."""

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


def read(paths: Sequence[Path], options: Boxes, reading: Reading) -> Iterator[list[bytes]]:
    found: list[Annotated] = []
    categories: list[tuple[int, str]] = []
    for path in paths:
        if has_suffix(path, (".json",)):
            more, theirs = _read_coco(path, options.encoding, reading)
            found, categories = found + more, categories + theirs
        elif has_suffix(path, (".xml",)):
            found += _read_voc(path, options.encoding, reading)
        else:
            found += _read_table(path, options.encoding, reading)
    boxes = [box for image in found for box in image.boxes]
    corners = [corner for box in boxes for corner in box.corners]
    if any(corner % 1 for corner in corners) and all(corner <= 1 for corner in corners):
        raise DataError(f"{boxes[0].place}: the corners are fractions, but must be in pixels.")
    names = _class_names({box.name for box in boxes}, categories, options)
    _describe_classes(names, reading)
    ids = {name: id for id, name in names.items()}
    extras = {name: type(value) for box in boxes for name, value in box.extras.items()}

    def records() -> Iterator[bytes]:
        for image, features in reading.load_each(partial(_load, options), found, _place_of):
            size = features["image/width"], features["image/height"]
            if mismatch := _mismatch(image, *size):
                reading.fault(*mismatch)
            else:
                yield reading.encoder.record(features | _objects(image, size, ids, extras))

    yield from chunked(records(), len)
    # Declared, so that they are lists even where every image has as many boxes.
    lists = [*(f"bbox/{corner}" for corner in CORNERS), "class/label", *extras]
    specs: dict[str, Spec] = {f"{_OBJECT}/{name}": VarLen() for name in lists}
    specs |= {f"{_OBJECT}/class/text": Text(), "image/encoded": Image()}
    reading.encoder.given_specs |= specs


def _read_coco(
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
        categories = [(int(c["id"]), _category_name(c)) for c in document["categories"]]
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


def _read_voc(path: Path, encoding: str | None, reading: Reading) -> Iterator[Annotated]:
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


def _read_table(path: Path, encoding: str | None, reading: Reading) -> list[Annotated]:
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
            sides = (image.width, width), (image.height, height)
            if any(known and given and known != given for known, given in sides):
                raise ValueError("an earlier row gives the image another size")
            image.width, image.height = (known or given for known, given in sides)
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
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(f"{value!r:.40} is not a number")


def _category_name(category: Mapping[str, Any]) -> str:
    if category["name"] in (None, ""):
        raise ValueError(f"category {category['id']} has no name")
    return str(category["name"])


def _explain(error: Exception) -> str:
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def _class_names(
    used: set[str], categories: list[tuple[int, str]], options: Boxes
) -> dict[int, str]:
    """By id: the source's own, or else counted from 1, as 0 stands for the background."""
    given = parse_list(options.classes)
    if categories and given:
        raise RequestError("COCO's categories have ids of their own, so leave out --classes.")
    if not categories:
        if not given and all(re.fullmatch(r"[0-9]{1,9}(\.0+)?", name) for name in used):
            categories = [(int(float(name)), name) for name in used]
        else:
            categories = list(enumerate(given or sorted(used), 1))
    names: dict[int, str] = {}
    for id, name in sorted(categories):
        if names.setdefault(id, name) != name:
            raise DataError(f"The class id {id} is both {names[id]!r} and {name!r}.")
    for name in sorted(used - set(names.values())):
        raise RequestError(unknown_name("class", name, names.values()))
    return names


def _describe_classes(names: Mapping[int, str], reading: Reading) -> None:
    escapes = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n"})
    reading.sidecars[LABEL_MAP] = LABEL_MAP_HEADER + "".join(
        f"item {{\n  id: {id}\n  name: '{name.translate(escapes)}'\n}}\n"
        for id, name in names.items()
    )
    if not names:
        return
    if min(names) >= 0 and max(names) < _MOST_NAMED_IDS:
        listed = [names.get(id, str(id)) for id in range(max(names) + 1)]
        reading.encoder.class_names[f"{_OBJECT}/class/label"] = listed
    reading.note_classes(names)
    spellings: dict[str, str] = {}
    for name in names.values():
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(". ")
        if (first := spellings.setdefault(" ".join(plain.split()), name)) != name:
            reading.note(f"Warning: {first!a} and {name!a} are spelt alike, but are two classes.")
    if 0 in names:
        reading.note("Warning: a class has the id 0, which detectors often keep for background.")


def _find(image: Annotated, root: str | None) -> Path:
    here = image.source.absolute().parent
    split = image.source.name.partition(".")[0].rpartition("_")[2]  # As in instances_val2017.
    bases = [Path(root).expanduser()] if root else [here, here.parent]
    folders = [base / name for base in bases for name in ("", split, "JPEGImages", "images")]
    if not root:
        folders.remove(here.parent)  # A file of that name there may well be another split's.
    names = [image.name, image.name.replace("\\", "/")]
    if has_suffix(image.source, (".xml",)):  # Its <filename> often lacks the suffix.
        names += [image.name + end for s in Images.suffixes for end in (s, s.upper())]
    for path in (folder / name for folder in folders for name in names):
        if is_file(path):
            return path
    raise Unreadable(f"there is no such image in {bases[0]} (see --root)")


def _place_of(image: Annotated) -> str:
    return f"{image.place} ({image.name})"


def _load(options: Boxes, image: Annotated) -> dict[str, Any]:
    if image.problem:
        raise Unreadable(image.problem)
    data, (height, width) = load(_find(image, options.root), None, Images())
    with PIL.Image.open(io.BytesIO(data)) as opened:
        format = (opened.format or "").lower().replace("mpo", "jpeg")
    return {
        "image/encoded": data,
        "image/format": format,
        "image/filename": image.name,
        "image/source_id": image.id or image.name,
        "image/key/sha256": hashlib.sha256(data).hexdigest(),
        "image/height": height,
        "image/width": width,
    }


def _mismatch(image: Annotated, width: int, height: int) -> tuple[str, str] | None:
    """The place and the problem, if the annotations do not fit an image of this size."""
    size = f"{width} wide and {height} high"
    if image.width not in (0, width) or image.height not in (0, height):
        stated = f"{image.width:g} wide and {image.height:g} high"
        return _place_of(image), f"the image is stored {size}, not {stated}"
    for box in image.boxes:
        left, top, right, bottom = box.corners
        spans = (left, right, width), (top, bottom, height)
        if not all(-_ROUNDING < low <= high < end + _ROUNDING for low, high, end in spans):
            fault = "is inside out" if left > right or top > bottom else "passes its edge"
            where = f"x {left:g} to {right:g}, y {top:g} to {bottom:g}"
            return f"{box.place} ({image.name})", f"the image is {size}; a box {fault} ({where})"
    return None


def _objects(
    image: Annotated, size: tuple[int, int], ids: Mapping[str, int], extras: Mapping[str, type]
) -> dict[str, Any]:
    pixels = np.reshape([box.corners for box in image.boxes], (-1, 4))
    sides = (pixels / np.tile(size, 2)).clip(0, 1).astype(np.float32).T
    features: dict[str, Any] = {f"bbox/{c}": side for c, side in zip(CORNERS, sides, strict=True)}
    features["class/text"] = np.array([box.name for box in image.boxes], str)
    labels = [ids[box.name] if box.id is None else box.id for box in image.boxes]
    features["class/label"] = np.array(labels, np.int64)
    for name, kind in extras.items():
        values = [box.extras.get(name, 0) for box in image.boxes]
        features[name] = np.array(values, np.float32 if kind is float else np.int64)
    return {f"{_OBJECT}/{name}": values for name, values in features.items()}
