"""The HTTP protocol, with the timeouts that uvicorn lacks for stalled requests and responses."""

import asyncio
import contextlib
import fcntl
import termios
from typing import Any, NamedTuple, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_DRAIN_SECONDS = 1.0
_EXTENSION = "shardserve.transport"


class Link(NamedTuple):
    """A request's transport, and an event that is set when its connection is lost."""

    transport: asyncio.Transport
    lost: asyncio.Event


class Protocol(HttpToolsProtocol):
    """Uvicorn's protocol, which also drops a stalled peer and gives each request its `Link`."""

    def __init__(self, *arguments: Any, stall_seconds: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timeout = max(stall_seconds, self.timeout_keep_alive)
        self._received = 0
        self._lost = asyncio.Event()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.client:  # Under `--host ::`, IPv4 peers come as mapped addresses.
            self.client = self.client[0].removeprefix("::ffff:"), self.client[1]
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)
        self._lost.set()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        scope = cast(dict[str, Any], self.scope)
        scope.setdefault("extensions", {})[_EXTENSION] = Link(self.transport, self._lost)

    def shutdown(self) -> None:
        """Streams are dropped rather than waited for: their clients resume."""
        super().shutdown()
        self.loop.call_later(_DRAIN_SECONDS, self.transport.abort)

    def _watch(self, before: object) -> None:
        """A response that is under way is left to `Body`, which knows whose turn it is."""
        cycle = self.cycle
        is_responding = cycle and not (cycle.more_body or cycle.response_complete)
        if is_responding and not self.transport.is_closing():
            progress = None
        elif (progress := (self._received, backlog(self.transport))) == before:
            self.transport.abort()
        self._timer = self.loop.call_later(self._timeout, self._watch, progress)


def link_of(scope: Scope) -> Link | None:
    """None under any other ASGI server."""
    extensions: dict[str, Link] = scope.get("extensions") or {}
    return extensions.get(_EXTENSION)


def backlog(transport: asyncio.Transport) -> object:
    """Changes whenever the peer takes something.

    The transport's own buffer does not: it stands still while megabytes leave the kernel's, and
    under TLS, while a whole write leaves the buffer beneath it.
    """
    in_kernel = None
    with contextlib.suppress(OSError, ValueError, TypeError):
        in_kernel = fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
    return transport.get_write_buffer_size(), in_kernel
