"""What a user of one release might keep: shards, indexes, states, a config, a recorded stream.

At each release, `python tests/contract/release_artifacts.py COMMIT` writes them, for good, to
stored/VERSION-COMMIT.
"""

import contextlib
import http.server
import io
import json
import shutil
import subprocess
import sys
import tempfile
import threading
from itertools import islice
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

import shardserve
import shardserve_client as ss

STORED = Path(__file__).parent / "stored"
RECORDS = 24
CLASSES = ["cat", "dog", "émeu"]
CONFIG = """\
version = 1
paths = ["other=pets/data-00000-of-00002.tfrecord"]
host = "127.0.0.1"
port = 8123
cache-size = "2GiB"
on_damage = "skip"
threads = 2
workers = 1
stream_memory = "64MB"
decode_cache = 0
max_streams = 16
stall_seconds = 30
reload_seconds = 0
log_format = "text"

[[tokens]]
token = "not-a-secret"
datasets = ["pe*", "other", "prices"]

[datasets.pets]
path = "pets/"

[datasets.other.features]
id = { spec = "Fixed", dtype = "int16" }
ids = { spec = "Padded", key = "tokens", length = 3, fill = -1, overflow = "cut" }

[datasets.prices]
path = "prices.txt"
kind = "csv"
options = { decimal = "comma", missing = ["-"], types = { shop = "text" } }
"""
PRICES = "shop;price\n1;1,5\n2;-\n"


def pixels(number):
    return ((np.arange(4 * 6 * 3) * 3 + number * 7) % 256).astype(np.uint8).reshape(4, 6, 3)


def record(number):
    png = io.BytesIO()
    Image.fromarray(pixels(number)).save(png, "PNG")
    return {
        "id": number,
        "label": number % 3,
        "big": -(2**62) - number,
        "score": number / 4,
        "name": f"pet №{number}",
        "blob": b"\xff" * (number % 3) + b"\0",
        "tokens": np.arange(1 + number * 5 % 7, dtype=np.int32) + 100 * number,
        "age": number if number % 4 else None,
        "exact": np.array([number / 3, 1e300]),
        "grid": np.full((1 + number % 2, 2), number, np.float32),
        "photo": png.getvalue(),
    }


def write_pets(folder):
    specs = {"photo": ss.Image(), "grid": ss.Tensor()}
    with shardserve.Writer(folder, shards=2, specs=specs, class_names={"label": CLASSES}) as writer:
        for number in range(RECORDS):
            writer.write(record(number))


def streams(ds):
    """A stream for each thing that decides an order, and so goes into a state."""
    view = ds.where("id != 5").sample(0.5, among="label == 0", seed=2).skip(1)
    groups = ds.split({"a": 0.7, "b": 0.3}, seed=1, by="name")
    parts = ds.split({"a": 3, "b": 1}, seed=1)
    mixed = ss.mix([(parts["a"], 0.7), (ds[[3, -1, 3]], 0.3)], length=20, seed=4)
    tokens = {"id": None, "tokens": ss.Padded()}
    crop = {"photo": ss.Image(3, fit="random_crop", padding=1, flip=True)}
    order = {"seed": 7, "epochs": 2}
    return {
        "plain": ds.batches(3, ["id"], rank=1, world_size=2, last="pad", **order),
        "blocks": ds.batches(5, ["id"], "blocks", block_size=4, last="wrap", **order),
        "view": view.rename({"id": "number"}).batches(4, ["number"], **order),
        "groups": groups["a"].batches(4, ["id"], **order),
        "mix": mixed.batches(4, ["id"], **order),
        "bucketed": ds.batches(4, tokens, bucket_by="tokens", **order),
        "packed": ds.batches(2, tokens, pack=12, **order),
        "augmented": ds.take(6).batches(2, crop, seed=7),
        "everything": ds.take(9).batches(3, seed=7),
    }


def plain(value):
    """Batches as JSON would hold them, with each array's type."""
    if isinstance(value, ss.Batch):
        return plain({**value, ":indices": value.indices, ":state": value.state})
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, ss.Ragged):
        return {"values": plain(value.values), "offsets": value.offsets.tolist()}
    if isinstance(value, np.ndarray):
        is_objects = value.dtype == object
        return [plain(item) for item in value] if is_objects else [str(value.dtype), value.tolist()]
    return {"hex": value.hex()} if isinstance(value, bytes) else value


@contextlib.contextmanager
def mock_server(respond):
    """A server on loopback. `respond(method, path, body)` gives a status, a type and a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, media_type, content = respond(self.command, self.path, body.decode())
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def read_exchange(url):
    """The batches of the recorded exchange."""
    with ss.Client(url, retry_seconds=1) as client:
        ds = client.dataset("pets")
        return [plain(batch) for batch in ds.where("id < 9").batches(5, seed=7)]


def _write_json(path, document):
    """An entry to a line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _store_states(folder, ds):
    saved = {}
    for name, stream in streams(ds).items():
        list(islice(stream, 2))
        saved[name] = {"state": stream.state_dict(), "rest": [plain(batch) for batch in stream]}
    _write_json(folder / "states.json", saved)


def _store_indexes(folder, cache):
    """They are named by their shards' times, which no checkout keeps; so the stamps are noted."""
    from shardserve.storage.cache import stamp_of

    with tempfile.TemporaryDirectory() as scratch:
        pets = shutil.copytree(folder / "pets", Path(scratch, "pets"))
        command = [sys.executable, "-m", "shardserve", "index", pets, "--publish"]
        subprocess.run([*command, "--cache-dir", cache], check=True)
        shutil.copytree(pets / "_shardserve", folder / "published" / "_shardserve")
        stamps = {shard.name: stamp_of(shard) for shard in sorted(pets.glob("*.tfrecord"))}
    _write_json(folder / "published" / "stamps.json", stamps)


def _store_exchange(folder, cache):
    from support import Server

    exchanges = {}

    def relay(method, path, body):
        headers = {"Content-Type": "application/json"}
        response = httpx.request(method, server.url + path, content=body, headers=headers)
        media_type = response.raise_for_status().headers["Content-Type"]
        file = f"{len(exchanges)}.{'json' if 'json' in media_type else 'frames'}"
        exchanges[file] = {"method": method, "path": path, "body": body, "type": media_type}
        (folder / "http" / file).write_bytes(response.content)
        return 200, media_type, response.content

    (folder / "http").mkdir()
    with Server(folder / "pets", "--cache-dir", cache) as server, mock_server(relay) as url:
        batches = read_exchange(url)
    _write_json(folder / "http" / "requests.json", exchanges)
    _write_json(folder / "http" / "batches.json", {"batches": batches})


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent))
    release = STORED.absolute() / f"{shardserve.__version__}-{sys.argv[1]}"
    release.mkdir()
    shutil.copytree(STORED.parent / "promised", release / "surface")
    write_pets(release / "pets")
    (release / "config.toml").write_text(CONFIG)
    (release / "prices.txt").write_text(PRICES)
    with tempfile.TemporaryDirectory() as cache:
        _store_states(release, shardserve.open(release / "pets", cache_dir=cache))
        _store_indexes(release, cache)
        _store_exchange(release, cache)
