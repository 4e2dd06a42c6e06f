"""Records, values, statistics and pages, over HTTP."""

import base64
import io
import json
import re
import struct
import zlib

import numpy as np
import pytest
from inspect_data import (
    AWKWARD,
    MARKUP,
    SVG,
    encoded,
    pixels_of,
    raw_pixels,
    tone,
    write_everything,
)
from PIL import Image

import shardserve_client as ss
from support import Server, write_shard

PICTURES = {
    "png": np.full((40, 80, 3), 200, np.uint8),
    "jpeg": np.full((40, 80), 200, np.uint8),
    "gif": np.full((40, 80), 200, np.uint8),
    "webp": np.full((40, 80, 4), [200, 200, 200, 255], np.uint8),
    "bmp": np.full((40, 80, 3), 200, np.uint8),
}


def declaring(side):
    """A PNG whose header claims a square of that side."""
    data = encoded(np.zeros((1, 1), np.uint8))
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    pictures = {name: encoded(pixels, name) for name, pixels in PICTURES.items()}
    pictures["deep"] = encoded(np.full((40, 80), 200 << 8, np.uint16))
    pictures.update(huge=declaring(10_000), vast=declaring(100_000), cut=pictures["jpeg"][:-30])
    write_shard(folder / "pictures/0.tfrecord", [pictures])
    with Server(*write_everything(folder)) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def get(server):
    def get(path, **query):
        response = server.http.get(f"/v1/datasets/{path}", params=query)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=pytest.fail)

    return get


def indices(page):
    return [record["index"] for record in page["records"]]


def test_a_filter_has_a_total_and_pages(get):
    page = get("reviews/records", where="label == 1", offset=19, limit=3, features="id,label")
    assert (page["total"], indices(page)) == (33, [58, 61, 64])
    assert page["records"][1]["features"] == {"id": [61], "label": [1]}
    assert [page["records"][1][key] for key in ("shard", "record")] == ["1.tfrecord", 1]
    assert get("reviews/records", offset=2**63 - 1) == {"total": 100, "records": []}
    assert get("damaged/records", where="id > 1")["total"] == 2
    assert get("empty/records", search="a", shuffle=True)["total"] == 0


def test_a_sample_is_the_start_of_the_epoch_with_that_seed(server, get):
    with ss.Client(server.url) as client, client.dataset("reviews").batches(9, seed=4) as stream:
        expected = next(stream).indices.tolist()
    assert indices(get("reviews/records", shuffle=True, seed=4, limit=9)) == expected
    assert indices(get("reviews/records", shuffle=True, seed=5, limit=9)) != expected


def test_search(get):
    assert indices(get("reviews/records", search="the Café")) == list(range(0, 100, 10))
    assert indices(get("reviews/records", search="café", where="label == 1")) == [10, 40, 70]
    assert get("reviews/records", search="museumReview")["total"] == 0  # Spans two records.
    assert get("reviews/records", search="R.view")["total"] == 0
    assert get("shapes/records", search="JFIF")["total"] == 0
    assert get("proto/records", search="INNER")["total"] == 3


def test_absent_empty_and_present(get):
    records = get("reviews/records", limit=3, features="tags")["records"]
    assert [record["features"] for record in records] == [{}, {"tags": []}, {"tags": [7, 8]}]
    assert get("awkward/records/0", features="a,b")["features"] == {"a,b": [3]}


def test_long_values_are_cut_and_can_be_fetched_whole(server, get):
    record = get("awkward/records/0", max_bytes=101)
    assert record["cut"]["long_list"]["values"] == 5000
    assert record["features"]["long_list"] == list(range(256))
    assert record["cut"].keys() == {"long_list", "long_text", "binary"}
    (text,), (binary,) = (record["features"][name] for name in ("long_text", "binary"))
    assert (text["text"], text["size"], text["cut"]) == ("é" * 50, 40_000, True)
    assert base64.b64decode(binary["base64"]) == AWKWARD["binary"][:101]
    assert server.http.get(binary["url"]).content == AWKWARD["binary"]

    whole = get("awkward/records/0", whole=True)
    assert whole["cut"] == {}
    assert whole["features"]["long_list"] == AWKWARD["long_list"]
    assert whole["features"]["long_text"] == ["é" * 20_000]
    assert base64.b64decode(whole["features"]["not_png"][0]["base64"]) == AWKWARD["not_png"]

    clip = get("clips/records/0", max_values=3)
    assert clip["features"]["pose"] == [[0.0, 0.5], [1.0]]
    assert clip["cut"] == {"pose": {"values": 4, "steps": 2}, "frames": {"values": 6, "steps": 6}}


@pytest.mark.parametrize("name", [*PICTURES, "deep"])
def test_images_are_links(server, get, name):
    (link,) = get("pictures/records/0")["features"][name]
    media_type = f"image/{name.replace('deep', 'png')}"
    assert (link["media_type"], link["width"], link["height"]) == (media_type, 80, 40)
    response = server.http.get(link["url"])
    assert (response.headers["Content-Type"], len(response.content)) == (media_type, link["size"])
    small = server.http.get(f"{link['thumbnail_url']}&size=20")
    image = Image.open(io.BytesIO(small.content))
    assert (image.size, image.get_format_mimetype()) == ((20, 10), small.headers["Content-Type"])
    np.testing.assert_allclose(image.convert("RGB"), 200, atol=3)
    assert small.headers["ETag"] != response.headers["ETag"]
    again = server.http.get(link["url"], headers={"If-None-Match": response.headers["ETag"]})
    assert (again.status_code, again.content) == (304, b"")


