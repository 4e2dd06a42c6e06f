"""A loopback proxy that holds each request for a while, and counts requests and bytes.

It shares its cores with what is measured, so responses are spliced and never enter Python.
"""

import contextlib
import fcntl
import os
import select
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

PIPE_BYTES = 1 << 20


class Traffic(NamedTuple):
    requests: int
    bytes: int
    """Of responses, with their headers."""


class Proxy:
    def __init__(self, child: subprocess.Popen[str]) -> None:
        self._child, self.pid = child, child.pid
        self.endpoint = f"http://127.0.0.1:{int(child.stdout.readline())}"

    def take_traffic(self) -> Traffic:
        """What has passed since the last call."""
        print(file=self._child.stdin, flush=True)
        return Traffic(*map(int, self._child.stdout.readline().split()))


@contextlib.contextmanager
def delayed(endpoint: str, seconds: float) -> Iterator[Proxy]:
    """A proxy for a server on loopback, in a process that ends with its standard input."""
    command = [sys.executable, __file__, str(urlsplit(endpoint).port), str(seconds)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as child:
        yield Proxy(child)


class Relay:
    def __init__(self, port: int, delay: float) -> None:
        self.port, self.delay = port, delay
        self.requests = self.bytes = 0
        self.poll = select.epoll()
        self.links: dict[int, tuple[socket.socket, socket.socket, bool]] = {}
        """By descriptor: its socket, the other side's, and whether it is the client's."""
        self.held: deque[tuple[float, socket.socket, bytes]] = deque()
        self.pipe_out, self.pipe_in = os.pipe()
        fcntl.fcntl(self.pipe_in, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    def serve(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        for descriptor in (listener, sys.stdin):
            self.poll.register(descriptor, select.EPOLLIN)
        print(listener.getsockname()[1], flush=True)
        while True:
            wait = max(0, self.held[0][0] - time.monotonic()) if self.held else -1
            accepts = False
            for descriptor, _ in self.poll.poll(wait):
                if descriptor in self.links:
                    self.forward(*self.links[descriptor])
                elif descriptor == sys.stdin.fileno():
                    if not os.read(descriptor, 1):
                        return
                    print(self.requests, self.bytes, flush=True)
                    self.requests = self.bytes = 0
                accepts |= descriptor == listener.fileno()
            if accepts:  # Last, so that no event above is of a descriptor that has been reused.
                self.connect(listener.accept()[0])
            while self.held and self.held[0][0] <= time.monotonic():
                _, server, data = self.held.popleft()
                with contextlib.suppress(OSError):
                    server.sendall(data)

    def connect(self, client: socket.socket) -> None:
        server = socket.create_connection(("127.0.0.1", self.port))
        for one, other in ((client, server), (server, client)):
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.links[one.fileno()] = one, other, one is client
            self.poll.register(one, select.EPOLLIN)

    def forward(self, source: socket.socket, target: socket.socket, is_request: bool) -> None:
        left = 0
        with contextlib.suppress(OSError):
            if is_request and (data := source.recv(1 << 16)):
                self.requests += data.startswith((b"GET ", b"HEAD "))
                self.held.append((time.monotonic() + self.delay, target, data))
                return
            if not is_request and (left := os.splice(source.fileno(), self.pipe_in, PIPE_BYTES)):
                self.bytes += left
                while left:
                    left -= os.splice(self.pipe_out, target.fileno(), left)
                return
        while left:
            left -= len(os.read(self.pipe_out, left))
        for one in (source, target):
            del self.links[one.fileno()]
            one.close()


if __name__ == "__main__":
    Relay(int(sys.argv[1]), float(sys.argv[2])).serve()
