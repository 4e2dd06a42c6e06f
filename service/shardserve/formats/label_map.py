"""Label maps: the class names of the TensorFlow Object Detection API, in protobuf's text format."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

NAME = "label_map.pbtxt"
NAMES = r"(?is:.*label[_-]?map.*\.pbtxt)"
"""Tools also write `labelmap.pbtxt` and `pets_label_map.pbtxt`."""

_FIELDS = """
name: "label_map"
message_type {
  name: "Item"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "id" number: 2 type: TYPE_INT64 }
  field { name: "display_name" number: 3 type: TYPE_STRING }
}
message_type {
  name: "LabelMap"
  field { name: "item" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "Item" }
}
"""


def parse(data: bytes) -> dict[int, str]:
    """The name of each id; where an id comes twice, the first. Raises ValueError with the cause."""
    try:
        items = text_format.Parse(
            data.decode("utf-8-sig"), _type()(), allow_unknown_field=True
        ).item
    except (text_format.ParseError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if not items:
        raise ValueError("it has no item")
    names: dict[int, str] = {}
    for number, item in enumerate(items, 1):
        if not (item.HasField("id") and (item.name or item.display_name)):
            raise ValueError(f"item {number} needs an id and a name")
        names.setdefault(item.id, item.display_name or item.name)
    return names


@cache
def _type() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_FIELDS, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("LabelMap"))
