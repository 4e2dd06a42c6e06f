"""A loopback proxy to a test's own server, which cuts, stalls or changes chosen bytes."""

import contextlib
import socket
import threading
from dataclasses import dataclass

UP, DOWN = "up", "down"


@dataclass(frozen=True)
class Fault:
    """Befalls the byte that has `offset` others before it, over all connections, in a direction."""

    direction: str
    offset: int
    kind: str = "flip"
    """Or "cut", or "stall", after which the connection stays open and carries nothing more."""
    bits: int = 1


class FaultyProxy:
    def __init__(self, server):
        self._port = server.port
        self._lock = threading.Lock()
        self._sockets = set()
        self.arm()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def arm(self, *faults):
        """End every connection, and count bytes afresh."""
        with self._lock:
            _cut(*self._sockets)
            self._sockets = set()
            self.pending = sorted(faults, key=lambda fault: fault.offset)
            self.carried = {UP: bytearray(), DOWN: bytearray()}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _cut(self._listener)
        self._listener.close()
        self.arm()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._join, args=(client,), daemon=True).start()

    def _join(self, client):
        address = ("127.0.0.1", self._port)
        with contextlib.suppress(OSError), client, socket.create_connection(address) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._sockets |= {client, server}
            down = threading.Thread(target=self._pump, args=(server, client, DOWN), daemon=True)
            down.start()
            self._pump(client, server, UP)
            down.join()

    def _pump(self, source, target, direction):
        ending = None
        with contextlib.suppress(OSError):
            while not ending and (data := source.recv(1 << 16)):
                data, ending = self._spoil(source, bytearray(data), direction)
                target.sendall(data)
            while ending == "stall" and source.recv(1 << 16):
                pass
        if ending != "stall" or direction == UP:
            _cut(source, target)

    def _spoil(self, source, data, direction):
        with self._lock:
            if source not in self._sockets:
                return b"", "cut"
            carried, ending = self.carried[direction], None
            for fault in [fault for fault in self.pending if fault.direction == direction]:
                if (at := fault.offset - len(carried)) >= len(data):
                    break
                self.pending.remove(fault)
                if fault.kind == "flip":
                    data[at] ^= fault.bits
                else:
                    data, ending = data[:at], fault.kind
            carried += data
            return data, ending


def _cut(*sockets):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
