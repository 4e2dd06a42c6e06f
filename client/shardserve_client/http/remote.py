"""A server, or several replicas of one, as the source of datasets and frames."""

import math
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..core import views, wire
from ..core.schema import schema_from_json
from ..core.source import CANNOT_JOIN, Description, Frames, Plan, Source, describe_place
from ..core.state import bookmark_after, bookmark_of, resume_plan
from ..errors import NotFoundError, RecordIndexError, RequestError, UnavailableError
from ..specs import spec_from_json
from .connection import Connection
from .exchange import Exchange
from .negotiation import dataset_path, send_pinned
from .replicas import SpreadFrames
from .retry import FAULTS, Retrier

_FIRST_TRY_SECONDS = 2.0


class RemoteSource:
    def __init__(self, connections: Sequence[Connection], retry_seconds: float) -> None:
        self.connections = list(connections)
        """Those that answer well come first."""
        self.retry_seconds = retry_seconds
        self._takes_pins = False

    def names(self) -> list[str]:
        return [dataset["name"] for dataset in self._ask("v1/datasets")["datasets"]]

    def describe(self, name: str, fingerprint: str | None, wait: float | None) -> Description:
        """Waits up to `wait` seconds, or without end, while the dataset is being indexed."""
        path, began = dataset_path(name), time.monotonic()
        while (dataset := self._ask(path))["status"] == "indexing":
            waited = time.monotonic() - began
            if wait is not None and waited >= wait:
                raise UnavailableError(
                    f"{name!r} is still being indexed: {dataset['progress']:.0%} done.", "indexing"
                )
            self._demote(self.connections[0])
            time.sleep(min(0.02 + waited / 10, 1.0))
        schema = self._ask(f"{path}/schema", fingerprint=fingerprint)
        self._takes_pins = schema.get("takes_pins", False)
        preset = {name: spec_from_json(spec) for name, spec in schema["preset"].items()}
        found = schema["fingerprint"]
        refusal = dataset.get("error") if dataset.get("fingerprint") == found else None
        return Description(
            name, found, schema["records"], schema_from_json(schema), preset, refusal
        )

    def frames(self, plan: Plan) -> Frames:
        if len(self.connections) > 1:
            return SpreadFrames(self.connections, plan, self.retry_seconds, self._takes_pins)
        return RemoteFrames(self.connections[0], plan, self.retry_seconds, self._takes_pins)

    def count(self, question: dict[str, Any]) -> int:
        path = "v1/count/steps" if "view" in question else "v1/count/records"
        if not self._takes_pins and views.splits_overlap(question):
            warnings.warn(
                "This server is too old to check that the parts of a mix share no record. "
                "Split the dataset first, and mix the parts.",
                stacklevel=2,
            )
        try:
            return int(self._ask(path, question)["count"])
        except NotFoundError as error:
            if error.code == RecordIndexError.code:
                raise RecordIndexError(str(error)) from None
            raise

    def locate(self, description: Description, index: int) -> str:
        path = f"{dataset_path(description.name)}/records/{index}/place"
        for connection in self.connections:
            try:
                place = connection.ask(path, fingerprint=description.fingerprint)
            except FAULTS:
                continue
            return describe_place(place["shard"], place["record"], int(place["offset"]))
        return f"{description.name}, record {index}"

    def join(self, other: Source) -> Source:
        if not isinstance(other, RemoteSource) or {*other._urls} != {*self._urls}:
            raise RequestError(CANNOT_JOIN)
        return self

    @property
    def _urls(self) -> list[str]:
        return [connection.address.url for connection in self.connections]

    def _ask(self, path: str, body: Any = None, **query: Any) -> Any:
        """The first answer. A silent replica gets little time at first: others may answer."""
        retrier = Retrier(self._urls, self.retry_seconds)
        due = dict.fromkeys(self.connections, 0.0)
        patience = dict.fromkeys(due, _FIRST_TRY_SECONDS if len(due) > 1 else math.inf)
        while True:
            connection = min(due, key=due.__getitem__)
            time.sleep(max(due[connection] - time.monotonic(), 0))
            try:
                timeout = patience[connection]
                send = partial(connection.ask, path, patience=timeout, **query)
                if body is None:
                    return send()
                return send_pinned(connection, body, self._takes_pins, send, timeout)
            except FAULTS as error:
                pause = retrier.pause_after(connection.address.url, error)
                if getattr(error, "code", None) != "computing":
                    self._demote(connection)
                    due[connection] = time.monotonic() + pause
                    patience[connection] *= 2
                if all(due.values()):  # A wrong name or token need not wait for a dead replica.
                    for fault in retrier.faults.values():
                        if getattr(fault, "status", None) in (401, 404):
                            raise fault from None

    def _demote(self, connection: Connection) -> None:
        self.connections = sorted(self.connections, key=lambda other: other is connection)


class RemoteFrames:
    """A plan's frames. Whatever interrupts them, they go on from the exact place."""

    def __init__(
        self, connection: Connection, plan: Plan, retry_seconds: float, takes_pins: bool = True
    ) -> None:
        self._takes_pins = takes_pins
        self._connection = connection
        self._plan = plan
        self._retrier = Retrier([connection.address.url], retry_seconds)
        self._aborted = threading.Event()
        self._exchange = Exchange(connection, None)

    def __iter__(self) -> Iterator[wire.Frame]:
        plan, url = self._plan, self._connection.address.url
        bookmark, steps = bookmark_of(plan), plan.get("steps")
        while True:
            request = resume_plan({**plan, "steps": steps}, bookmark)
            self._exchange, frame = Exchange(self._connection, request, self._takes_pins), None
            if self._aborted.is_set():
                return
            try:
                for frame in self._exchange:
                    self._retrier.progressed(url)
                    frame.retries = self._retrier.take_count()
                    steps = steps and steps - 1
                    yield frame
                return
            except FAULTS as error:
                if frame:
                    bookmark = bookmark_after(frame, plan.get("every", 1))
                if not self._aborted.is_set():
                    self._aborted.wait(self._retrier.pause_after(url, error))

    def abort(self) -> None:
        self._aborted.set()
        self._exchange.abort()
