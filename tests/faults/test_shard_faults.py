"""Shards that change under their readers, and reads that are bad only once."""

import errno
import os
import re

import pytest
from storage_support import (
    BEYOND_BUFFERS,
    ORDERS,
    RECORDS,
    checked,
    overwrite,
    shard_bytes,
    valid_orders,
    write_dataset,
)

import shardserve
import shardserve_client as ss
from shardserve.catalog import indexer, reader
from shardserve.formats import scanner
from support import Server, ids, wait_until, write_file

HARMS = {
    "cut": lambda path, other: os.truncate(path, path.stat().st_size // 3),
    "overwritten": lambda path, other: overwrite(path, other),
    "rewritten": lambda path, other: path.write_bytes(other[: len(other) // 2] + other),
    "replaced": lambda path, other: write_file(path.with_name("_new"), other).replace(path),
    "deleted": lambda path, other: path.unlink(),
}
CASES = [(harm, packing) for harm in HARMS for packing in ("plain", "gzip")]


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    return valid_orders(tmp_path_factory.mktemp("orders"))


@pytest.fixture(scope="module", params=["native", "protobuf"])
def served(request, tmp_path_factory):
    """One server, with a dataset for each case."""
    root = tmp_path_factory.mktemp("served")
    folders = [write_dataset(root / f"{harm}-{packing}", packing) for harm, packing in CASES]
    env = {"SHARDSERVE_NO_NATIVE": "1"} if request.param == "protobuf" else {}
    cache = ("--cache-dir", tmp_path_factory.mktemp("cache"))  # With no stored filters.
    with Server(*folders, write_dataset(root / "spared"), *cache, env=env) as server:
        assert ("protobuf" in server.log) == (request.param == "protobuf")
        with ss.Client(server.url) as client:
            yield root, client, request.param


def harm_and_restore(dataset, folder, harm, packing, parser, valid):
    """A map outlives its file's name, and a compressed shard is read from a copy."""
    is_noticed = packing == "plain" and (parser != "native" or harm not in ("replaced", "deleted"))
    path, order = folder / "1.tfrecord", list(ORDERS)[list(HARMS).index(harm) % len(ORDERS)]
    before = path.read_bytes()
    with ORDERS[order](dataset, epochs=None) as stream:
        seen = checked(stream, 2)
        HARMS[harm](path, shard_bytes(folder.name, 1, packing, reverse=True))
        try:
            for _ in range(2 * BEYOND_BUFFERS if is_noticed else BEYOND_BUFFERS):
                seen += checked(stream, 1)
        except ss.DataError as error:
            assert is_noticed and error.code == "changed"
            assert re.match(r"1\.tfrecord, record \d+.*: the file (has changed|cannot)", str(error))
        else:
            assert not is_noticed
    assert seen == valid[order][: len(seen)]
    if is_noticed:
        with pytest.raises(ss.DataError, match=r"1\.tfrecord"):
            len(dataset.where("id > 50"))
    path.write_bytes(before)
    assert len(dataset.where("id > 50")) == RECORDS - 51
    for name, order in ORDERS.items():
        assert (epoch := checked(order(dataset))) == valid[name][: len(epoch)]


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "packing"), CASES)
def test_a_shard_changes_under_a_served_stream(served, valid, harm, packing):
    root, client, parser = served
    name = f"{harm}-{packing}"
    harm_and_restore(client.dataset(name), root / name, harm, packing, parser, valid)
    assert ids(client.dataset("spared")) == list(range(RECORDS))


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "packing"), CASES)
def test_a_shard_changes_under_an_opened_stream(tmp_path, parser, valid, harm, packing):
    folder = write_dataset(tmp_path / f"{harm}-{packing}-{parser}", packing)
    harm_and_restore(shardserve.open(folder), folder, harm, packing, parser, valid)


