"""An httpx transport whose responses can be read straight into an array.

httpx's own reads 64 KiB at a time and copies each piece, which takes a core at 1 GB/s.
"""

import contextlib
import http.client
import io
import socket
import ssl
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

import httpx

_BUFFER_BYTES = 1 << 13


class _WholeReads(io.RawIOBase):
    """A socket reader that waits in the kernel for all of a large read.

    Each return to Python must win the interpreter's lock back, which a busy training loop
    gives up only every few milliseconds.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._holder = sock.makefile("rb", 0)  # Keeps the socket open after its connection ends.
        seconds, micro = divmod(int((sock.gettimeout() or 0) * 1e6), 10**6)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, micro))
        sock.setblocking(True)

    def readable(self) -> bool:
        return True

    def readinto(self, memory: Any) -> int:
        # Only a read larger than the buffer is for bytes that are known to be coming.
        flags = socket.MSG_WAITALL if len(memory) > _BUFFER_BYTES else 0
        try:
            return self._socket.recv_into(memory, 0, flags)
        except BlockingIOError:
            raise TimeoutError("timed out") from None

    def close(self) -> None:
        self._holder.close()
        super().close()


class _Response(http.client.HTTPResponse):
    """A response that reads through `_WholeReads` where the socket allows it."""

    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        if sys.platform == "linux" and not isinstance(sock, ssl.SSLSocket):
            self.fp.close()
            self.fp = io.BufferedReader(_WholeReads(sock), _BUFFER_BYTES)


class DirectStream(httpx.SyncByteStream):
    """The body of a response, which owns its connection."""

    def __init__(self, connection: socket.socket, response: http.client.HTTPResponse) -> None:
        self._connection = connection
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        with _translated():
            yield from iter(lambda: self._response.read1(_BUFFER_BYTES), b"")

    def readinto(self, memory: memoryview) -> int:
        try:
            return self._response.readinto(memory)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise httpx.ReadError(str(error) or type(error).__name__) from error

    def close(self) -> None:
        self._response.close()
        self._connection.close()


class DirectTransport(httpx.BaseTransport):
    """A transport with a connection for each request, which suits long streams and forks.

    The request's `connected` extension, if any, is called with the socket.
    """

    def __init__(self, tls: Callable[[], ssl.SSLContext]) -> None:
        self._tls = tls

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url, timeouts = request.url, request.extensions["timeout"]
        port = url.port or (443 if url.scheme == "https" else 80)
        connection = (
            http.client.HTTPSConnection(url.host, port, context=self._tls())
            if url.scheme == "https"
            else http.client.HTTPConnection(url.host, port)
        )
        connection.timeout, connection.response_class = timeouts["connect"], _Response
        with _translated(), contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.connect()
            sock = connection.sock
            sock.settimeout(timeouts["read"])
            if connected := request.extensions.get("connected"):
                connected(sock)
            connection.request(
                request.method, url.raw_path.decode(), request.read(), request.headers
            )
            response = connection.getresponse()
            on_failure.pop_all()
        stream = DirectStream(sock, response)
        return httpx.Response(
            response.status,
            headers=httpx.Headers(response.getheaders(), "latin-1").raw,  # As they were decoded.
            stream=stream,
            extensions={"readinto": stream.readinto},
        )


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        raise httpx.NetworkError(str(error) or type(error).__name__) from error


def body_reader(response: httpx.Response) -> Callable[[memoryview], int]:
    """`readinto` for a streamed response from any transport."""
    if readinto := response.extensions.get("readinto"):
        return readinto  # type: ignore[no-any-return]
    chunks, pending = response.iter_bytes(), memoryview(b"")

    def copy_into(memory: memoryview) -> int:
        nonlocal pending
        pending = pending or memoryview(next(chunks, b""))
        count = min(len(memory), len(pending))
        memory[:count], pending = pending[:count], pending[count:]
        return count

    return copy_into
