"""A record as a JSON document."""

import base64
import codecs
import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.executor import executor
from shardserve.formats import example
from shardserve_client.core.columns import Layout
from shardserve_client.core.lossless import to_json
from shardserve_client.core.schema import RECORD, Schema, ValueType, find_feature
from shardserve_client.errors import ShardserveError

from . import media
from .joining import joined
from .proto_tree import ProtoField, ProtoTree
from .stored import Steps, stored_features

Link = Callable[[str, int, str, int, int], str]
"""Makes a URL from "value" or "thumbnail", a record's index, a feature, a step and an item."""

_MANY_STEPS = 1000

RECORD_EXAMPLE: dict[str, Any] = {
    "index": 17,
    "shard": "train-00000-of-00002.tfrecord",
    "record": 17,
    "offset": 40392,
    "size": 2360,
    "features": {"id": ["9007199254740993"], "score": [0.5, "NaN"], "tags": []},
    "types": {"id": "int64", "score": "float32", "tags": "bytes"},
    "malformed": [],
    "cut": {},
}


class RecordPlace(BaseModel):
    """The place where a record is stored."""

    index: int = Field(description="Its number in the dataset.")
    shard: str
    record: int = Field(description="Its number in the shard.")
    offset: int = Field(description="In a compressed shard, this counts inflated bytes.")
    size: int

    @classmethod
    def of(cls, snapshot: Snapshot, index: int) -> Self:
        place = snapshot.reader.place(index)
        label = place.shard.file.label
        return cls(
            index=index, shard=label, record=place.record, offset=place.offset, size=place.length
        )


class Cut(BaseModel):
    """How much is stored, where less is shown."""

    values: int
    steps: int | None = None


class RecordInfo(RecordPlace):
    """A record, with its place and its values."""

    model_config = ConfigDict(json_schema_extra={"examples": [RECORD_EXAMPLE]})

    features: dict[str, list[Any]] = Field(
        {},
        description="Values by name; for a feature list, a list of them for each step. "
        "An absent feature is left out, and an empty one is `[]`.",
    )
    types: dict[str, ValueType | None] = {}
    malformed: list[str] = Field([], description="Features that cannot be parsed.")
    cut: dict[str, Cut] = Field({}, description="Features that are not shown whole.")
    joined: list[str] = Field([], description="Features that `join_bytes` made one value of.")
    proto: list[ProtoField] | None = Field(None, description="For a record of an unknown proto.")


@dataclass(frozen=True)
class Presentation:
    """What is shown of each record. With `whole`, nothing is cut or replaced by a link."""

    features: Sequence[str] | None = None
    max_values: int = 256
    max_bytes: int = 1024
    whole: bool = False
    link: Link | None = None
    joins_bytes: bool = False


def choose_features(given: Iterable[str] | None, schema: Schema) -> list[str] | None:
    """Names may be joined by commas, unless that makes the name of a feature."""
    if not given:
        return None
    names = (name for text in given for name in ([text] if text in schema else text.split(",")))
    return [find_feature(schema, name).name for name in dict.fromkeys(names)]


def show_record(snapshot: Snapshot, index: int, how: Presentation) -> RecordInfo:
    info = RecordInfo.of(snapshot, index)
    executor.reserve(size := (32 if how.whole else 8) * info.size)  # As Python objects.
    _add_features(info, snapshot, how)
    executor.reserve(-size)
    return info


def _add_features(info: RecordInfo, snapshot: Snapshot, how: Presentation) -> None:
    record = snapshot.reader.record(info.index)
    if snapshot.schema.kind == "bytes":
        _add_feature(info, snapshot, RECORD, [example.Values("bytes", [record])], False, how)
        tree = ProtoTree(record, _room(how), lambda value: show_bytes(value, how))
        info.proto = tree.fields
        if tree.is_cut:
            info.cut[RECORD] = Cut(values=1)
    stored = {} if snapshot.schema.kind == "bytes" else stored_features(record)
    for name in how.features or snapshot.schema:
        if name in snapshot.partition_keys:
            if items := snapshot.partition_keys.value(name, info.index):
                shown = [to_json(item) for item in items]
                info.features[name], info.types[name] = shown, snapshot.schema[name].type
        elif stored and (key := snapshot.keys[name]) in stored:
            try:
                _add_feature(info, snapshot, name, Steps(key, stored[key]), key[1], how)
            except example.MalformedError:
                info.malformed.append(name)


def show_bytes(value: bytes, how: Presentation) -> Any:
    if how.whole:
        return to_json(value)
    if media_type := media.media_type(value):
        shown: dict[str, Any] = {"media_type": media_type, "size": len(value)}
        if media_type.startswith("image/") and (size := media.image_size(value)):
            shown["width"], shown["height"] = size
        return shown
    if len(value) <= how.max_bytes:
        return to_json(value)
    return show_start(value[: how.max_bytes], len(value))


def show_start(head: bytes, size: int) -> dict[str, Any]:
    """The first bytes of a longer value. Text is never cut inside a character."""
    try:
        shown = {"text": codecs.getincrementaldecoder("utf-8")().decode(head)}
    except UnicodeDecodeError:
        shown = {"base64": base64.b64encode(head).decode()}
    return {**shown, "size": size, "cut": True}


def _room(how: Presentation) -> int:
    return sys.maxsize if how.whole else how.max_values


def _add_feature(
    info: RecordInfo,
    snapshot: Snapshot,
    name: str,
    steps: Sequence[example.Values],
    is_list: bool,
    how: Presentation,
) -> None:
    if how.joins_bytes and not is_list and (one := joined(snapshot.schema[name], steps[0])):
        steps = [one]
        info.joined.append(name)
    shown: list[list[Any]] = []
    room, is_cut = _room(how), False
    for step, values in enumerate(steps):
        if room <= 0:
            is_cut = True
            break
        items = values.items[: min(room, len(values.items))]
        is_cut |= len(items) < len(values.items)
        room -= max(len(items), 1)
        if values.type != "bytes":
            shown.append(to_json(items))
            continue
        shown.append([show_bytes(item, how) for item in items])
        for item, value in enumerate(shown[-1]):
            if isinstance(value, dict) and "size" in value:
                is_cut |= "cut" in value
                if how.link:
                    value["url"] = how.link("value", info.index, name, step, item)
                if how.link and "width" in value:
                    value["thumbnail_url"] = how.link("thumbnail", info.index, name, step, item)
    type = next((step.type for step in steps if step.type), None)
    if is_cut:
        count = _count_values(
            snapshot, info.index, Layout(name, type or "bytes", None, True), steps
        )
        info.cut[name] = Cut(values=count, steps=len(steps) if is_list else None)
    info.features[name], info.types[name] = shown if is_list else shown[0], type


def _count_values(
    snapshot: Snapshot, index: int, layout: Layout, steps: Sequence[example.Values]
) -> int:
    """Many steps are counted by the column reader, unless one is invalid or of another type."""
    if len(steps) > _MANY_STEPS:
        with contextlib.suppress(ShardserveError):
            return int(np.sum(snapshot.columns([layout]).read(np.array([index]))[0].counts))  # type: ignore[arg-type]
    return sum(len(step.items) for step in steps)
