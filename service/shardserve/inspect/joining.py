"""Showing a feature that has a value for each byte as the one bytes value that it stands for."""

import numpy as np

from shardserve.formats.example import Values
from shardserve_client.core.schema import Feature
from shardserve_client.specs.split_bytes import is_split

from . import media

_FEWEST_BYTES = 48
"""Shorter lists are more likely flags or letters than an image."""
_HEAD_BYTES = 64


def joined(feature: Feature, values: Values) -> Values | None:
    """Single bytes, or numbers that are those of an encoded image, joined; None for any other."""
    if feature.feature_list or feature.max_length < _FEWEST_BYTES or len(values.items) < 2:
        return None
    if values.type == "bytes":
        return Values("bytes", [b"".join(values.items)]) if is_split(feature) else None
    if not media.media_type(_as_bytes(values, _HEAD_BYTES)):
        return None
    data = _as_bytes(values, len(values.items))
    return Values("bytes", [data]) if media.image_size(data) else None


def _as_bytes(values: Values, count: int) -> bytes:
    """The first numbers; nothing if one of them is no byte."""
    numbers = np.array(values.items[:count])
    with np.errstate(invalid="ignore"):
        data = numbers.astype(np.uint8)
    return data.tobytes() if (data == numbers).all() else b""
