"""The source of a dataset's frames: a server, or the pipeline in this very process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ..specs import Spec
from .apply import Definitions
from .plan import Plan, WireView
from .schema import Schema
from .wire import Frame

CANNOT_JOIN = (
    "The sources of a mix must all come from the same servers, or all from shardserve.open."
)


@dataclass(frozen=True)
class Description:
    """The facts that the client needs about one snapshot."""

    name: str
    fingerprint: str
    records: int
    schema: Schema
    preset: Mapping[str, Spec]
    """Specs that the server's configuration gives the dataset."""
    refusal: str | None = None
    """The damage that keeps it from being read in batches."""
    roster: str | None = None
    """What a server needs to pick out these shards among newer ones. An older one gives none."""


class Frames(Protocol):
    """The batch frames of one plan, in order."""

    def __iter__(self) -> Iterator[Frame]: ...

    def abort(self) -> None:
        """From any thread: make the iteration end soon."""


class Source(Protocol):
    """A provider of frames and counts for the datasets that it holds."""

    def frames(self, plan: Plan) -> Frames: ...

    def transforms(self) -> Definitions: ...

    def count_records(self, view: WireView) -> int: ...

    def count_steps(self, plan: Plan) -> int: ...

    def statistics(self, request: bytes) -> Any:
        """The response of `POST /v1/statistics` to that body."""

    def locate(self, description: Description, index: int) -> str:
        """A record's file, number and offset, for an error message."""

    def join(self, other: "Source") -> "Source":
        """A source of the datasets of both, for a mix."""


def describe_place(file: str, record: int, offset: int) -> str:
    return f"{file}, record {record}, byte offset {offset}"
