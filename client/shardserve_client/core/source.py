"""Where a dataset's frames come from: a server, or the pipeline in this very process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ..specs import Spec
from .schema import Schema
from .wire import Frame

PLAN_VERSION = 1

CANNOT_JOIN = (
    "The sources of a mix must all come from the same servers, or all from shardserve.open."
)

Plan = dict[str, Any]
"""The body of `POST /v1/batches`."""


@dataclass(frozen=True)
class Description:
    """What the client must know of one snapshot."""

    name: str
    fingerprint: str
    records: int
    schema: Schema
    preset: Mapping[str, Spec]
    """Specs that the server's configuration gives the dataset."""
    refusal: str | None = None
    """The damage that keeps it from being read in batches."""


class Frames(Protocol):
    """The batch frames of one plan, in order."""

    def __iter__(self) -> Iterator[Frame]: ...

    def abort(self) -> None:
        """From any thread: make the iteration end soon."""


class Source(Protocol):
    def frames(self, plan: Plan) -> Frames: ...

    def count(self, question: dict[str, Any]) -> int:
        """The records of a view, or the steps of a plan."""

    def locate(self, description: Description, index: int) -> str:
        """A record's file, number and offset, for an error message."""

    def join(self, other: "Source") -> "Source":
        """A source of the datasets of both, for a mix."""


def describe_place(file: str, record: int, offset: int) -> str:
    return f"{file}, record {record}, byte offset {offset}"