def flip(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


def fail(data):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.parametrize("on_damage", ["fail", "skip"])
@pytest.mark.parametrize("fault", [flip, fail, lambda data: b"", lambda data: data[:100]])
def test_one_bad_read_while_indexing_condemns_nothing(tmp_path, monkeypatch, fault, on_damage):
    faults, read_into = [fault], scanner._read_into

    def unreliable(file, into):
        data = bytes(into[: read_into(file, into)])
        data = faults.pop()(data) if faults else data
        into[: len(data)] = data
        return len(data)

    monkeypatch.setattr(scanner, "_read_into", unreliable)
    dataset = shardserve.open(write_dataset(tmp_path / "d"), on_damage=on_damage, threads=1)
    assert ids(dataset) == list(range(RECORDS)) and not faults


@pytest.mark.parametrize("fault", [flip, fail])
def test_one_bad_read_while_inflating_condemns_nothing(tmp_path, monkeypatch, fault):
    faults, contents = [fault], indexer.contents

    def unreliable(file, compression):
        return (faults.pop()(piece) if faults else piece for piece in contents(file, compression))

    monkeypatch.setattr(indexer, "contents", unreliable)
    dataset = shardserve.open(write_dataset(tmp_path / "d", "gzip"), threads=1)
    assert ids(dataset) == list(range(RECORDS)) and not faults


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("suffix", [".tfrecord", ".index"])
def test_a_bad_read_of_a_record_is_tried_again(tmp_path, monkeypatch, suffix, times):
    monkeypatch.setattr(shardserve.native, "enabled", False)
    dataset = shardserve.open(write_dataset(tmp_path / "d"))
    faults, read_at = [flip] * times, reader._read_at

    def unreliable(path, offset, size):
        data = read_at(path, offset, size)
        return faults.pop()(data) if faults and path.suffix == suffix else data

    monkeypatch.setattr(reader, "_read_at", unreliable)
    assert dataset[5]["id"] == 5 and not faults
    assert ids(dataset) == list(range(RECORDS))


def test_a_mapped_record_that_is_bad_only_once_is_read_again(tmp_path, monkeypatch):
    path = write_dataset(tmp_path / "d") / "0.tfrecord"
    dataset, before = shardserve.open(path.parent), path.read_bytes()
    results, read = [], reader.ColumnReader.read_natively

    def then_restore(self, indices):
        results.append(read(self, indices))
        overwrite(path, before)
        return results[-1]

    overwrite(path, b"junk", 5000)
    monkeypatch.setattr(reader.ColumnReader, "read_natively", then_restore)
    assert ids(dataset, batch_size=RECORDS) == list(range(RECORDS))
    assert results[0].row == 0 and len(results) == 2


def test_rot_that_changes_no_time_never_shifts_another_readers_records(
    tmp_path, monkeypatch, parser
):
    """The second index has one record fewer, for a shard that seems to be the same."""
    monkeypatch.setattr("shardserve.storage.local.stamp_of", lambda path: "unchanging")
    path = write_dataset(tmp_path / "d") / "0.tfrecord"
    first, second = (shardserve.open(path.parent, on_damage="skip") for _ in range(2))
    overwrite(path, b"junk", 5000)
    with pytest.raises(ss.MismatchError):
        ids(first)
    try:
        assert second[7]["id"] == 7
    except (ss.MismatchError, ss.UnavailableError):
        assert parser == "protobuf"  # It has no map of the old index.
    assert ids(shardserve.open(path.parent, on_damage="skip")) == list(range(1, RECORDS))


@pytest.mark.slow
def test_a_shard_that_could_not_be_read_at_the_start_is_tried_again(tmp_path):
    folder = write_dataset(tmp_path / "late")
    away = (folder / "1.tfrecord").rename(tmp_path / "away")
    (folder / "1.tfrecord").symlink_to(tmp_path / "mounted")
    with Server(folder) as server:
        assert server.http.get("/v1/datasets/late").json()["status"] == "failed"
        away.rename(tmp_path / "mounted")
        wait_until(lambda: server.http.get("/v1/datasets/late").json()["status"] == "ready")
        assert ids(ss.Client(server.url).dataset("late")) == list(range(RECORDS))
