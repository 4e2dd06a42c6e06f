"""A record of an unknown proto, as a tree of field numbers."""

import struct
from collections.abc import Callable
from typing import Any, Literal

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from pydantic import BaseModel, Field

from shardserve.execution.executor import executor
from shardserve_client.core.lossless import to_json

_MAX_DEPTH = 24
_VARINT, _FIXED64, _DELIMITED, _GROUP = 0, 1, 2, 3


class ProtoField(BaseModel):
    """A field of an unknown proto."""

    number: int
    type: Literal["varint", "fixed32", "fixed64", "bytes", "message"]
    value: Any = Field(None, description="A signed integer, or a bytes value.")
    as_float: float | str | None = Field(None, description="A fixed field's other reading.")
    fields: list["ProtoField"] | None = None


class ProtoTree:
    """A record's fields. The wire format cannot tell a message from a string, so text is text."""

    def __init__(self, record: bytes, max_fields: int, show: Callable[[bytes], Any]) -> None:
        self._room = max_fields
        self._show = show
        self.is_cut = False
        self.fields = self._message(record, 0)

    def _message(self, data: bytes, depth: int) -> list[ProtoField] | None:
        if not data or depth > _MAX_DEPTH or _is_text(data):
            return None
        try:
            stored: Any = UnknownFieldSet(Empty.FromString(data))
        except DecodeError:
            return None
        if any(field.wire_type == _GROUP or not field.field_number for field in stored):
            return None
        fields = []
        for field in stored:
            executor.checkpoint()
            if not self._room:
                self.is_cut = True
                break
            self._room -= 1
            fields.append(self._field(field.field_number, field.wire_type, field.data, depth))
        return fields

    def _field(self, number: int, wire_type: int, data: Any, depth: int) -> ProtoField:
        if wire_type == _DELIMITED:
            if (fields := self._message(data, depth + 1)) is not None:
                return ProtoField(number=number, type="message", fields=fields)
            return ProtoField(number=number, type="bytes", value=self._show(data))
        is_wide = wire_type in (_VARINT, _FIXED64)
        bits = data.to_bytes(8 if is_wide else 4, "little")
        value = to_json(int.from_bytes(bits, "little", signed=True))
        if wire_type == _VARINT:
            return ProtoField(number=number, type="varint", value=value)
        as_float = to_json(struct.unpack("<d" if is_wide else "<f", bits)[0])
        return ProtoField(
            number=number, type="fixed64" if is_wide else "fixed32", value=value, as_float=as_float
        )


def _is_text(data: bytes) -> bool:
    """A message often starts with 0x0a, a newline; text seldom does."""
    try:
        return data[0] >= 32 and "".join(data.decode().split()).isprintable()
    except UnicodeDecodeError:
        return False
