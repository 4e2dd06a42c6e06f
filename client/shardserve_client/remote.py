"""A server as the source of datasets and frames."""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx

from . import wire
from .connection import Busy, Connection
from .errors import MismatchError, ShardserveError, UnavailableError, from_problem
from .retry import TRANSIENT, Retrier
from .schedule import Cursor
from .schema import schema_from_json
from .source import Description, Plan, describe_place
from .specs import spec_from_json
from .stream import cursor_after, resume_plan


class RemoteSource:
    def __init__(self, connection: Connection, retry_seconds: float) -> None:
        self.connection = connection
        self.retry_seconds = retry_seconds

    def names(self) -> list[str]:
        return [dataset["name"] for dataset in self._get("v1/datasets")["datasets"]]

    def describe(self, name: str, fingerprint: str | None, wait: float | None) -> Description:
        """Waits up to `wait` seconds, or without end, while the dataset is being indexed."""
        path, began = _dataset_path(name), time.monotonic()
        while (dataset := self._get(path))["status"] == "indexing":
            waited = time.monotonic() - began
            if wait is not None and waited >= wait:
                raise UnavailableError(
                    f"{name!r} is still being indexed: {dataset['progress']:.0%} done.", "indexing"
                )
            time.sleep(min(0.02 + waited / 10, 1.0))
        schema = self._get(f"{path}/schema", fingerprint=fingerprint)
        preset = {name: spec_from_json(spec) for name, spec in schema["preset"].items()}
        return Description(
            name, schema["fingerprint"], schema["records"], schema_from_json(schema), preset
        )

    def frames(self, plan: Plan) -> "RemoteFrames":
        return RemoteFrames(self.connection, plan, self.retry_seconds)

    def locate(self, description: Description, index: int) -> str:
        path = f"{_dataset_path(description.name)}/records/{index}/place"
        try:
            place = self.connection.get(path, fingerprint=description.fingerprint)
        except (ShardserveError, httpx.TransportError):
            return f"{description.name}, record {index}"
        return describe_place(place["shard"], place["record"], int(place["offset"]))

    def _get(self, path: str, **query: Any) -> Any:
        retrier = Retrier(self.connection.address.url, self.retry_seconds)
        while True:
            try:
                return self.connection.get(path, **query)
            except TRANSIENT as error:
                retrier.pause_after(error)


class RemoteFrames:
    """A plan's frames. Whatever interrupts them, they go on from the exact place."""

    def __init__(self, connection: Connection, plan: Plan, retry_seconds: float) -> None:
        self._connection = connection
        self._plan = plan
        self._aborted = threading.Event()
        self._retrier = Retrier(connection.address.url, retry_seconds, self._aborted)
        self._socket: socket.socket | None = None

    def __iter__(self) -> Iterator[wire.Frame]:
        plan = self._plan
        cursor, steps = Cursor(plan["epoch"], plan.get("position", 0)), plan.get("steps")
        while not self._aborted.is_set() and steps != 0:
            request = {**resume_plan(plan, cursor), "steps": steps}
            if request["epochs"] is not None and request["epochs"] <= 0:
                return
            try:
                for frame in self._request(request, cursor):
                    self._retrier.progressed()
                    cursor, steps = cursor_after(frame), steps and steps - 1
                    yield frame
                return
            except TRANSIENT as error:
                self._retrier.pause_after(error)

    def abort(self) -> None:
        self._aborted.set()
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _connected(self, sock: socket.socket) -> None:
        self._socket = sock
        if self._aborted.is_set():
            self.abort()

    def _request(self, plan: Plan, cursor: Cursor) -> Iterator[wire.Frame]:
        body = json.dumps(plan).encode()
        expected, fingerprint = wire.plan_id(body), plan["view"]["fingerprint"]
        with self._connection.stream(body, self._connected) as readinto:
            while True:
                frame = wire.read_frame(readinto)
                says = frame.metadata.get
                if says("version") != wire.VERSION:
                    raise ShardserveError(
                        f"This client cannot read version {says('version')} frames."
                    )
                if says("plan") != expected or says("after") != f"{cursor[0]}:{cursor[1]}":
                    raise wire.FrameError("a frame answers another request, or is out of turn")
                if says("fingerprint") != fingerprint:
                    raise MismatchError("The server sent a frame of other data.")
                if says("kind") == "end":
                    return
                if says("kind") == "error":
                    error = from_problem(json.loads(frame.metadata["error"]))
                    raise Busy(str(error), error.code) if error.status == Busy.status else error
                cursor = cursor_after(frame)
                yield frame


def _dataset_path(name: str) -> str:
    return f"v1/datasets/{quote(str(name), safe='')}"
