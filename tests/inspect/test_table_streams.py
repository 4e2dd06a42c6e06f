"""Batches as Arrow and as JSON Lines, read by the libraries that they are for."""

import io
import json
import socket

import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from inspect_data import write_everything

import shardserve_client as ss
from shardserve_client.specs import spec_to_json
from support import Server

ARROW, LINES = "application/vnd.apache.arrow.stream", "application/x-ndjson"
READERS = {
    ARROW: [lambda data: pa.ipc.open_stream(data).read_all(), pl.read_ipc_stream],
    LINES: [lambda data: pd.read_json(data, lines=True), pl.read_ndjson],
}
READ_FAILURES = (ValueError, OSError, pl.exceptions.PolarsError)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(*write_everything(tmp_path_factory.mktemp("everything"))) as server:
        yield server
        assert "Traceback" not in server.log


def fetch(server, accept, dataset, **plan):
    plan = {"view": {"dataset": dataset}, "batch_size": 3, **plan}
    response = server.http.post("/v1/batches", json=plan, headers={"Accept": accept})
    assert response.headers["Content-Type"] == accept, response.text
    return response.content


def rows_of(data, accept):
    if accept == ARROW:
        return pa.ipc.open_stream(data).read_all().to_pylist()
    return [json.loads(line, parse_constant=pytest.fail) for line in data.splitlines()]


@pytest.mark.parametrize("accept", [ARROW, LINES])
@pytest.mark.parametrize(
    ("dataset", "specs"),
    [
        ("reviews", {"score": ss.Fixed(), "text": ss.Text(), "tags": ss.VarLen()}),
        ("reviews", {"tokens": ss.Padded(), "tags": ss.Fixed((2,), default=-1)}),
        ("clips", {"pose": ss.VarLen(nested=True), "label": ss.Fixed(dtype="uint8")}),
        ("clips", {"frames": ss.Video((8, 8), frames=8), "sound": ss.Audio()}),
        ("shapes", {"image/encoded": ss.Image((8, 9)), "b": ss.Boxes("image/encoded")}),
        ("raw", {"pixels": ss.Raw("uint8", (3, 8, 8))}),
        ("reviews", {"text": ss.Raw("uint8", (1, -1, 1))}),
    ],
)
def test_rows_are_the_clients(server, accept, dataset, specs):
    expected = []
    with ss.Client(server.url) as client:
        for batch in client.dataset(dataset).batches(3, specs, seed=2):
            columns = {**batch, ":index": batch.indices}
            for part in ("lengths", "present", "transforms", "starts"):
                columns |= {f"{name}:{part}": rows for name, rows in getattr(batch, part).items()}
            for row in range(len(batch.mask)):
                cells = {name: values[row] for name, values in columns.items()}
                expected.append({n: c if type(c) is str else c.tolist() for n, c in cells.items()})
    features = {name: spec_to_json(spec) for name, spec in specs.items()}
    data = fetch(server, accept, dataset, features=features, seed=2, last="pad")
    assert rows_of(data, accept) == expected
    assert [len(read(io.BytesIO(data))) for read in READERS[accept]] == [len(expected)] * 2


@pytest.mark.parametrize("accept", [ARROW, LINES])
def test_packed_rows(server, accept):
    with ss.Client(server.url) as client:
        batches = list(client.dataset("reviews").batches(3, ["tokens"], pack=32))
    rows = rows_of(
        fetch(server, accept, "reviews", features=["tokens"], pack={"tokens": 32}), accept
    )
    assert [row[":index"] for row in rows] == [i for b in batches for i in b.indices.tolist()]
    assert rows[0]["tokens:segment_ids"] == batches[0].segment_ids["tokens"][0].tolist()


def test_awkward_values_survive(server):
    plan = {"features": ["big", "floats", "binary"], "shuffle": False}
    arrow, lines = (rows_of(fetch(server, a, "awkward", **plan), a)[0] for a in (ARROW, LINES))
    assert (arrow["big"], lines["big"]) == ([2**53 + 1, -(2**63)], [str(2**53 + 1), str(-(2**63))])
    assert lines["floats"][:2] == ["NaN", "Infinity"]
    assert np.isnan(arrow["floats"][0])
    assert (len(arrow["binary"][0]), list(lines["binary"][0])) == (25_600, ["base64"])


def assert_unreadable(data, accept):
    for read in READERS[accept]:
        with pytest.raises(READ_FAILURES):
            read(io.BytesIO(data))


@pytest.mark.parametrize("accept", [ARROW, LINES])
def test_a_failed_stream_fails_every_reader(server, accept):
    url, data = "/v1/datasets/misfit/batches?batch_size=2&shuffle=false", bytearray()
    with server.http.stream("GET", url, headers={"Accept": accept}) as response:
        assert response.status_code == 200
        with pytest.raises(httpx.RemoteProtocolError):
            for piece in response.iter_raw():
                data += piece
    assert b"0.tfrecord, record 4" in data
    assert_unreadable(data, accept)


@pytest.mark.parametrize("accept", [ARROW, LINES])
def test_a_stream_cut_between_writes_fails_every_reader(server, accept):
    request = f"GET /v1/datasets/reviews/batches?batch_size=4 HTTP/1.1\r\nAccept: {accept}\r\n\r\n"
    chunks = []
    with socket.create_connection(("127.0.0.1", server.port)) as sock, sock.makefile("rb") as file:
        sock.sendall(request.encode())
        while file.readline().strip():
            pass
        while size := int(file.readline(), 16):
            chunks.append(file.read(size + 2)[:-2])
    assert len(chunks) > 2
    assert len(rows_of(b"".join(chunks), accept)) == 100
    for count in range(1, len(chunks)):
        assert_unreadable(b"".join(chunks[:count]), accept)


@pytest.mark.parametrize(
    ("plan", "code"),
    [
        ({"features": {"tokens": {"spec": "Padded", "length": 2**28}}}, "batch_too_large"),
        ({"features": {":index": {"spec": "Fixed", "key": "id"}}}, "invalid_request"),
        ({"layouts": {"id": [{"key": "text", "type": "bytes"}]}}, "invalid_request"),
        ({"decode": False}, "invalid_request"),
    ],
)
def test_plans_that_make_no_table(server, plan, code):
    plan = {"view": {"dataset": "reviews"}, **plan}
    for accept in READERS:
        response = server.http.post("/v1/batches", json=plan, headers={"Accept": accept})
        assert (response.status_code, response.json()["code"]) == (400, code)


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("*/*", "application/vnd.shardserve.batches"),
        (f"*/*, {LINES}", LINES),
        (f"{LINES};q=0.5, {ARROW}", ARROW),
        (f"{ARROW};q=0, application/jsonl", "application/jsonl"),
        ("text/csv", "application/problem+json"),
    ],
)
def test_accept(server, accept, chosen):
    response = server.http.get("/v1/datasets/raw/batches", headers={"Accept": accept})
    assert response.headers["Content-Type"] == chosen
    assert response.status_code == (406 if "problem" in chosen else 200)
