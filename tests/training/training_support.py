"""The data that these tests share, and ways to compare streams."""

import contextlib
import json
import random
import select
import socket
import threading

import numpy as np

import shardserve_client as ss
from support import write_shard

ROWS = 1003


def row(i, most=40):
    dice = random.Random(i)
    record = {
        "id": i,
        "label": i % 5,
        "user": f"user {i % 97}".encode(),
        "x": [dice.random() for _ in range(4)],
        "tokens": [i * 100 + n for n in range(dice.randint(1, most))],
    }
    return {**record, "note": [b"n" * (i % 4)] * (i % 3)} if i % 2 else record


def write_datasets(folder):
    """Arguments for `serve`. A record's `id` is its number, plus 10,000 in "other"."""
    rows = write_shard(folder / "rows.tfrecord", [row(i) for i in range(ROWS)])
    other = write_shard(folder / "other.tfrecord", [row(10_000 + i) for i in range(61)])
    return [f"rows={rows}", f"other={other}"]


def plain(batch):
    """All of a batch that must repeat exactly."""
    features = {name: value.tolist() for name, value in batch.items()}
    return features, batch.indices.tolist(), batch.mask.tolist(), batch.epoch, batch.state


def real_ids(batch):
    ids = batch["id"][batch.mask]
    return (ids.values if isinstance(ids, ss.Ragged) else np.asarray(ids)).tolist()


def all_ids(dataset, batch_size=100, **options):
    stream = dataset.batches(batch_size, **{"features": ["id"], "shuffle": False, **options})
    return [number for batch in stream for number in real_ids(batch)]


def resumed(stream, state):
    stream.load_state_dict(json.loads(json.dumps(state)))
    return stream


def our_threads():
    return [thread.name for thread in threading.enumerate() if "shardserve" in thread.name]


class Relay:
    """A loopback relay to a test's own server. `meddle(relay, data)` may change what comes back."""

    def __init__(self, server, meddle=None, respond=None, tls=None):
        self.requests, self.bytes = [], 0
        self._port, self._meddle, self._respond = server.port, meddle, respond
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._tls = tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        if self._tls:
            with contextlib.suppress(OSError):
                _bridge(self._tls.wrap_socket(client, server_side=True), self._port)
            return
        with contextlib.suppress(OSError), client:
            request = client.recv(1 << 16)
            if is_stream := request.startswith(b"POST /v1/batches"):
                self.requests.append(request)
            with socket.create_connection(("127.0.0.1", self._port)) as server:
                response = is_stream and self._respond and self._respond(self)
                server.sendall(b"" if response else request)
                threading.Thread(target=_pump, args=(client, server), daemon=True).start()
                if response:
                    client.sendall(response)
                else:
                    self._return(server, client, is_stream)
                client.shutdown(socket.SHUT_RDWR)

    def _return(self, server, client, is_stream):
        while data := server.recv(1 << 12):
            self.bytes += len(data) * is_stream
            if is_stream and self._meddle and not (data := self._meddle(self, data)):
                return
            client.sendall(data)


def _bridge(client, port):
    """On one thread, since a TLS socket cannot be shared by two."""
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        while True:
            source = select.select([client, server], [], [])[0][0]
            if not (data := source.recv(1 << 16)):
                return
            (server if source is client else client).sendall(data)


def _pump(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)
