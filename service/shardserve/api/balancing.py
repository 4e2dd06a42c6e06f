"""The balancing of connections among workers.

Left to race for one listening socket, the same few workers win most connections, and a stream
stays where it began. So each worker publishes its load in shared memory, and leaves a connection
to the one with the fewest requests in progress, or among equals, to the one that accepted least
recently.
"""

import asyncio
import ctypes
import itertools
import socket
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.sharedctypes import RawArray
from ssl import SSLContext
from typing import Any, cast

import numpy as np
import uvloop

from .protocol import Protocol

_SLOTS = 2048
_POLL_SECONDS = 0.001
_TURN_SECONDS = 0.1
"""A worker that leaves a connection waiting for so long is passed over until it next runs."""
_START_SECONDS = 5.0
_ERROR_SECONDS = 0.1


class LoopFactory:
    """The factory of workers' event loops, as the parent holds it. Each pickle gets a new slot."""

    def __init__(self, workers: int) -> None:
        self._workers, self._slots = workers, itertools.cycle(range(_SLOTS))
        self._table = RawArray(ctypes.c_double, [np.inf] * _SLOTS + [0] * _SLOTS)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_Loop, self._table, next(self._slots), self._workers)


class _Loop(uvloop.Loop):
    """An event loop whose one server is an `Acceptor`."""

    def __init__(self, table: Any, slot: int, workers: int) -> None:
        super().__init__()
        self.acceptor = Acceptor(cast(asyncio.AbstractEventLoop, self), table, slot, workers)

    async def create_server(  # type: ignore[override]
        self, factory: Callable[[], Protocol], sock: socket.socket, ssl: SSLContext | None, **_: Any
    ) -> "Acceptor":
        self.acceptor.start(factory, sock, ssl)
        return self.acceptor


class BalancedProtocol(Protocol):
    """The protocol of a worker. A connection that is idle between requests is not load."""

    def on_message_begin(self) -> None:
        cast(_Loop, self.loop).acceptor.set_busy(self, True)
        super().on_message_begin()

    def on_response_complete(self) -> None:
        cast(_Loop, self.loop).acceptor.set_busy(self, False)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        cast(_Loop, self.loop).acceptor.set_busy(self, False)
        super().connection_lost(exc)


class Acceptor:
    """One worker's side of the listening socket. A race between workers only costs balance."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, table: Any, slot: int, workers: int
    ) -> None:
        self._loop, self._slot, self._workers = loop, slot, workers
        self._loads, self._accepted_at = np.frombuffer(table).reshape(2, _SLOTS)
        self._busy: set[Protocol] = set()
        self._connecting: set[asyncio.Task[None]] = set()
        self._latest = self._waiting_since = 0.0
        self._is_closed = False

    def start(
        self, factory: Callable[[], Protocol], listener: socket.socket, ssl: SSLContext | None
    ) -> None:
        self._factory, self._listener, self._ssl = factory, listener, ssl
        listener.setblocking(False)
        self._started_at = self._accepted_at[self._slot] = time.monotonic()
        self._publish()
        self._listen()

    def close(self) -> None:
        self._is_closed = True
        self._loop.remove_reader(self._listener.fileno())
        self._publish()

    async def wait_closed(self) -> None:
        for task in self._connecting:
            task.cancel()

    def set_busy(self, protocol: Protocol, is_busy: bool) -> None:
        (self._busy.add if is_busy else self._busy.discard)(protocol)
        self._publish()

    def _publish(self) -> None:
        self._loads[self._slot] = np.inf if self._is_closed else len(self._busy)

    def _listen(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listener.fileno(), self._on_connection)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(seconds, self._listen)

    def _on_connection(self) -> None:
        self._publish()
        if not self._has_turn(time.monotonic()):
            self._pause(_POLL_SECONDS)
            return
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # Out of descriptors, which another worker may not be.
            self._loads[self._slot] = np.inf
            self._pause(_ERROR_SECONDS)
            return
        self.set_busy(protocol := self._factory(), True)
        self._accepted_at[self._slot] = time.monotonic()
        self._connecting.add(task := self._loop.create_task(self._connect(protocol, connection)))
        task.add_done_callback(self._connecting.discard)

    def _has_turn(self, now: float) -> bool:
        # Or the first to start would take every client that had been waiting for the server.
        is_starting = np.count_nonzero(self._accepted_at) < self._workers
        if is_starting and now < self._started_at + _START_SECONDS:
            return False
        if (latest := self._accepted_at.max()) != self._latest:
            self._latest, self._waiting_since = latest, now
        loads = self._loads.copy()  # The other workers write to it.
        least = np.flatnonzero(loads == loads.min())
        chosen = least[self._accepted_at[least].argmin()]
        if chosen != self._slot and now > self._waiting_since + _TURN_SECONDS:
            self._loads[chosen] = np.inf
        return bool(chosen == self._slot)

    async def _connect(self, protocol: Protocol, connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(lambda: protocol, connection, ssl=self._ssl)
        except OSError:  # As when a TLS handshake fails.
            self.set_busy(protocol, False)
            connection.close()
