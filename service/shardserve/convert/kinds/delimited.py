"""Finding the table in a delimited file: its delimiter, its header, and its rows."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from shardserve_client.core.arguments import whole_number
from shardserve_client.errors import DataError, RequestError

from ..options import Csv, parse_list
from .inference import USUAL_MARKERS, is_number
from .text import TextFile, is_garbled

_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_BY_NAME = {name: mark for mark, name in _DELIMITERS.items()} | {"\\t": "\t", "space": " "}
_SAMPLE_LINES = 1000
_MAX_CELL = 1 << 26
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.I)


class Row(NamedTuple):
    """A table's row, and the line on which it starts."""

    line: int
    cells: list[str]


class Table:
    """The table in one delimited file."""

    def __init__(self, file: TextFile, options: Csv) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
        self.file, self._options = file, options
        self._skipped = whole_number("--skip-rows", options.skip_rows or 0)
        self._header: list[str] | None = None
        self.names = parse_list(options.columns)
        has_header = not self.names if options.header is None else options.header
        self._blank_rows = self._repeated_headers = 0
        sample = list(islice(file.lines(False), self._skipped, self._skipped + _SAMPLE_LINES))
        declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.I) if sample else None
        if declared:
            sample, self._skipped = sample[1:], self._skipped + 1
        given = options.delimiter or (declared[1] if declared else None)
        self.delimiter = _BY_NAME.get(given, given) if given else self._find_delimiter(sample)
        if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
            raise RequestError(f"--delimiter is one character, tab or space, not {given!r}.")

        rows, self._is_spaced = self._split(sample, self.delimiter)
        self._title_lines = 0
        if rows and has_header and options.skip_rows is None:
            if _may_have_a_title(rows):
                raise DataError(
                    f"{file.place(rows[0].line)} may be a title or the header; pass --skip-rows "
                    f"{rows[1].line - 1} for a title, or --skip-rows 0."
                )
            rows = rows[_title_rows(rows) :]
            self._title_lines = rows[0].line - self._skipped - 1
        if rows:
            later = rows[0].cells[1:]
            self._is_spaced |= self.delimiter == " " or (
                bool(later) and all(cell.startswith(" ") for cell in later)
            )
            below = self._title_lines
            rows = self._sample(sample[below:], self.delimiter, self._is_spaced, below)
        self._skipped += self._title_lines
        if rows:
            self._name_columns(rows, has_header)

    def describe(self) -> str:
        delimiter = _DELIMITERS.get(self.delimiter, repr(self.delimiter))
        header = "a header" if self._header else "no header"
        title = f" below {self._title_lines} lines of title" if self._title_lines else ""
        title = title.replace(" 1 lines", " 1 line")
        return f"{self.file.encoding}, {delimiter} between cells, {header}{title}"

    def omissions(self) -> Iterator[str]:
        """What the last pass of `rows` took for no data."""
        for count, one, many in (
            (self._blank_rows, "blank row", "blank rows"),
            (self._repeated_headers, "repeat of the header", "repeats of the header"),
        ):
            if count:
                yield f"Left out {count:,} {one if count == 1 else many} in {self.file.path}."

    def rows(self, fault: Callable[[str, str], None]) -> Iterator[Row]:
        """Each as wide as `names`. A header comes again where files were joined."""
        width, place = len(self.names), self.file.place
        header = self._header or self.names
        may_have_headers = self._options.header is not False
        self._blank_rows = self._repeated_headers = 0
        lines = islice(self.file.lines(), self._skipped, None)
        rows = self._parse(lines, self.delimiter, self._is_spaced, self._skipped, fault)
        for number, row in enumerate(self._above_footer(rows)):
            cells = row.cells
            is_header = cells[0].strip() == header[0] and _trimmed(cells) == _trimmed(header)
            # A list of words may hold "word".
            if is_header and may_have_headers and (width > 1 or not number):
                self._repeated_headers += bool(number or not self._header)
                continue
            if is_garbled("".join(cells)):
                fault(place(row.line), self.file.garbled)
            elif len(cells) == width:
                yield row
            elif len(cells) > width and _extent(cells) <= width:
                yield Row(row.line, cells[:width])
            else:
                found = f"{len(cells)} cell{'' if len(cells) == 1 else 's'}"
                fault(place(row.line), f"it has {found}, but the table has {width} columns")

    def _above_footer(self, rows: Iterator[Row]) -> Iterator[Row]:
        footer = self._options.skip_footer
        count = 1 if footer is None else whole_number("--skip-footer", footer)
        held: deque[Row] = deque()
        for row in rows:
            held.append(row)
            if len(held) > count:
                yield held.popleft()
        if held and footer is None:
            label, *rest = filter(None, map(str.strip, held[0].cells))
            if _TOTAL.fullmatch(label) and rest and all(map(is_number, rest)):
                raise DataError(
                    f"{self.file.place(held[0].line)} looks like a row of totals; --skip-footer 1 "
                    "leaves it out, and --skip-footer 0 keeps it."
                )
            yield held[0]

    def _parse(
        self,
        lines: Iterable[str],
        delimiter: str,
        is_spaced: bool,
        before: int,
        fault: Callable[[str, str], None],
    ) -> Iterator[Row]:
        """The rows that are not blank. Blank ones count only among others, not at the ends."""
        blanks: int | None = None
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if self._options.quotes else csv.QUOTE_NONE,
            skipinitialspace=is_spaced,
            strict=True,
        )
        while True:
            line = before + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                last = before + reader.line_num
                place = self.file.place(line) + (f" to line {last}" if last > line else "")
                fault(place, "a quote is not closed where its cell ends (see --no-quotes)")
                continue
            if cells and (cells[0].strip() or "".join(cells).strip()):
                self._blank_rows, blanks = self._blank_rows + (blanks or 0), 0
                yield Row(line, cells)
            elif blanks is not None:
                blanks += 1

    def _sample(
        self, lines: list[str], delimiter: str, is_spaced: bool, below: int = 0
    ) -> list[Row]:
        before = self._skipped + below
        return list(self._parse(lines, delimiter, is_spaced, before, lambda *fault: None))

    def _split(self, sample: list[str], delimiter: str) -> tuple[list[Row], bool]:
        """The sample's rows, and whether quoted cells follow a space, as in `a, "b,c"`."""
        plain, spaced = (self._sample(sample, delimiter, skips) for skips in (False, True))
        if [len(row.cells) for row in plain] == [len(row.cells) for row in spaced]:
            return plain, False

        def misfits(rows: list[Row]) -> int:
            """Lines that are in no row of the table's width."""
            width = len(self.names) or _usual_width(rows)
            fitting = ("".join(row.cells) for row in rows if len(row.cells) == width)
            return len(sample) - sum(1 + text.count("\n") for text in fitting)

        # With no names to give the width, cutting every row's quoted cell in two fits as well.
        is_unnamed = self._options.header is False and not self.names
        is_spaced = misfits(spaced) < misfits(plain) + is_unnamed
        return spaced if is_spaced else plain, is_spaced

    def _find_delimiter(self, sample: list[str]) -> str:
        """The one that gives the most rows of one width."""
        tables = {mark: self._split(sample, mark)[0] for mark in _DELIMITERS}
        scores = {}
        for mark, rows in tables.items():
            width = len(self.names) or _usual_width(rows)
            scores[mark] = sum(len(row.cells) == width for row in rows) if width > 1 else 0
        best = [mark for mark, score in scores.items() if score == max(scores.values())]
        if not scores[best[0]]:
            return "\t" if ".tsv" in self.file.path.name.lower() else ","
        if len(best) == 2 and best[0] == ",":
            cells = [cell for row in tables[best[1]][1:] for cell in row.cells if "," in cell]
            if best[1] == "\t" or (cells and all(map(is_number, cells))):
                return best[1]
        if len(best) > 1:
            raise DataError(
                f"{self.file.path} splits as evenly at each {_DELIMITERS[best[0]]} as at each "
                f"{_DELIMITERS[best[1]]}; say which with --delimiter."
            )
        return best[0]

    def _name_columns(self, rows: list[Row], has_header: bool) -> None:
        first, place = rows[0], self.file.place(rows[0].line)
        width = max(_extent(row.cells) for row in rows if len(row.cells) <= len(first.cells))
        if has_header:
            if is_garbled("".join(first.cells)):
                raise DataError(f"{place}: {self.file.garbled}.")
            if self._options.header is None and _is_like_the_rest(rows):
                raise DataError(
                    f"{place} looks like data rather than a header. Name the columns with "
                    "--columns or pass --no-header; or pass --header if it is one."
                    + (" If the header is above it, give --delimiter." * bool(self._title_lines))
                )
            if self._options.header is None and _is_a_second_header(rows[1:]):
                raise DataError(
                    f"{self.file.place(rows[1].line)} looks like units or a second header. Leave "
                    "out lines with --skip-rows (and --columns), or pass --header if it is data."
                )
            self._header = [cell.strip() for cell in first.cells]
        given = self.names or (self._header[:width] if self._header else [""] * width)
        self.names = [name or f"column_{number}" for number, name in enumerate(given, 1)]
        for name, count in Counter(self.names).items():
            if count > 1:
                raise DataError(
                    f"{place}: {count} columns are called {name!r}; rename them with "
                    "--header --columns."
                )


