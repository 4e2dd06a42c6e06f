"""The options of each kind of source, which are both flags and keys of the config file."""

import csv
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from shardserve_client.errors import RequestError, unknown_name


def _option(default: Any, metavar: str | None, help: str) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that every kind has."""

    suffixes: ClassVar[tuple[str, ...]]
    """Those of the files that are taken from a folder."""

    on_error: Literal["fail", "skip"] = _option(
        "fail", None, "Stop at a bad row or file, or leave it out and count it."
    )


@dataclass(frozen=True, kw_only=True)
class _Textual(Options):
    """The options of kinds that read text files."""

    encoding: str | None = _option(None, "NAME", "Such as utf-8 or shift-jis [detected].")


@dataclass(frozen=True, kw_only=True)
class _Typed(_Textual):
    """The options of kinds whose types are inferred from text."""

    types: str | None = _option(
        None, "NAME=TYPE,...", "Each of int64, float32, float64, bool, text or skip [inferred]."
    )
    defaults: str | None = _option(None, "NAME=VALUE,...", "What stands for a missing value.")


@dataclass(frozen=True, kw_only=True)
class Csv(_Typed):
    """Tables: a feature for each column."""

    suffixes = (".csv", ".tsv", ".psv", ".tab")

    columns: str | None = _option(None, "NAME,...", "Names for a file that has no header.")
    header: bool | None = _option(None, None, "Whether the first row is a header [detected].")
    delimiter: str | None = _option(None, "CHARACTER", "Or tab, or space [detected].")
    decimal: Literal["point", "comma"] | None = _option(None, None, "The decimal mark [detected].")
    missing: str | None = _option(None, "MARKER,...", "Cells that mean no value, as empty ones do.")
    skip_rows: int | None = _option(None, "N", "Lines above the table [detected].")
    skip_footer: int | None = _option(None, "N", "Rows to leave out at the end, such as totals.")
    quotes: bool = _option(True, None, "Whether quotes enclose cells, or are ordinary text.")


@dataclass(frozen=True, kw_only=True)
class Jsonl(_Typed):
    """JSON Lines, or one JSON array: a feature for each key."""

    suffixes = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True, kw_only=True)
class Lines(_Textual):
    """Lines of text: the feature `text`."""

    suffixes = (".txt",)

    skip_rows: int = _option(0, "N", "Lines to leave out at the top of each file.")
    skip_blank: bool = _option(False, None, "Leave out blank lines.")


@dataclass(frozen=True, kw_only=True)
class Binary(Options):
    """Records of a fixed length: scalars as numbers, arrays as raw bytes."""

    suffixes = (".bin", ".dat", ".raw")

    layout: str | None = _option(None, "FIELDS", 'Such as "label:uint8,image:uint8[3,32,32]".')
    preset: Literal["cifar10", "cifar100"] | None = _option(None, None, "A well-known layout.")
    header_bytes: int = _option(0, "N", "Before the first record of each file.")
    footer_bytes: int = _option(0, "N", "After the last record of each file.")


@dataclass(frozen=True, kw_only=True)
class Media(_Textual):
    """The options that images and videos share."""

    label_pattern: str | None = _option(
        None, "REGEX", "Finds the label in a file's name, such as '^(cat|dog)'."
    )
    labels: bool = _option(True, None, "Whether there are labels at all.")
    classes: str | None = _option(None, "NAME,...", "The classes, in order [sorted by name].")
    root: str | None = _option(None, "DIR", "Where a list file's paths start [its own folder].")
    size: str | None = _option(None, "HEIGHTxWIDTH", "Resize to this, such as 224x224.")
    antialias: bool = _option(False, None, "Blend every source pixel when shrinking.")
    quality: int = _option(95, "N", "Of the JPEGs that are made.")


@dataclass(frozen=True, kw_only=True)
class Images(Media):
    """Images in class folders, in a flat folder, or named by a list of "path label" lines."""

    suffixes = (".bmp", ".gif", ".jpeg", ".jpg", ".png")

    store: Literal["encoded", "raw"] = _option("encoded", None, "Image files, or their pixels.")
    dtype: Literal["uint8", "float32"] = _option("uint8", None, "Of raw pixels, from 0 to 255.")
    channels: int = _option(3, "1|3|4", "Of the pixels.")


@dataclass(frozen=True, kw_only=True)
class Video(Media):
    """Videos in folders, or named by a list of "path label" lines: a SequenceExample each."""

    suffixes = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv")

    fps: float | None = _option(None, "RATE", "Frames a second [every frame].")
    max_frames: int | None = _option(None, "N", "Keep only the first ones.")


@dataclass(frozen=True, kw_only=True)
class Boxes(_Textual):
    """Object detection data: COCO JSON, a folder of Pascal VOC XML, or a table of boxes."""

    suffixes = (".xml",)

    root: str | None = _option(None, "DIR", "Where the images are [beside the source].")
    classes: str | None = _option(None, "NAME,...", "The classes, from id 1 on [sorted by name].")


@dataclass(frozen=True, kw_only=True)
class _Columnar(Options):
    """The options of kinds whose files hold typed columns."""

    select: str | None = _option(None, "[NEW=]NAME,...", "Which to take, and what to call them.")
    float32: bool = _option(False, None, "Round float64 to float32, rather than keep its bits.")


@dataclass(frozen=True, kw_only=True)
class Arrays(_Columnar):
    """NumPy, HDF5 or idx arrays: a feature for each, with rows along the first axis."""

    suffixes = (".npy", ".npz", ".h5", ".hdf5", ".idx", "-ubyte")

    allow_pickle: bool = _option(False, None, "Load pickles, which can run any code.")


@dataclass(frozen=True, kw_only=True)
class Parquet(_Columnar):
    """Parquet and Arrow files: a feature for each column."""

    suffixes = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")


KINDS: dict[str, type[Options]] = {
    "csv": Csv,
    "jsonl": Jsonl,
    "text": Lines,
    "binary": Binary,
    "images": Images,
    "boxes": Boxes,
    "video": Video,
    "arrays": Arrays,
    "parquet": Parquet,
}


def parse_list(text: str | None) -> list[str]:
    """Items separated by commas. An item that holds one goes in double quotes."""
    if text is None:
        return []
    return [item.strip() for row in csv.reader([text], skipinitialspace=True) for item in row]


def parse_pairs(flag: str, text: str | None) -> dict[str, str]:
    found = {}
    for item in parse_list(text):
        name, equals, value = item.partition("=")
        if not equals:
            raise RequestError(f"{flag} is like a=1,b=2, so {item!r} will not do.")
        found[name.strip()] = value.strip()
    return found


def parse_select(text: str | None) -> dict[str, str]:
    """Each new name and its old one, from "image=x_train,y"."""
    found: dict[str, str] = {}
    for new, _, old in (item.partition("=") for item in parse_list(text)):
        new, old = new.strip(), (old or new).strip()
        if found.setdefault(new, old) != old:
            raise RequestError(f"--select gives the name {new!r} twice.")
    return found


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([1-9]\d{0,4})(?:\s*[xX,]\s*([1-9]\d{0,4}))?\s*", text)
    if not match:
        raise RequestError(f"--size is a height and a width, like 224x224, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def require_known(flag: str, noun: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise RequestError(f"In {flag}: {unknown_name(noun, name, known)}")
