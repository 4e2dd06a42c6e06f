"""One request for frames, each checked to be the one that was asked for."""

import contextlib
import json
import socket
from collections.abc import Callable, Iterator
from time import perf_counter

from ..core import views, wire
from ..core.source import Plan
from ..errors import MismatchError, ShardserveError, from_problem
from ..stats import ReceivedFrame
from .connection import Busy, Connection
from .negotiation import send_pinned


class Exchange:
    """Without a plan, there are no frames."""

    def __init__(self, connection: Connection, plan: Plan | None, takes_pins: bool = True) -> None:
        self._takes_pins = takes_pins
        self.is_aborted = False
        self._connection = connection
        self._plan = plan
        self._socket: socket.socket | None = None

    def __iter__(self) -> Iterator[ReceivedFrame]:
        if not (plan := self._plan) or plan.get("steps") == 0 or self.is_aborted:
            return
        after = f"{plan['epoch']}:{plan['position']}"
        fingerprint = views.joint_fingerprint(views.fingerprints(plan["view"]))
        began = perf_counter()

        def post(sent: Plan) -> tuple[str, Callable[[memoryview], int]]:
            body = json.dumps(sent).encode()
            response = self._connection.stream(body, self._connected)
            return wire.plan_id(body), stack.enter_context(response)

        with contextlib.ExitStack() as stack:
            expected, readinto = send_pinned(self._connection, plan, self._takes_pins, post)
            while True:
                frame = _receive(readinto, began)
                says = frame.metadata.get
                if says("version") != wire.VERSION:
                    raise ShardserveError(
                        f"This client cannot read version {says('version')} frames."
                    )
                if says("plan") != expected or says("after") != after:
                    raise wire.FrameError("a frame answers another request, or is out of turn")
                if says("fingerprint") != fingerprint:
                    raise MismatchError("The server sent a frame of other data.")
                if says("kind") == "end":
                    return
                if says("kind") == "error":
                    error = from_problem(json.loads(frame.metadata["error"]))
                    raise Busy(str(error), error.code) if error.status == Busy.status else error
                after = f"{says('next_epoch')}:{says('next_position')}"
                yield frame
                began = perf_counter()

    def abort(self) -> None:
        """From any thread: make the iteration fail soon."""
        self.is_aborted = True
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _connected(self, sock: socket.socket) -> None:
        self._socket = sock
        if self.is_aborted:
            self.abort()


def _receive(readinto: Callable[[memoryview], int], began: float) -> ReceivedFrame:
    heard, size = 0.0, 0

    def read(memory: memoryview) -> int:
        nonlocal heard, size
        count = readinto(memory)
        heard, size = heard or perf_counter(), size + count
        return count

    frame = wire.read_frame(read)
    return ReceivedFrame(frame.metadata, frame.tensors, size, heard - began, perf_counter() - heard)
