"""Dates and times are stored as bare integers, so a feature's must all count the same unit."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from shardserve_client.errors import DataError


class Time(NamedTuple):
    path: Path
    name: str
    type: str
    unit: str


def require_one_unit(times: Iterable[Time]) -> None:
    firsts: dict[str, Time] = {}
    for time in times:
        if (first := firsts.setdefault(time.name, time)).unit != time.unit:
            raise DataError(
                f"{time.name!r} is {first.type} in {first.path}, but {time.type} in {time.path}. "
                "Save them in one unit, or leave it out with --select."
            )
