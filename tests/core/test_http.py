"""The routes and the wire format, read without our client."""

import io
import json
import struct

import numpy as np
import pytest
import safetensors.numpy

from shardserve_client.core import wire
from support import Server, example, framed, masked, numbered, write_file, write_shard

AWKWARD = {
    "big": [2**53 - 1, 2**53 + 1, -(2**63)],
    "floats": [0.5, float("nan"), float("inf"), float("-inf")],
    "bytes": [b"text", b"\xff\0"],
    "a,b": None,
    "__metadata__": 1,
    'quote"d:counts': 2,
}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    root = tmp_path_factory.mktemp("http")
    write_shard(root / "plain" / "0.tfrecord", numbered(6))
    write_shard(root / "plain" / "1.tfrecord", numbered(4, 6))
    write_shard(root / "awkward" / "0.tfrecord", [example(AWKWARD, {"steps": [[1, 2], [3]]})])
    write_shard(root / "misfit" / "0.tfrecord", [*numbered(5), {"id": b"five"}])
    write_file(root / "cut" / "0.tfrecord", framed(numbered(3))[:-2])
    write_file(root / "empty" / "0.tfrecord", b"")
    write_shard(root / "mixed" / "0.tfrecord", numbered(1))
    write_shard(root / "mixed" / "1.tfrecord", [b"text"])
    with Server(*root.iterdir()) as server:
        yield server.http


def frames(response):
    """By the format's specification, with the safetensors library."""
    assert response.headers["content-type"] == "application/vnd.shardserve.batches", response.text
    data, found = response.content, []
    while data:
        (length,) = struct.unpack_from("<Q", data)
        payload = data[12 : 12 + length]
        assert (data[8:12], data[12 + length : 16 + length]) == (masked(data[:8]), masked(payload))
        header = json.loads(payload[8 : 8 + struct.unpack_from("<Q", payload)[0]])
        found.append((header["__metadata__"], safetensors.numpy.load(payload)))
        data = data[16 + length :]
    return found


def test_datasets(http):
    assert http.get("/healthz").json()["parser"] == "native"
    listed = {
        d["name"]: (d["status"], d["records"]) for d in http.get("/v1/datasets").json()["datasets"]
    }
    assert listed == {
        "awkward": ("ready", 1),
        "cut": ("damaged", 2),
        "empty": ("ready", 0),
        "misfit": ("ready", 6),
        "mixed": ("failed", None),
        "plain": ("ready", 10),
    }
    (damage,) = http.get("/v1/datasets/cut").json()["damage"]
    assert (damage["shard"], damage["record"], damage["offset"]) == ("0.tfrecord", 2, 62)
    assert "type of 'id' varies" in http.get("/v1/datasets/misfit").json()["warnings"][0]
    assert http.get("/v1/datasets/plain/schema").json()["specs"] == {"id": {"spec": "Fixed"}}
    shards = http.get("/v1/datasets/plain/shards").json()["shards"]
    assert [(s["name"], s["first_index"]) for s in shards] == [("0.tfrecord", 0), ("1.tfrecord", 6)]
    assert "/v1/batches" in http.get("/openapi.json").json()["paths"]


def test_records(http):
    page = http.get("/v1/datasets/plain/records?offset=7&limit=5").json()
    assert (page["total"], [r["features"]["id"] for r in page["records"]]) == (10, [[7], [8], [9]])
    record = http.get("/v1/datasets/plain/records/7").json()
    assert [record[key] for key in ("index", "shard", "record", "offset")] == [
        7,
        "1.tfrecord",
        1,
        31,
    ]
    assert http.get("/v1/datasets/plain/records/7/raw").content == example({"id": 7})
    assert http.get("/v1/datasets/cut/records/1").json()["features"] == {"id": [1]}


def test_json_is_lossless(http):
    text = http.get("/v1/datasets/awkward/records/0").text
    features = json.loads(text, parse_constant=pytest.fail)["features"]
    assert features["big"] == [2**53 - 1, str(2**53 + 1), str(-(2**63))]
    assert features["floats"] == [0.5, "NaN", "Infinity", "-Infinity"]
    assert features["bytes"] == ["text", {"base64": "/wA="}]
    assert features["steps"] == [[1, 2], [3]]


def test_a_stream_is_safetensors_in_tfrecord_framing(http):
    *batches, end = frames(http.get("/v1/datasets/plain/batches?batch_size=4&shuffle=false"))
    assert [tensors["id"].tolist() for _, tensors in batches] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9],
    ]
    assert batches[0][1]["id"].dtype == np.int64
    assert [metadata["position"] for metadata, _ in batches] == ["0", "4", "8"]
    assert (end[0]["kind"], end[0]["after"], end[1]) == ("end", "1:0", {})


