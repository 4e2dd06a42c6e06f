"""What the cells of a table's column are, judged by all of them."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .numbers import Numbers, check_range, read_decimal

USUAL_MARKERS = frozenset(
    {"na", "n/a", "<na>", "null", "none", "nil", "\\n", "?", "-", ".", "\u2013", "\u2014"}
    | {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
)
"""These mean no value among numbers. Among text, "NA" may be Namibia."""

_TRUTHS = {"true": True, "false": False}
_SPACES = " '\u00a0\u202f\u2009\u2019"
_MINUS = "\u2212"
_WHOLE = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,399})")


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
    """One column of one file."""

    def __init__(self) -> None:
        self.numbers = {mark: Numbers() for mark in NOTATIONS}
        """Under each notation that fits every cell so far."""
        self.has_numbers = self.has_truths = False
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
                elif cell.lower() in _TRUTHS:
                    self.has_truths = True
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
            number = _TRUTHS.get(cell.lower())
        if number is None or (type == "bool" and number not in (0, 1)):
            raise ValueError
        if type == "int64" and isinstance(number, float):
            if not number.is_integer() or abs(number) >= 2**53:
                raise ValueError
            number = int(number)
        check_range(number, type)
        return number

    return parse_text if type == "text" else parse_number
