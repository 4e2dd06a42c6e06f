"""A channel: the connections over which one server sends a plan's frames.

With several, each asks for one step in so many and they are read in turn, on one thread. The
server's workers build, and the kernel receives, for all of them at once.
"""

import contextlib
import json
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import cycle

from ..core import compressed, views, wire
from ..core.plan import Plan, ResumePoint
from ..core.schedule import MAX_EVERY
from ..errors import MismatchError, ShardserveError, from_problem
from ..stats import ReceivedFrame
from .endpoint import BusyError, Endpoint, FrameBody
from .negotiation import send_pinned
from .retry import FAULTS
from .tuning import Tuner

if sys.platform != "win32":
    import fcntl
    import termios

_ENCODED = ("Image", "Video", "Audio")
_CHECK_SECONDS = 0.1
_BACKLOG_SECONDS = 0.025


class Channel:
    """A reader of one plan at a time from one server, in the way that its tuner finds best."""

    def __init__(self, endpoint: Endpoint, takes_pins: bool) -> None:
        self.endpoint = endpoint
        self.is_aborted = False
        self.overlap = 1
        self._takes_pins = takes_pins
        self._tuner = Tuner(endpoint.compress)
        self._sockets: list[socket.socket] = []

    def frames(self, plan: Plan) -> Iterator[ReceivedFrame]:
        """The plan's frames. Each change of setting asks anew, from the exact step."""
        tuner, done, last = self._tuner, 0, None
        tuner.max_connections = min(tuner.max_connections, MAX_EVERY // plan.every)
        while done != plan.steps:
            start = ResumePoint.after(last, plan.every) if last else plan.start
            rest = replace(plan, start=start, steps=plan.steps and plan.steps - done)
            setting = tuner.setting
            requests = [
                self._request(p, setting.compress) for p in _dealt(rest, setting.connections)
            ]
            try:
                for request in cycle(requests):
                    if not (frame := next(request, None)):
                        return
                    done, last = done + 1, frame.metadata
                    tuner.add(frame, time.perf_counter())
                    yield frame
                    if tuner.setting != setting:
                        break
            except FAULTS:
                if len(requests) == 1 or self.is_aborted:
                    raise
                tuner.fall_back(time.perf_counter())  # An error that is real will come again.
            finally:
                self._sockets = []
                for request in requests:
                    request.close()

    def abort(self) -> None:
        """From any thread: make the present requests fail soon."""
        self.is_aborted = True
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _request(self, plan: Plan, compress: bool) -> Generator[ReceivedFrame, None, None]:
        """The frames of one request, each checked to be the one that was asked for."""
        if plan.is_empty or self.is_aborted:
            return
        after = f"{plan.start.epoch}:{plan.start.position}"
        fingerprint = views.fingerprint(plan.view.document)
        is_decoded = plan.decode and any(s.get("spec") in _ENCODED for s in plan.features.values())
        began = time.perf_counter()

        def post(request: bytes) -> tuple[str, FrameBody]:
            response = self.endpoint.stream(request, self._connected, compress)
            return wire.plan_id(request), stack.enter_context(response)

        with contextlib.ExitStack() as stack:
            plan_id, body = send_pinned(self.endpoint, plan, self._takes_pins, post)
            self._tuner.workers, self.overlap = body.workers, body.overlap
            receiver = _Receiver(body, self._sockets[-1] if self._sockets else None)
            while True:
                frame = receiver.receive(began)
                get = frame.metadata.get
                if (version := get("version")) != wire.VERSION:
                    raise ShardserveError(f"This client cannot read version {version} frames.")
                if get("plan") != plan_id or get("after") != after:
                    raise wire.FrameError("a frame belongs to another request, or is out of turn")
                if get("fingerprint") != fingerprint:
                    raise MismatchError("The server sent a frame of other data.")
                if get("kind") == "end":
                    return
                if get("kind") == "error":
                    error = from_problem(json.loads(frame.metadata["error"]))
                    is_busy = error.status == BusyError.status
                    raise BusyError(str(error), error.code) if is_busy else error
                after = f"{get('next_epoch')}:{get('next_position')}"
                frame.is_decoded, frame.report_stalled = is_decoded, self._tuner.report_stalled
                yield frame
                began = time.perf_counter()

    def _connected(self, sock: socket.socket) -> None:
        self._sockets.append(sock)
        if self.is_aborted:
            self.abort()
        with contextlib.suppress(OSError):
            if sock.getsockname()[0] == sock.getpeername()[0]:
                # On one machine, a connection is of use only with a core for each of its ends.
                self._tuner.max_connections = min(self._tuner.max_connections, _cores() // 2)


class _Receiver:
    """A reader of a response's frames, which times them.

    A server sends whole frames. So a wait for a frame to begin is the server's doing, and one for
    the rest is the link's, unless bytes are piling up unread.
    """

    def __init__(self, body: FrameBody, sock: socket.socket | None) -> None:
        self._body, self._socket = body, sock
        self._is_backlogged = False
        self._checked_at, self._unchecked = time.perf_counter(), 0
        self._first_byte = self._reading = 0.0
        self._size = self._plain_size = 0
        self._read_plain: Callable[[memoryview], int] = (
            compressed.Decompressor(self._read_wire) if body.is_compressed else self._read_wire
        )

    def receive(self, began: float) -> ReceivedFrame:
        self._first_byte = self._reading = 0.0
        self._size = self._plain_size = 0
        frame = wire.read_frame(self._read)
        now, first_byte = time.perf_counter(), self._first_byte or began
        self._unchecked += self._size
        if (seconds := now - self._checked_at) > _CHECK_SECONDS:
            self._is_backlogged = self._backlog() > self._unchecked / seconds * _BACKLOG_SECONDS
            self._checked_at, self._unchecked = now, 0
        return ReceivedFrame(
            frame.metadata,
            frame.tensors,
            size=self._size,
            plain_size=self._plain_size,
            server_seconds=first_byte - began,
            network_seconds=now - first_byte,
            link_seconds=0 if self._is_backlogged else self._reading,
        )

    def _read(self, memory: memoryview) -> int:
        self._plain_size += (count := self._read_plain(memory))
        return count

    def _read_wire(self, memory: memoryview) -> int:
        began = time.perf_counter()
        self._size += (count := self._body.readinto(memory))
        if self._first_byte:
            self._reading += time.perf_counter() - began
        else:
            self._first_byte = time.perf_counter()
        return count

    def _backlog(self) -> int:
        """The bytes that have arrived and are unread, as when this thread waits for the GIL."""
        if sys.platform != "win32" and self._socket:
            with contextlib.suppress(OSError, ValueError):
                count = fcntl.ioctl(self._socket, termios.FIONREAD, bytes(4))
                return int.from_bytes(count, sys.byteorder)
        return 0


def _dealt(plan: Plan, count: int) -> Iterator[Plan]:
    """Plans whose steps, taken in turn, are those of `plan`."""
    for turn in range(min(count, plan.steps or count)):
        start = plan.start._replace(skip=plan.start.skip + turn * plan.every)
        steps = plan.steps and math.ceil((plan.steps - turn) / count)
        yield replace(plan, start=start, every=plan.every * count, steps=steps)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