def test_any_name_survives_the_wire(http):
    (_, tensors), _ = frames(http.get("/v1/datasets/awkward/batches"))
    assert tensors["%5F_metadata__"] == [1] and tensors["quote%22d%3Acounts"] == [2]
    assert (tensors["steps:counts"].tolist(), tensors["steps:steps"].tolist()) == ([2, 1], [2])
    (_, tensors), _ = frames(
        http.get("/v1/datasets/awkward/batches?features=a,b&features=big,bytes")
    )
    assert tensors.keys() == {":indices", "a%2Cb", "a%2Cb:counts", "big", "bytes", "bytes:sizes"}


def test_the_same_request_gives_the_same_bytes(http):
    plan = {"view": {"dataset": "plain"}, "batch_size": 3, "seed": 5, "epochs": None, "steps": 9}
    first, second = (http.post("/v1/batches", json=plan) for _ in range(2))
    assert first.content == second.content and len(frames(first)) == 10


def test_an_error_midway_is_the_last_frame(http):
    *batches, (last, _) = frames(http.get("/v1/datasets/misfit/batches?batch_size=2&shuffle=false"))
    assert (len(batches), last["kind"]) == (2, "error")
    assert "0.tfrecord, record 5" in json.loads(last["error"])["detail"]


@pytest.mark.parametrize(
    ("request_", "status", "code"),
    [
        ("/nowhere", 404, "not_found"),
        ("/v1/batches", 405, "method_not_allowed"),
        ("/v1/datasets/plane", 404, "unknown_dataset"),
        ("/v1/datasets/plain/records/10", 404, "unknown_record"),
        ("/v1/datasets/plain/records/x", 400, "invalid_request"),
        ("/v1/datasets/plain/schema?fingerprint=old", 409, "snapshot_gone"),
        ("/v1/datasets/plain/batches?batch_size=0", 400, "invalid_request"),
        ("/v1/datasets/plain/batches?batchsize=2", 400, "invalid_request"),
        ("/v1/datasets/plain/batches?rank=1", 400, "invalid_request"),
        ("/v1/datasets/plain/batches?position=10", 400, "invalid_request"),
        ("/v1/datasets/plain/batches?features=di", 400, "unknown_feature"),
        ("/v1/datasets/empty/batches", 400, "no_steps"),
        ("/v1/datasets/cut/batches", 422, "damaged"),
        ("/v1/datasets/misfit/batches", 422, "bad_feature"),
        ("/v1/datasets/mixed/schema", 422, "mixed_kinds"),
        ({"epoch": 2**63 - 1, "epochs": 2}, 400, "invalid_request"),
        ({"surprise": 1}, 400, "invalid_request"),
        ({"version": 2}, 400, "invalid_request"),
        ({"features": {"id": {"spec": "Fixed", "shap": [1]}}}, 400, "invalid_request"),
        ({"features": {"id": {"spec": "Raw"}}}, 400, "invalid_request"),
        ({"features": {"id": {"spec": "Fixed", "shape": {}}}}, 400, "invalid_request"),
        ({"batch_size": 2**22 + 1}, 400, "invalid_request"),
    ],
)
def test_every_error_is_a_problem_document(http, request_, status, code):
    if isinstance(request_, str):
        response = http.get(request_)
    else:
        response = http.post("/v1/batches", json={"view": {"dataset": "plain"}, **request_})
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert problem["detail"] and problem["title"]


def test_no_cut_or_flipped_frame_is_accepted():
    frame = wire.Frame({"kind": "batch"}, {"a": np.arange(3, dtype="u1"), "b": np.ones((2, 1))})
    data = b"".join(wire.encode_frame(frame))
    tensors = wire.read_frame(io.BytesIO(data).readinto).tensors
    assert tensors["b"].tolist() == [[1], [1]] and tensors["b"].flags.aligned
    for at in range(len(data)):
        for bad in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(wire.FrameError):
                wire.read_frame(io.BytesIO(bad).readinto)


@pytest.mark.parametrize(
    ("path", "media_type"),
    [
        ("/", "text/html"),
        ("/docs", "text/html"),
        ("/static/app.js", "/javascript"),
        ("/static/base.css", "text/css"),
        ("/static/icon.svg", "image/svg+xml"),
    ],
)
def test_the_inspectors_files_are_revalidated_at_each_use(http, path, media_type):
    first = http.get(path)
    assert first.status_code == 200 and media_type in first.headers["content-type"]
    again = http.get(path, headers={"If-None-Match": first.headers["etag"]})
    assert again.status_code == 304
    for response in (first, again):
        assert response.headers["cache-control"] == "no-cache"
        assert "default-src 'none'" in response.headers["content-security-policy"]


@pytest.mark.parametrize("name", ["absent.js", "%2E%2E", "a%00.js"])
def test_other_static_names_are_not_found(http, name):
    assert http.get(f"/static/{name}").json()["code"] == "not_found"
