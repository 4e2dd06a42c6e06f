"""Protobuf messages made at run time, so that no generated code ties us to one version."""

from collections.abc import Collection
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError


class MalformedError(Exception):
    """The bytes are not the message that they should be."""


def define(name: str, single: Collection[str] = (), **fields: tuple[int, str]) -> Any:
    """A message class. Each field has a number and a type, and repeats unless it is `single`."""
    file = descriptor_pb2.FileDescriptorProto(name=name, syntax="proto3")
    message = file.message_type.add(name=name)
    for field_name, (number, type) in fields.items():
        field = message.field.add(name=field_name, number=number)
        field.label = field.LABEL_OPTIONAL if field_name in single else field.LABEL_REPEATED
        field.type = getattr(field, f"TYPE_{type.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def parse(message: Any, serialized: bytes) -> Any:
    try:
        return message.FromString(serialized)
    except DecodeError:
        raise MalformedError from None
