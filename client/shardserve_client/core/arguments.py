"""Checks of arguments, which quote the value received and say what is allowed."""

import operator
from typing import Any, TypeVar

import numpy as np

from ..errors import RequestError

T = TypeVar("T")

MAX_INT64 = 2**63 - 1


def whole_number(name: str, value: Any, least: int = 0, greatest: int = MAX_INT64) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= greatest:
        upper = greatest < MAX_INT64 or (number is not None and number > greatest)
        allowed = f"from {least:,} to {greatest:,}" if upper else f"of at least {least:,}"
        raise RequestError(f"{name} must be a whole number {allowed}, not {value!r}.")
    return number


def one_of(name: str, value: Any, *choices: T) -> T:
    for choice in choices:
        if isinstance(value, str | int | np.generic | None) and value == choice:
            return choice
    raise RequestError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
