"""An httpx transport whose responses can be read straight into an array.

httpx's own reads 64 KiB at a time and copies each piece, which takes a core at 1 GB/s.
"""

import contextlib
import http.client
import socket
import ssl
from collections.abc import Callable, Iterator

import httpx


class DirectStream(httpx.SyncByteStream):
    def __init__(self, connection: socket.socket, response: http.client.HTTPResponse) -> None:
        self._connection = connection
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        with _translated():
            yield from iter(lambda: self._response.read1(1 << 16), b"")

    def readinto(self, memory: memoryview) -> int:
        try:
            return self._response.readinto(memory)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise httpx.ReadError(str(error) or type(error).__name__) from error

    def close(self) -> None:
        self._response.close()
        self._connection.close()


class DirectTransport(httpx.BaseTransport):
    """One connection for each request, which suits long streams and cannot be shared by a fork.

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
        connection.timeout = timeouts["connect"]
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
            headers=response.getheaders(),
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
