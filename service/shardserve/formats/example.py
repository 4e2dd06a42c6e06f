"""Example and SequenceExample, read with protobuf: the reference for the native parser.

The messages here are looser than TensorFlow's own, so as to accept whatever either its parser
or protobuf does. Keys are bytes, maps are lists of entries, and each Feature stays serialized
until it is asked for, so that garbage in one does not spoil the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from shardserve_client.core.schema import ValueType

from .messages import MalformedError as MalformedError
from .messages import define, parse

VALUE_TYPES: tuple[ValueType, ...] = ("bytes", "float32", "int64")
"""In the order of their field numbers in Feature."""

_DELIMITED = 2


_Record = define("Record", context=(1, "bytes"), feature_lists=(2, "bytes"))
_Entry = define("Entry", key=(1, "bytes"), value=(2, "bytes"))
_Fields = define("Fields")
_Items = define("Items", value=(1, "bytes"))
_LISTS = (_Items, define("Floats", value=(1, "float")), define("Ints", value=(1, "int64")))


class Entry(NamedTuple):
    """One feature or feature list of a record, still serialized."""

    key: bytes
    is_list: bool
    parts: Sequence[bytes]
    """The serialized value. Protobuf merges it if it is given more than once."""


@dataclass(frozen=True)
class Outline:
    """A record's entries, and whether it has feature lists or unknown fields."""

    entries: list[Entry]
    has_lists: bool
    has_unknown: bool


class Values(NamedTuple):
    """The type and the values of one Feature."""

    type: ValueType | None
    items: Sequence[Any]


NO_VALUES = Values(None, ())


def outline(record: bytes) -> Outline:
    """A record's entries in stored order, the context's before the feature lists'."""
    message = parse(_Record, record)
    entries, has_unknown = [], bool(_unknown_fields(message))
    for is_list, maps in ((False, message.context), (True, message.feature_lists)):
        for serialized in maps:
            items = parse(_Items, serialized)
            has_unknown |= bool(_unknown_fields(items))
            for item in items.value:
                entry = parse(_Entry, item)
                entries.append(Entry(entry.key[-1] if entry.key else b"", is_list, entry.value))
    return Outline(entries, bool(message.feature_lists), has_unknown)


def read_feature(parts: Sequence[bytes]) -> Values:
    """The first kind wins, as in TensorFlow; its lists are joined, as in protobuf."""
    lists = [
        (field.field_number, field.data)
        for part in parts
        for field in _unknown_fields(parse(_Fields, part))
        if field.wire_type == _DELIMITED and field.field_number <= len(_LISTS)
    ]
    if not lists:
        return NO_VALUES
    kind = lists[0][0]
    items: list[Any] = []
    for number, serialized in lists:
        if number == kind:
            items.extend(_read_list(kind, serialized))
    return Values(VALUE_TYPES[kind - 1], items)


def read_steps(parts: Sequence[bytes]) -> list[Values]:
    return [read_feature([step]) for part in parts for step in parse(_Items, part).value]


def _read_list(kind: int, serialized: bytes) -> Any:
    message = parse(_LISTS[kind - 1], serialized)
    if VALUE_TYPES[kind - 1] != "float32":
        return message.value
    # Passing through Python's doubles would change the bits of some NaNs.
    message.DiscardUnknownFields()
    packed = message.SerializeToString()
    return np.frombuffer(packed, "<f4", offset=len(packed) - 4 * len(message.value))


def _unknown_fields(message: Any) -> Any:
    return UnknownFieldSet(message)
