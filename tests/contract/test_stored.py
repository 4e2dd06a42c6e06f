"""What each release wrote, opened by today's code. The files in stored/ are never rewritten."""

import hashlib
import json
import shutil
import struct

import numpy as np
import pytest
import release_artifacts
import safetensors.numpy
from release_artifacts import CLASSES, RECORDS, STORED, plain

import shardserve
import shardserve_client as ss
from shardserve.settings import load_settings
from shardserve.storage.object_store import StoredObject
from support import Server, framed, ids


@pytest.fixture(scope="module", params=sorted(path.name for path in STORED.glob("[0-9]*")))
def release(request):
    return STORED / request.param


@pytest.fixture(scope="module")
def server(release):
    with Server("--config", release / "config.toml") as server:
        server.http.headers["Authorization"] = "Bearer not-a-secret"
        yield server


def read_json(path):
    return json.loads(path.read_text())


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def payloads(stream):
    while stream:
        (size,) = struct.unpack_from("<Q", stream)
        yield stream[12 : 12 + size]
        stream = stream[16 + size :]


def frames(stream):
    for payload in payloads(stream):
        (size,) = struct.unpack_from("<Q", payload)
        tensors = safetensors.numpy.load(payload)
        yield {**json.loads(payload[8 : 8 + size])["__metadata__"], **plain(tensors)}


def assert_holds(today, released, where):
    """Today's document may say more, but nothing else."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in today, f"{where} has lost {key}"
            assert_holds(today[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        for ours, theirs in zip(today, released, strict=True):
            assert_holds(ours, theirs, where)
    else:
        assert today == released, where


def test_shards_and_their_sidecar(release, parser):
    ds = shardserve.open(release / "pets")
    assert ds.class_names == {"label": CLASSES}
    (batch,) = ds.batches(RECORDS, shuffle=False)
    for number in range(RECORDS):
        written = {**release_artifacts.record(number), "photo": release_artifacts.pixels(number)}
        assert batch["age"][number].tolist() == ([written["age"]] if number % 4 else [])
        for name in written.keys() - {"age"}:
            value, expected = batch[name][number], written[name]
            if isinstance(expected, np.ndarray):
                np.testing.assert_array_equal(value, expected, strict=True)
            else:
                assert value == expected


def test_the_writer_still_writes_what_that_release_reads(release, tmp_path):
    release_artifacts.write_pets(tmp_path / "pets")
    kept, new = release / "pets", tmp_path / "pets"
    assert {path.name for path in new.iterdir()} == {path.name for path in kept.iterdir()}
    assert read_json(new / "shardserve.json") == read_json(kept / "shardserve.json")
    ours, theirs = (next(shardserve.open(f).batches(RECORDS, seed=1)) for f in (new, kept))
    assert plain(dict(ours)) == plain(dict(theirs))


def test_states_resume_with_the_same_batches(release):
    pets = shardserve.open(release / "pets")
    streams, roster = release_artifacts.streams(pets), pets.batches(1).state_dict()["roster"]
    for name, saved in read_json(release / "states.json").items():
        streams[name].load_state_dict(saved["state"])
        assert saved["rest"], name
        # Later states gain what lets them outlive new data, and are otherwise that release's.
        is_mix = saved["state"].get("view", "").startswith("mix(")
        gained = (
            {"datasets": [["pets", pets.fingerprint, roster]]} if is_mix else {"roster": roster}
        )
        rest = [{**batch, ":state": {**batch[":state"], **gained}} for batch in saved["rest"]]
        assert [plain(batch) for batch in streams[name]] == rest, name


def test_published_indexes_are_found_and_trusted(release, tmp_path):
    def index_of(folder, shard, stamp):
        return folder / "_shardserve" / "index-v1" / digest(f"{shard}:{stamp}")[:32]

    pets = shutil.copytree(release / "pets", tmp_path / "pets")
    # Indexing afresh would find this damage in the last record, and refuse the dataset.
    last = max(pets.glob("*.tfrecord"))
    last.write_bytes(last.read_bytes()[:-12] + bytes(12))
    (pets / "_shardserve" / "index-v1").mkdir(parents=True)
    for shard, stamp in read_json(release / "published" / "stamps.json").items():
        now = (pets / shard).stat()
        new_stamp = digest(f"{now.st_size}:{now.st_mtime_ns}:{now.st_ctime_ns}")[:32]
        shutil.copy(index_of(release / "published", shard, stamp), index_of(pets, shard, new_stamp))

    ds, sound = shardserve.open(pets), shardserve.open(release / "pets")
    assert (len(ds), ds.fingerprint, ds.specs()) == (RECORDS, sound.fingerprint, sound.specs())
    assert ids(ds.take(RECORDS - 1)) == list(range(RECORDS - 1))
    assert StoredObject("s3://bucket", "key", 12, '"tag"').stamp == digest('12:"tag"')[:32]


def test_a_config_file(release, server):
    settings = load_settings(release / "config.toml")
    assert (settings.port, settings.cache_size, settings.on_damage) == (8123, 2 << 30, "skip")
    with ss.Client(server.url, "not-a-secret") as client:
        assert sorted(client.datasets()) == ["other", "pets", "prices"]
        other = next(client.dataset("other").batches(2, shuffle=False))
        prices = next(client.dataset("prices").batches(2, shuffle=False))
    assert plain(other["id"]) == ["int16", [0, 1]]
    assert other["ids"].tolist() == [[0, -1, -1], [100, 101, 102]]
    assert (prices["shop"].tolist(), prices["price"].tolist()) == (["1", "2"], [[1.5], []])


def test_that_releases_client_gets_the_same_answers(release, server):
    for file, request in read_json(release / "http" / "requests.json").items():
        response = server.http.request(
            request["method"],
            request["path"],
            content=request["body"],
            headers={"Content-Type": "application/json"},
        )
        assert (response.status_code, response.headers["Content-Type"]) == (200, request["type"])
        parse = json.loads if file.endswith(".json") else lambda stream: list(frames(stream))
        assert_holds(parse(response.content), parse((release / "http" / file).read_bytes()), file)


def test_that_releases_server_can_still_be_read(release):
    requests = read_json(release / "http" / "requests.json")

    def replay(method, path, body):
        for file, saved in requests.items():
            same_body = json.loads(body or "null") == json.loads(saved["body"] or "null")
            if (method, path) == (saved["method"], saved["path"]) and same_body:
                content = (release / "http" / file).read_bytes()
                if file.endswith(".frames"):  # Frames name their request, however it was spelled.
                    old, new = (digest(text)[:16].encode() for text in (saved["body"], body))
                    content = framed(payload.replace(old, new) for payload in payloads(content))
                return 200, saved["type"], content
        problem = {"status": 400, "code": "invalid_request", "detail": f"New: {path} {body}"}
        return 400, "application/problem+json", json.dumps(problem).encode()

    with release_artifacts.mock_server(replay) as url:
        assert (
            release_artifacts.read_exchange(url)
            == read_json(release / "http" / "batches.json")["batches"]
        )
