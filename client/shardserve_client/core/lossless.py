"""JSON that loses nothing, even in a reader whose only number is a double."""

import base64
import math
from typing import Any

import numpy as np

MAX_EXACT_INTEGER = 2**53 - 1


def to_json(value: Any) -> Any:
    """Large integers, NaN and infinities become strings; bytes become text or `{"base64": ...}`.

    A reader that knows the feature's type can always tell what a string stands for.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER:
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def to_tagged(value: Any) -> Any:
    """For values whose type the reader does not know: each awkward one names its own."""
    if isinstance(value, list | tuple):
        return [to_tagged(item) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    plain = to_json(value)
    if isinstance(plain, str) and isinstance(value, int | float):
        return {"int" if isinstance(value, int) else "float": plain}
    return plain


def from_tagged(value: Any) -> Any:
    match value:
        case list():
            return [from_tagged(item) for item in value]
        case {"base64": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"int": str(text)}:
            return int(text)
        case {"float": str(text)}:
            return float(text)
    return value
