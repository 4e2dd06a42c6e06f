"""`shardserve.open` and `serve` need nothing that only Linux has."""

import gzip
import io
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import Server, framed, write_file

pytestmark = pytest.mark.slow

TRANSFORMS = """
import shardserve

@shardserve.transform(version=1)
def double(row, rng):
    return {"twice": row["id"] * 2}
"""
READ = """
import os, sys
import shardserve, shardserve_client as ss

assert sys.platform == "darwin" and not hasattr(os, "sched_getaffinity")
place, transforms = sys.argv[1:]
if place.startswith("http"):
    ds = ss.Client(place).dataset("data")
else:
    ds = shardserve.open(place, transforms=[transforms])
features = {"id": ss.Fixed(), "image": ss.Image(size=(8, 8), scale=1 / 255)}
for shuffle in (True, "blocks"):
    batches = list(ds.batches(32, features, shuffle=shuffle))
    ids = [number for batch in batches for number in batch["id"].tolist()]
    assert ids != sorted(ids) == list(range(200))
    for batch in batches:
        assert abs(batch["image"] * 255 - batch["id"][:, None, None, None]).max() < 1.5
batch = next(ds.where("id >= 150").batches(3, ["id"], shuffle=False, apply=ss.Apply("double")))
assert batch["twice"].tolist() == [300, 302, 304]
"""


def grey(level):
    encoded = io.BytesIO()
    Image.fromarray(np.full((16, 16, 3), level, np.uint8)).save(encoded, "JPEG", quality=100)
    return encoded.getvalue()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    paths = [Path(__file__).with_name("not_linux"), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, paths))))
    records = [{"id": number, "image": grey(number)} for number in range(200)]
    write_file(tmp_path / "data/data.tfrecord-00000-of-00002", framed(records[:100]))
    write_file(tmp_path / "data/data.tfrecord-00001-of-00002", gzip.compress(framed(records[100:])))
    (tmp_path / "double.py").write_text(TRANSFORMS)
    return tmp_path


def read(place, folder):
    command = [sys.executable, "-c", READ, place, folder / "double.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_open(folder):
    read(folder / "data", folder)


@pytest.mark.parametrize("workers", [1, 2])
def test_serve(folder, workers):
    options = ["--workers", workers, "--transforms", folder / "double.py"]
    with Server(folder / "data", *options) as server:
        read(server.url, folder)
        for path in ("/metrics", "/v1/datasets/data/stats", "/v1/datasets/data/records"):
            assert server.http.get(path).is_success, path
        if sys.platform == "linux":  # A Mac's shells allow 256, too few for a server.
            soft, hard = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
            assert soft == min(hard, 10_240)
    assert "Traceback" not in server.log
