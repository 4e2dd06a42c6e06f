"""Type inference for values written as text: a column's type is judged by all of its cells."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..options import parse_pairs, require_known

TYPES = ("int64", "float32", "float64", "bool", "text", "skip")

_ALIASES = {"int": "int64", "int32": "int64", "float": "float32", "double": "float64"}
_ALIASES |= {"str": "text", "string": "text"}
_FLOAT32_WHOLE, _FLOAT64_WHOLE = 2**24, 2**53
_FLOAT32_LEAST = float(np.finfo(np.float32).smallest_normal)
USUAL_MARKERS = frozenset(
    {"na", "n/a", "<na>", "null", "none", "nil", "\\n", "?", "-", ".", "\u2013", "\u2014"}
    | {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
)
"""These mean no value among numbers. Among text, "NA" may be Namibia."""

_BOOLEANS = {"true": True, "false": False}
_SPACES = " '\u00a0\u202f\u2009\u2019"
_MINUS = "\u2212"
_WHOLE = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,399})")


@dataclass
class Numbers:
    """A summary of a column's numbers. Fractions are float32, unless that loses too much."""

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
    given = parse_pairs("--types", text)
    types = {name: _ALIASES.get(type, type) for name, type in given.items()}
    require_known("--types", "type", types.values(), TYPES)
    return types


def describe_types(choices: dict[str, tuple[str, str]]) -> str:
    """Every column that has a reason, and the first of the others."""
    shown = [
        f"\n  {name}: {type}{f' ({why})' if why else ''}"
        for place, (name, (type, why)) in enumerate(choices.items())
        if why or place < 30
    ][:60]
    more = f"\n  and {len(choices) - len(shown):,} more" if len(choices) > len(shown) else ""
    return f"Types:{''.join(shown)}{more}"


class Notation:
    """Numbers with one decimal mark, and perhaps thousands set apart."""

    def __init__(self, mark: str, other: str) -> None:
        grouped = rf"[1-9][0-9]{{0,2}}(?:[{other}{_SPACES}][0-9]{{3}}){{1,99}}"
        whole = rf"(?:0|[1-9][0-9]{{0,399}}|{grouped})"
        number = rf"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[-+]?[0-9]{{1,3}})?"
        sign = f"[-+{_MINUS}]?"
        self._number = re.compile(rf"{sign}(?:{number}|inf|infinity|nan)", re.I)
        self._padded = re.compile(rf"{sign}0+{number}", re.I)
        self._plain = str.maketrans(mark + _MINUS, ".-", other + _SPACES)

    def read(self, cell: str, padded: bool = False) -> int | float | None:
        """None for what is not a number. With a leading zero it is a code, unless `padded`."""
        if not (self._number.fullmatch(cell) or (padded and self._padded.fullmatch(cell))):
            return None
        plain = cell.translate(self._plain)
        if plain.lstrip("+-").isdecimal():
            return int(plain)
        number = read_decimal(plain)
        is_lost = "e" in plain.lower() and abs(number) == float("inf")
        return None if is_lost else number


NOTATIONS = {"point": Notation(".", ","), "comma": Notation(",", ".")}


def is_number(cell: str) -> bool:
    return any(notation.read(cell.strip()) is not None for notation in NOTATIONS.values())


class Profile:
    """A summary of one column of one file."""

    def __init__(self) -> None:
        self.numbers = {mark: Numbers() for mark in NOTATIONS}
        """Under each notation that fits every cell so far."""
        self.has_numbers = self.has_booleans = False
        self.markers: set[str] = set()
        self.text: tuple[int, str] | None = None
        """The line and value of a cell that is not a number."""
        self.marked: tuple[int, str] | None = None
        """Likewise, of one whose value depends on the notation."""

    def add(
        self,
        cells: Sequence[str],
        lines: Sequence[int],
        missing: Collection[str],
        is_numeric: bool = False,
    ) -> None:
        """With `is_numeric`, a cell that is no number is a fault, and says nothing of the rest."""
        if self.text:
            return
        stripped = list(map(str.strip, cells))
        distinct = [cell for cell in dict.fromkeys(stripped) if cell not in missing]
        integers = list(map(int, filter(_WHOLE.fullmatch, distinct)))
        self.has_numbers |= bool(integers)
        others: dict[str, list[Any]] = {mark: [] for mark in self.numbers}
        for cell in distinct if len(integers) < len(distinct) else ():
            if _WHOLE.fullmatch(cell):
                continue
            values = {mark: NOTATIONS[mark].read(cell) for mark in others}
            if not any(value is not None for value in values.values()):
                if cell.lower() in USUAL_MARKERS:
                    self.markers.add(cell)
                elif cell.lower() in _BOOLEANS:
                    self.has_booleans = True
                elif not is_numeric:
                    self.text = self.text or (lines[stripped.index(cell)], cell)
                    if self.has_numbers:
                        return
                continue
            self.has_numbers = True
            if not self.marked and ("." in cell or "," in cell):
                self.marked = (lines[stripped.index(cell)], cell)
            for mark, value in values.items():
                if value is None:
                    del others[mark], self.numbers[mark]
                else:
                    others[mark].append(value)
        for mark, found in others.items():
            whole = [*integers, *(value for value in found if isinstance(value, int))]
            self.numbers[mark].add(whole, [value for value in found if isinstance(value, float)])


def parser(type: str, mark: str, missing: Collection[str], default: Any) -> Callable[[str], Any]:
    """Gives a cell's value, or `default` for none. Raises ValueError."""
    notation = NOTATIONS[mark]

    def parse_text(cell: str) -> Any:
        return default if not cell or (cell.strip() or cell) in missing else cell

    def parse_number(cell: str) -> Any:
        if (cell := cell.strip()) in missing:
            return default
        number = int(cell) if _WHOLE.fullmatch(cell) else notation.read(cell, padded=True)
        if number is None:
            if cell.lower() in USUAL_MARKERS:
                return default
            number = _BOOLEANS.get(cell.lower())
        if number is None or (type == "bool" and number not in (0, 1)):
            raise ValueError
        if type == "int64" and isinstance(number, float):
            if not number.is_integer() or abs(number) >= 2**53:
                raise ValueError
            number = int(number)
        check_range(number, type)
        return number

    return parse_text if type == "text" else parse_number
