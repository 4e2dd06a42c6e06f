"""The body of a stream: written without a copy, and without keeping memory that others need."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NoReturn

from starlette.types import Scope, Send
from xxhash import xxh3_128

from shardserve_client.core.wire import Piece

from . import metrics
from .protocol import backlog, link_of

_CHECK_SECONDS = 0.1
_MORE = {"type": "http.response.body", "body": b"", "more_body": True}
_HELD_BYTES = 2
_MAX_BUFFERS = 1024
_ASGI_BYTES, _TLS_BYTES = 4 << 20, 256 << 10
"""How much is copied at a time for ASGI's `send`, and for TLS."""


class Unfinished(bytes):
    """A piece whose end is held back until the next write, so that a stream in a format with no
    end marker never stops where a whole one might."""


class Fatal(bytes):
    """A piece after which the connection is closed with the response unfinished, so that any
    HTTP client knows that the stream failed."""


class Disconnected(Exception):
    """The reader has gone, or has been dropped."""


class Body:
    """A chunked response's body. Under any other ASGI server it falls back on plain `send`.

    Pieces go straight to the socket, or else in small copies to the transport. So a write can
    be suspended at any byte, its pieces freed, and the rest sent once they are built again.
    """

    def __init__(self, scope: Scope, send: Send, stall_seconds: float) -> None:
        self._send = send
        self._stall_seconds = stall_seconds
        self._link = link_of(scope)
        self._unsent: deque[Piece] = deque()
        self._held = self._held_before = b""
        self._suspended: tuple[int, bytes] | None = None  # The size and hash of what was unsent.
        self._descriptor: int | None = None
        transport = self._link.transport if self._link else None
        if transport and not (transport.is_closing() or transport.get_extra_info("ssl_object")):
            self._descriptor = transport.get_extra_info("socket").fileno()
            transport.set_write_buffer_limits(0)

    async def write(
        self, pieces: Sequence[Piece], on_wait: Callable[[], None] = lambda: None
    ) -> bool:
        """Send the pieces, calling `on_wait` now and then while the reader keeps them waiting.

        False if that called `suspend`: the reader is ready again, for the same pieces built anew.
        """
        is_fatal = bool(pieces) and isinstance(pieces[-1], Fatal)
        if not self._suspended:
            self._held_before = self._held
        self._queue(pieces)
        if suspended := self._suspended:
            self._suspended = None
            self._take(sum(map(len, self._unsent)) - suspended[0])
            if self._summary() != suspended:
                await self._drop()
        while self._unsent:
            await self._write_some(on_wait)
            if self._unsent:
                on_wait()
        if is_fatal and not self._suspended:
            await self._drop(flushes=True)
        return not self._suspended

    def suspend(self) -> None:
        """Let go of what is unsent."""
        if self._unsent:
            self._suspended = self._summary()
            self._unsent.clear()

    async def end(self) -> None:
        await self._send({**_MORE, "more_body": False})

    def _queue(self, pieces: Sequence[Piece]) -> None:
        pieces, self._held = [self._held_before, *pieces] if self._held_before else pieces, b""
        if pieces and isinstance(pieces[-1], Unfinished):
            if len(pieces[-1]) < _HELD_BYTES:
                pieces = [b"".join(pieces)]
            self._held = bytes(pieces[-1][-_HELD_BYTES:])
            pieces = [*pieces[:-1], memoryview(pieces[-1])[:-_HELD_BYTES]]
        if size := sum(map(len, pieces)):
            self._unsent.extend([b"%x\r\n" % size, *pieces, b"\r\n"] if self._link else pieces)

    def _take(self, size: int) -> list[Piece]:
        """Remove up to `size` bytes from the front of what is unsent."""
        unsent, taken = self._unsent, []
        while unsent and len(unsent[0]) <= size:
            taken.append(unsent.popleft())
            size -= len(taken[-1])
        if unsent and size > 0:
            taken.append(memoryview(unsent[0])[:size])
            unsent[0] = memoryview(unsent[0])[size:]
        return taken

    def _summary(self) -> tuple[int, bytes]:
        digest = xxh3_128()
        for piece in self._unsent:
            digest.update(piece)
        return sum(map(len, self._unsent)), digest.digest()

    async def _write_some(self, on_wait: Callable[[], None]) -> None:
        if self._link is None:
            return await self._deliver(b"".join(self._take(_ASGI_BYTES)), on_wait)
        transport = self._link.transport
        if transport.is_closing():
            await self._drop()
        if self._descriptor is None:
            transport.write(b"".join(self._take(_TLS_BYTES)))
        if self._descriptor is None or transport.get_write_buffer_size():
            await self._deliver(b"", on_wait)  # Uvicorn holds this while the socket is full.
        elif not self._write_directly(self._descriptor):
            await self._pump(self._descriptor, on_wait)

    def _write_directly(self, descriptor: int) -> bool:
        """Write what the socket takes, without the GIL. False if some has to wait for room."""
        try:
            self._take(os.writev(descriptor, [*islice(self._unsent, _MAX_BUFFERS)]))
        except BlockingIOError:
            pass
        except OSError:
            assert self._link
            self._link.transport.abort()
            return True
        return not self._unsent

    async def _pump(self, descriptor: int, on_wait: Callable[[], None]) -> None:
        """Write whenever the socket has room, until nothing is unsent."""
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        try:
            own = os.dup(descriptor)  # The event loop lets only the transport watch the original.
        except OSError:  # The process is out of descriptors.
            await self._drop()

        def write() -> None:
            if not done.done() and self._write_directly(own):
                done.set_result(None)

        try:
            loop.add_writer(own, write)
            await self._wait(done, on_wait)
        finally:
            loop.remove_writer(own)
            os.close(own)

    async def _deliver(self, data: bytes, on_wait: Callable[[], None]) -> None:
        await self._wait(asyncio.ensure_future(self._send({**_MORE, "body": data})), on_wait)

    async def _wait(self, sending: asyncio.Future[None], on_wait: Callable[[], None]) -> None:
        """Wait for a write, and drop a reader that takes nothing for `stall_seconds`."""
        try:
            moved, state = time.monotonic(), None
            while not (await asyncio.wait([sending], timeout=_CHECK_SECONDS))[0]:
                on_wait()
                if self._link and self._link.transport.is_closing():
                    await self._drop()
                unsent = sum(map(len, self._unsent))
                before, state = state, (unsent, self._link and backlog(self._link.transport))
                if state != before:
                    moved = time.monotonic()
                elif time.monotonic() - moved >= self._stall_seconds:
                    metrics.errors.labels("reader_stalled").inc()
                    await self._drop()
            sending.result()
        except OSError:
            raise Disconnected from None
        finally:
            sending.cancel()

    async def _drop(self, flushes: bool = False) -> NoReturn:
        if self._link:
            transport, lost = self._link
            transport.close() if flushes else transport.abort()
            await lost.wait()  # Until uvicorn hears of it, it would take us for unfinished.
        raise Disconnected