def _extent(cells: list[str]) -> int:
    return next((len(cells) - back for back, cell in enumerate(cells[::-1]) if cell.strip()), 0)


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells[: _extent(cells)]]


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _title_rows(rows: list[Row]) -> int:
    """A title is above the first full row, and is one cell, or is set off by a blank line."""
    width = _usual_width(rows)
    full = max(_extent(row.cells) for row in rows if len(row.cells) == width)
    count = 0
    for number, row in enumerate(rows[:-1]):
        extent = _extent(row.cells)
        is_comment = row.cells[0].startswith("#") and len(row.cells) != width
        if extent >= full and not is_comment:
            break
        is_set_off = rows[number + 1].line > row.line + 1 + "".join(row.cells).count("\n")
        is_short = extent == 1 or (len(row.cells) < width - 1)
        if (
            is_comment
            or (is_short and count == number)
            or (is_set_off and _are_names(rows, number))
        ):
            count = number + 1
    return count


def _may_have_a_title(rows: list[Row]) -> bool:
    """In a single column, a title is as wide as any row, and a blank may be a missing value."""
    if len(rows) < 3 or _usual_width(rows) > 1 or not _are_names(rows, 0):
        return False
    return rows[0].line + 1 < rows[1].line == rows[2].line - 1


def _are_names(rows: list[Row], above: int) -> bool:
    return not any(map(is_number, rows[above + 1].cells))


def _tops_of_numbers(rows: list[Row]) -> list[str]:
    """The first row's cell in each column that has only numbers below; "" for no value."""
    tops = []
    for place, top in enumerate(rows[0].cells):
        below = (_value(row.cells[place]) for row in rows[1:50] if place < len(row.cells))
        if (values := list(filter(None, below))) and all(map(is_number, values)):
            tops.append(_value(top))
    return tops


def _value(cell: str) -> str:
    return "" if cell.strip().lower() in USUAL_MARKERS else cell.strip()


def _is_like_the_rest(rows: list[Row]) -> bool:
    if tops := list(filter(None, _tops_of_numbers(rows))):
        return all(map(is_number, tops))
    return len(rows) == 1 and any(map(is_number, rows[0].cells))


def _is_a_second_header(rows: list[Row]) -> bool:
    tops = _tops_of_numbers(rows) if len(rows) > 2 else []
    return len(tops) > 1 and any(tops) and not any(map(is_number, rows[0].cells))
