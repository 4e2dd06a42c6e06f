"""The class names that label maps beside a dataset's shards give, for display.

They are kept out of the schema, where they would decide which datasets can be mixed.
"""

import re
from collections.abc import Iterable

from shardserve.formats import label_map
from shardserve.storage.protocol import File, read_whole
from shardserve_client.core.schema import Schema
from shardserve_client.errors import ShardserveError

LabelNames = dict[str, dict[int, str]]
"""By feature, the name of each class id."""

_MAX_BYTES = 8 << 20


def is_label_map(file: File) -> bool:
    return bool(re.fullmatch(label_map.NAMES, file.path.name))


def read_label_names(sidecars: Iterable[File], schema: Schema) -> tuple[LabelNames, list[str]]:
    """Names for the class labels that have none, and warnings."""
    labels = [
        name
        for name, feature in schema.items()
        if f"/{name}".endswith("/class/label") and feature.type == "int64"
        if not feature.class_names
    ]
    files = list(filter(is_label_map, sidecars)) if labels else []
    files = [file for file in files if file.path.name == label_map.NAME] or files
    maps = []
    for file in files:
        try:
            if file.size > _MAX_BYTES:
                raise ValueError(f"it has over {_MAX_BYTES:,} bytes")
            maps.append(label_map.parse(read_whole(file)))
        except (ValueError, OSError, ShardserveError) as error:
            cause = str(error)[:200].rstrip(".")
            return {}, [f"{file.path.name} cannot be read ({cause}), so classes are not named."]
    if any(found != maps[0] for found in maps):
        return {}, ["The label maps beside the shards disagree, so classes are not named."]
    return dict.fromkeys(labels, maps[0]) if maps else {}, []
