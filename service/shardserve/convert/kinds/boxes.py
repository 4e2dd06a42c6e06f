"""Images with bounding boxes, as the TensorFlow Object Detection API's features."""

import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from shardserve_client.errors import DataError, RequestError, unknown_name
from shardserve_client.specs import Image, Spec, Text, VarLen

from .. import arguments
from ..options import Boxes, Images
from ..reading import Reading
from ..sources import has_suffix
from ..staging import LABEL_MAP, LABEL_MAP_HEADER
from . import annotations, images
from .annotations import CORNERS, Annotated
from .chunks import chunked
from .media import Unreadable

_OBJECT = "image/object"
_ROUNDING = 0.5
"""A box may pass its image's edge by less than so many pixels, and is then clipped."""
_MOST_NAMED_IDS = 1 << 16


def read(paths: Sequence[Path], options: Boxes, reading: Reading) -> Iterator[list[bytes]]:
    found: list[Annotated] = []
    categories: list[tuple[int, str]] = []
    for path in paths:
        if has_suffix(path, (".json",)):
            more, theirs = annotations.read_coco(path, options.encoding, reading)
            found, categories = found + more, categories + theirs
        elif has_suffix(path, (".xml",)):
            found += annotations.read_voc(path, options.encoding, reading)
        else:
            found += annotations.read_table(path, options.encoding, reading)
    boxes = [box for image in found for box in image.boxes]
    corners = [corner for box in boxes for corner in box.corners]
    if any(corner % 1 for corner in corners) and all(corner <= 1 for corner in corners):
        raise DataError(f"{boxes[0].place}: the corners are fractions, but must be in pixels.")
    names = _class_names({box.name for box in boxes}, categories, options)
    _describe_classes(names, reading)
    ids = {name: id for id, name in names.items()}
    extras = {name: type(value) for box in boxes for name, value in box.extras.items()}

    def records() -> Iterator[bytes]:
        for image, loading in reading.in_parallel(lambda image: _load(image, options), found):
            try:
                features = loading.result()
            except Unreadable as error:
                reading.fault(f"{image.place} ({image.name})", str(error))
                continue
            size = features["image/width"], features["image/height"]
            if misfit := _misfit(image, *size):
                reading.fault(*misfit)
            else:
                yield reading.encoder.record(features | _objects(image, size, ids, extras))

    yield from chunked(records(), len)
    # Declared, so that they are lists even where every image has as many boxes.
    lists = [*(f"bbox/{corner}" for corner in CORNERS), "class/label", *extras]
    specs: dict[str, Spec] = {f"{_OBJECT}/{name}": VarLen() for name in lists}
    specs |= {f"{_OBJECT}/class/text": Text(), "image/encoded": Image()}
    reading.encoder.given_specs |= specs


def _class_names(
    used: set[str], categories: list[tuple[int, str]], options: Boxes
) -> dict[int, str]:
    """By id: the source's own, or else counted from 1, as 0 stands for the background."""
    given = arguments.names(options.classes)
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
    shown = ", ".join(f"{id} {name}" for id, name in list(names.items())[:20])
    reading.note(f"Classes: {shown}{f', of {len(names):,}' if len(names) > 20 else ''}.")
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
        if os.path.isfile(path):  # noqa: PTH113 (Path's raises for a name that is too long.)
            return path
    raise Unreadable(f"there is no such image in {bases[0]} (see --root)")


def _load(image: Annotated, options: Boxes) -> dict[str, Any]:
    if image.problem:
        raise Unreadable(image.problem)
    data, (height, width) = images.load(_find(image, options.root), None, Images())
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


def _misfit(image: Annotated, width: int, height: int) -> tuple[str, str] | None:
    """The place and the problem, if the annotations do not fit an image of this size."""
    size = f"{width} wide and {height} high"
    if image.width not in (0, width) or image.height not in (0, height):
        stated = f"{image.width:g} wide and {image.height:g} high"
        return f"{image.place} ({image.name})", f"the image is stored {size}, not {stated}"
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
