"""Two things that ASGI lacks: writing without a copy, and dropping a reader that has stalled."""

import asyncio
from collections.abc import Callable, Sequence

from starlette.types import Scope, Send

from shardserve_client.wire import Piece

from . import metrics
from .protocol import backlog, link_of

_CHECK_SECONDS = 0.25
_FLUSH = {"type": "http.response.body", "body": b"", "more_body": True}
_HELD_BYTES = 2


class Unfinished(bytes):
    """A piece whose end is held back until the next write, so that a stream in a format with no
    end marker never stops where a whole one might."""


class LastWords(bytes):
    """A piece after which the connection is closed with the response unfinished, so that any
    HTTP client knows that the stream failed."""


class Body:
    """A chunked response's body. Under any other ASGI server it falls back on plain `send`."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._send = send
        self._held = b""
        self._link = link_of(scope)

    async def write(self, pieces: Sequence[Piece], patience: Callable[[], float]) -> bool:
        """Returns once the socket has taken the pieces: False if the reader has gone or stalled.

        `patience` says, whenever asked, for how many seconds the reader may take nothing.
        """
        pieces = self._hold_back(pieces)
        if not (size := sum(map(len, pieces))):
            return True
        if self._link is None:
            try:
                await asyncio.wait_for(self._send({**_FLUSH, "body": b"".join(pieces)}), patience())
            except (TimeoutError, OSError):
                return False
            return not isinstance(pieces[-1], LastWords)

        transport, lost = self._link
        if not transport.is_closing():
            transport.writelines([b"%x\r\n" % size, *pieces, b"\r\n"])
        idle, unsent = 0.0, None
        while not transport.is_closing() and transport.get_write_buffer_size():
            try:
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._send(_FLUSH)  # Uvicorn holds this until the socket has drained.
                break
            except TimeoutError:
                before, unsent = unsent, backlog(transport)
                idle = idle + _CHECK_SECONDS if unsent == before else 0
                if idle >= patience():
                    metrics.errors.labels("reader_stalled").inc()
                    transport.abort()
        if transport.is_closing():
            transport.abort()  # A reader that has only half closed would keep what is unsent.
        elif isinstance(pieces[-1], LastWords):
            transport.close()
        else:
            return True
        await lost.wait()  # Until uvicorn hears of it, it would take us for unfinished.
        return False

    async def end(self) -> None:
        await self._send({**_FLUSH, "more_body": False})

    def _hold_back(self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        if self._held:
            pieces, self._held = [self._held, *pieces], b""
        if not pieces or not isinstance(pieces[-1], Unfinished):
            return pieces
        if len(pieces[-1]) < _HELD_BYTES:
            pieces = [b"".join(pieces)]
        self._held = bytes(pieces[-1][-_HELD_BYTES:])
        return [*pieces[:-1], memoryview(pieces[-1])[:-_HELD_BYTES]]
