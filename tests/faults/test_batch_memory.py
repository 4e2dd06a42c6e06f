"""Batches that are large because of their specs, on a server whose memory is capped."""

import sys
import zlib

import pytest
from PIL import Image

import shardserve
import shardserve_client as ss
from support import Server, command, write_shard

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")]

CAPPED = {
    "program": ["prlimit", f"--data={3 << 29}", "--cpu=120", *command("serve")],
    "env": {"OPENBLAS_NUM_THREADS": "1"},
}
FORMATS = ["application/vnd.apache.arrow.stream", "application/x-ndjson"]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    root = tmp_path_factory.mktemp("batch_memory")
    Image.new("RGB", (1000, 1000)).save(root / "x.png")
    record = {"x": (root / "x.png").read_bytes(), "z": zlib.compress(bytes(10**7))}
    return write_shard(
        root / "d.tfrecord", [{**record, "tokens": [1] * (1 if i else 10**5)} for i in range(100)]
    )


@pytest.fixture(scope="module")
def server(shard):
    with Server(shard, "--batch-memory", "50MB", **CAPPED) as server:
        yield server
    assert "Traceback" not in server.log


def test_four_huge_images_are_refused_from_their_specs(shard):
    """Each output alone is below the limit."""
    specs = {name: ss.Image(8000, key="x") for name in "abcd"}
    with Server(shard, "--batch-memory", "4GiB", **CAPPED) as server:
        dataset = ss.Client(server.url).dataset("d")
        with pytest.raises(ss.RequestError, match=r"11 would take 8,448,000,000 .* At most 5 "):
            next(dataset.batches(11, specs))
        assert next(dataset.batches(11, {"x": ss.Image(8)}))["x"].shape == (11, 8, 8, 3)


@pytest.mark.parametrize("spec", [ss.Image(key="x"), ss.Video(key="x")], ids=repr)
def test_outputs_of_unknown_size_count_together(server, spec):
    dataset = ss.Client(server.url).dataset("d")
    assert len(next(dataset.batches(4, {"a": spec}))["a"]) == 4
    with pytest.raises(ss.RequestError, match="--batch-memory"):
        next(dataset.batches(4, dict.fromkeys("abc", spec)))


def test_decoding_in_the_client_has_the_limit_too(server):
    dataset = shardserve.decode_locally(ss.Client(server.url).dataset("d"))
    with pytest.raises(ss.RequestError, match="--batch-memory"):
        next(dataset.batches(100, {"x": ss.Image(8000)}))


@pytest.mark.parametrize(
    "features",
    [
        {"tokens": {"spec": "Padded"}},
        {"z": {"spec": "Raw", "stored_dtype": "uint8", "compression": "zlib"}},
        {"x": {"spec": "Image", "size": 128, "dtype": "float64"}},
    ],
    ids=["padding", "inflating", "casting"],
)
def test_what_the_server_shapes_itself_counts(server, features):
    """As frames, these batches are small."""
    asked = {"features": features, "batch_size": 100}
    plan = {"view": {"dataset": "d"}, **asked}
    assert server.http.post("/v1/batches", json=plan).status_code == 200
    responses = [server.http.post("/v1/batches", json=plan, headers={"Accept": f}) for f in FORMATS]
    for response in [*responses, server.http.post("/v1/datasets/d/preview", json=asked)]:
        assert (response.status_code, response.json()["code"]) == (400, "batch_too_large")