def test_frames_and_audio(server, get):
    features = get("clips/records/1")["features"]
    assert len({server.http.get(step[0]["url"]).content for step in features["frames"]}) == 6
    url, sound = features["sound"][0]["url"], tone(240)
    assert server.http.get(url).headers["Content-Type"] == "audio/wav"
    for asked, part in {"4-7": sound[4:8], "16000-": sound[16000:], "-3": sound[-3:]}.items():
        response = server.http.get(url, headers={"Range": f"bytes={asked}"})
        assert (response.status_code, response.content) == (206, part)
    assert server.http.get(url, headers={"Range": "bytes=99999-"}).status_code == 416


def test_an_unknown_proto_is_a_tree(get):
    number, message = get("proto/records/0")["proto"]
    assert (number["number"], number["type"], number["value"]) == (1, "varint", -5)
    text, fixed = message["fields"]
    assert (text["value"], fixed["type"], fixed["as_float"]) == ("inner text", "fixed32", 1.5)
    assert "record" in get("proto/records/0", max_values=2)["cut"]


def test_stored_bytes_are_never_markup(server):
    for name, stored in (("svg", SVG), (MARKUP, MARKUP.encode())):
        response = server.http.get("/v1/datasets/awkward/records/0/value", params={"feature": name})
        assert response.content == stored
        assert response.headers["Content-Type"] == "application/octet-stream"


@pytest.mark.parametrize(
    "path", ["/", "/docs", "/nowhere", "/v1/datasets/raw/records/0/raw", "/v1/datasets/raw/batches"]
)
def test_every_response_has_the_policy(server, path):
    headers = server.http.get(path).headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert not re.search(r"unsafe|http|\*", headers["Content-Security-Policy"])
    assert headers["X-Content-Type-Options"] == "nosniff"


@pytest.mark.parametrize(
    ("path", "status", "code", "words"),
    [
        ("reviews/records?where=lable == 1", 400, "unknown_feature", "'label'"),
        ("reviews/records?features=idd", 400, "unknown_feature", "'id'"),
        ("reviews/records?limit=1001", 400, "invalid_request", "limit"),
        ("reviews/records?offset=-1", 400, "invalid_request", "offset"),
        ("reviews/records?sort=id", 400, "invalid_request", "sort"),
        ("reviews/records/0/value?feature=id", 400, "invalid_request", "not bytes"),
        ("reviews/records/0/value?feature=text&item=1", 404, "unknown_value", "item 1"),
        ("reviews/records/0/thumbnail?feature=text", 422, "bad_image", "0.tfrecord, record 0"),
        ("reviews/stats?wait=nan", 400, "invalid_request", "wait"),
        ("reviews/stats?fingerprint=old", 409, "snapshot_gone", "old"),
        ("pictures/records/0/thumbnail?feature=huge", 422, "bad_image", "pixels"),
        ("pictures/records/0/thumbnail?feature=vast", 422, "bad_image", "pixels"),
        ("pictures/records/0/thumbnail?feature=cut", 422, "bad_image", "'cut'"),
        ("../../static/..%2Fsettings.py", 404, "not_found", "Not Found"),
    ],
)
def test_problems(server, path, status, code, words):
    response = server.http.get(f"/v1/datasets/{path}")
    assert response.headers["Content-Type"] == "application/problem+json"
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert words in response.json()["detail"]


def test_statistics_start_when_first_asked_for(server, get):
    first = server.http.get("/v1/datasets/reviews/stats?wait=0")
    assert (first.status_code, first.json()["status"]) in ((202, "computing"), (200, "ready"))
    stats = get("reviews/stats", wait=60)
    tags = stats["features"]["tags"]
    assert (stats["status"], tags["missing"], tags["empty"], tags["values"]) == (
        "ready",
        34,
        33,
        66,
    )
    assert get("awkward/stats")["features"]["big"]["numbers"]["max"] == str(2**53 + 1)
    assert get("empty/stats")["warnings"] == []


def test_the_preview_is_the_batch_that_training_gets(server):
    spec = {"spec": "Raw", "stored_dtype": "uint8", "shape": [3, 8, 8], "transpose": [1, 2, 0]}
    asked = {"features": {"pixels": spec}, "batch_size": 2, "seed": 3, "epoch": 1, "step": 2}
    preview = server.http.post("/v1/datasets/raw/preview", json=asked).json()
    with ss.Client(server.url) as client:
        *_, batch = client.dataset("raw").batches(2, seed=3, epoch=1)
    assert preview["indices"] == batch.indices.tolist()
    for index, row in zip(preview["indices"], preview["outputs"]["pixels"]["rows"], strict=True):
        np.testing.assert_array_equal(pixels_of(row["images"][0]), raw_pixels(index).T)
    beyond = server.http.post("/v1/datasets/raw/preview", json={**asked, "step": 3})
    assert (beyond.status_code, "an epoch has 3" in beyond.text) == (400, True)
    filtered = server.http.post("/v1/datasets/reviews/preview", json={"where": "id < 2"}).json()
    assert sorted(filtered["indices"]) == [0, 1]
    assert filtered["outputs"]["tokens"]["shape"] == [2, None]
