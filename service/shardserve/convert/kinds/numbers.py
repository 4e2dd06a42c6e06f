"""Which type numbers that were written in decimal should have."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from shardserve_client.errors import RequestError, unknown_name

from .. import arguments

TYPES = ("int64", "float32", "float64", "bool", "text", "skip")

_ALIASES = {"int": "int64", "int32": "int64", "float": "float32", "double": "float64"}
_ALIASES |= {"str": "text", "string": "text"}
_FLOAT32_WHOLE, _FLOAT64_WHOLE = 2**24, 2**53
_FLOAT32_LEAST = float(np.finfo(np.float32).smallest_normal)


@dataclass
class Numbers:
    """Fractions are TensorFlow's float32, unless that would change more than their last digits."""

    has_fractions: bool = False
    are_whole: bool = True
    """Whether every fraction is like 3.0."""
    greatest_integer: int = 0
    """In magnitude."""
    needs_float64: float | None = None
    rounded: float | None = None
    """A value with more digits than float32 keeps."""

    def add(self, integers: Collection[int], fractions: Sequence[float]) -> None:
        if integers:
            self.greatest_integer = max(self.greatest_integer, max(integers), -min(integers) - 1)
        if not fractions:
            return
        self.has_fractions = True
        wide = np.array(fractions)
        self.are_whole &= bool(((wide == wide.round()) & (abs(wide) < _FLOAT64_WHOLE)).all())
        with np.errstate(all="ignore"):
            changed = wide[(wide.astype(np.float32) != wide) & np.isfinite(wide)]
        beyond = changed[(abs(changed) > _FLOAT32_WHOLE) | (abs(changed) < _FLOAT32_LEAST)]
        if len(beyond):
            self.needs_float64 = self.needs_float64 or float(beyond.max())
        elif self.rounded is None:
            lost = changed[changed.astype(np.float32).astype(str).astype(float) != changed]
            self.rounded = float(lost.max()) if len(lost) else None

    def merge(self, other: "Numbers") -> None:
        self.has_fractions |= other.has_fractions
        self.are_whole &= other.are_whole
        self.greatest_integer = max(self.greatest_integer, other.greatest_integer)
        self.needs_float64 = self.needs_float64 or other.needs_float64
        self.rounded = self.rounded or other.rounded

    def choose(self, name: str) -> tuple[str, str]:
        """The type, and why, if that might surprise."""
        is_long = self.greatest_integer > _FLOAT32_WHOLE
        are_integers = not self.has_fractions or (self.are_whole and is_long)
        if self.greatest_integer > (2**63 - 1 if are_integers else _FLOAT64_WHOLE):
            return "text", "no type of number holds its integers exactly"
        if are_integers:
            return "int64", ""
        if self.needs_float64 or is_long:
            example = self.needs_float64 or self.greatest_integer
            return "float64", f"raw bytes, for {example}; --types {name}=float32 rounds it"
        if self.rounded:
            return "float32", f"rounds {self.rounded}; --types {name}=float64 does not"
        return "float32", ""


def read_decimal(text: str) -> int | float:
    """A long integer stays exact, even if it was written with ".0", as pandas does."""
    number = float(text)
    if abs(number) > _FLOAT32_WHOLE and (whole := re.fullmatch(r"([-+]?\d{1,19})\.0*", text)):
        return int(whole[1])
    return number


def check_range(number: float, type: str) -> None:
    """Raises ValueError."""
    if type == "int64" and not -(2**63) <= number < 2**63:
        raise ValueError
    if type == "float32" and 3.4028235677973366e38 <= abs(number) < math.inf:
        raise ValueError


def given_types(text: str | None) -> dict[str, str]:
    given = arguments.pairs("--types", text)
    types = {name: _ALIASES.get(type, type) for name, type in given.items()}
    for type in set(types.values()) - set(TYPES):
        raise RequestError(f"In --types: {unknown_name('type', type, TYPES)}")
    return types


def require_known(flag: str, given: Iterable[str], names: Collection[str]) -> None:
    for name in given:
        if name not in names:
            raise RequestError(f"In {flag}: {unknown_name('column', name, names)}")


def describe_types(choices: dict[str, tuple[str, str]]) -> str:
    """Every column that has a reason, and the first of the others."""
    shown = [
        f"\n  {name}: {type}{f' ({why})' if why else ''}"
        for place, (name, (type, why)) in enumerate(choices.items())
        if why or place < 30
    ][:60]
    more = f"\n  and {len(choices) - len(shown):,} more" if len(choices) > len(shown) else ""
    return f"Types:{''.join(shown)}{more}"
