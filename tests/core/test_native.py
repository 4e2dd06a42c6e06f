"""The C kernels against their protobuf reference, on seeded records both sound and garbled."""

import random
import struct

import numpy as np
import pytest

from fuzz.records import (
    Records,
    assert_same_columns,
    draw_request,
    open_reader,
    open_snapshot,
    scan,
)
from shardserve import native
from shardserve.catalog import reader
from shardserve.formats import framing
from shardserve.formats.columns import Request
from shardserve.formats.scanner import NativeScanner, ReferenceScanner, Stop
from shardserve_client.core.columns import Layout
from support import field, framed, header, write_shard


@pytest.fixture(params=["vector", "portable"], autouse=True)
def instructions(request):
    native.kernels.select_instructions(request.param == "portable")
    yield
    native.kernels.select_instructions(False)


@pytest.mark.parametrize("seed", range(3))
def test_scans_agree(seed):
    records = Records(seed, oddness=0.05 * seed)
    for _ in range(60):
        data = framed([records.record(), *(records.garbled() for _ in range(5))])
        data = data[: records.random.choice([None, None, records.random.randrange(len(data))])]
        strict = records.random.random() < 0.2
        ours, theirs = NativeScanner(strict), ReferenceScanner(strict)
        assert scan(ours, data) == scan(theirs, data)
        assert ours.tally() == theirs.tally(), data.hex()


@pytest.mark.parametrize(("seed", "oddness"), [(0, 0), (1, 0.02), (2, 0.2)])
def test_batches_agree(tmp_path, seed, oddness):
    records = Records(seed, oddness)
    payloads = [records.record() for _ in range(100)] + [records.garbled() for _ in range(100)]
    # Mostly text, so that the shard counts as bytes and keeps its garbled records.
    shard = open_reader(write_shard(tmp_path / "data.tfrecord", payloads + [b"text"] * 300))
    pick, fitted = records.random, 0
    for _ in range(300):
        pool, rows = pick.choice([(100, 20), (100, 3), (200, 1), (200, 1)])
        indices = np.array(pick.choices(range(pool), k=rows))
        requests = [draw_request(pick) for _ in range(pick.randint(1, 4))]
        fitted += assert_same_columns(shard, requests, indices, compact=pick.random() < 0.7)
    assert 50 < fitted < 280


def test_varints_of_every_length_at_every_place_in_a_block(tmp_path):
    runs = [
        b"\x01" * before + b"\xff" * length + ending
        for before in range(70)
        for length in (6, 7, 8, 9, 10, 70)
        for ending in (b"", b"\x01", b"\x7f\x02")
    ]
    payloads = [field(1, field(1, field(1, b"a") + field(2, field(3, field(1, r))))) for r in runs]
    ours, theirs = NativeScanner(False), ReferenceScanner(False)
    assert scan(ours, framed(payloads)) == scan(theirs, framed(payloads))
    assert ours.tally() == theirs.tally()
    shard = open_reader(write_shard(tmp_path / "data.tfrecord", payloads))
    requests = [Request(Layout("a", "int64"), b"a", False)]
    fitted = [assert_same_columns(shard, requests, np.array([i]), False) for i in range(len(runs))]
    assert sum(fitted) == 70 * 4 * 2


@pytest.mark.parametrize("bits", [7, 8, 15, 16, 31, 32, 62])
def test_narrowing_loses_nothing_at_the_edges(dataset_of, bits):
    for edge in (2**bits - 1, 2**bits, -(2**bits), -(2**bits) - 1):
        for others in ([0], [-1]):
            values = others * 300 + [edge]
            assert dataset_of([{"x": values}])[0]["x"].tolist() == values


def test_checksums_of_every_size():
    assert framing.checksum(b"123456789") == 0xC78AB0E5
    noise = random.Random(0).randbytes(20_000)
    data = framed([noise[:size] for size in [*range(400), *range(6100, 6300), 20_000]])
    assert scan(NativeScanner(False), data)[:2] == (len(data), Stop.NEED_MORE)


def test_finding_a_header(parser):
    for junk in (b"", b"x", bytes(50), b"abc" * 30 + header(2**63)):
        assert framing.find_header(junk + header(300) + b"tail") == len(junk)
        assert framing.find_header(junk + header(300)[:-1]) == -1


def test_shards_beyond_the_limit_on_maps_are_read_too(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_max_maps", lambda: 0)
    shard = open_reader(write_shard(tmp_path / "data.tfrecord", [{"a": 5}, {"a": 6}]))
    assert assert_same_columns(
        shard, [Request(Layout("a", "int64"), b"a", False)], np.r_[1, 0], True
    )


def test_the_reader_says_which_fault_it_met(tmp_path):
    path = write_shard(tmp_path / "data.tfrecord", [{"a": [5]}, {"a": [6, 7], "b": b"x" * 9000}])
    snapshot = open_snapshot(path)

    def fault(*layout):
        status, row = snapshot.columns([Layout("a", *layout)]).read_natively(np.r_[0, 1])
        return status.name, row

    def overwrite(path, at, data):
        with path.open("r+b") as file:
            file.seek(at)
            file.write(data)

    assert fault("float32") == ("WRONG_KIND", 0)
    assert fault("int64", 1) == ("WRONG_COUNT", 1)
    overwrite(path, 5000, b"junk")
    assert fault("int64") == ("BAD_CHECKSUM", 1)
    overwrite(path, 4096, bytes(4096))
    assert fault("int64") == ("MISSING", 1)
    overwrite(snapshot.shards[0].slot.index, 0, bytes(16))
    assert fault("int64") == ("BAD_INDEX", 0)


def test_the_kernels_check_their_arguments(tmp_path):
    shard = open_reader(write_shard(tmp_path / "data.tfrecord", [{"a": 5}]))
    columns = reader.ColumnReader(shard, [Request(Layout("a", "int64"), b"a", False)])
    for index in (-1, 1, 2**62):
        assert columns.read_natively(np.r_[0, index]) == (native.Status.NO_RECORD, 1)
    with pytest.raises(ValueError, match="SLACK"):
        NativeScanner(False).scan(memoryview(struct.pack("<Q", 1) * 4), 32, 0)
    with pytest.raises(ValueError, match="position"):
        native.kernels.permute(np.array([5]), 5, 8, bytes(80))
