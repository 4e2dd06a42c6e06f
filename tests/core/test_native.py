"""The C kernels against their protobuf reference, on seeded records both sound and garbled."""

import random
import struct

import numpy as np
import pytest

from shardserve import native
from shardserve.catalog import reader
from shardserve.catalog.catalog import Catalog
from shardserve.formats import framing
from shardserve.formats.columns import Request
from shardserve.formats.scanner import NativeScanner, ReferenceScanner, Stop
from shardserve.settings import load_settings
from shardserve_client.columns import Layout, stored_values
from shardserve_client.errors import DataError
from support import field, framed, header, varint, write_shard

KEYS = [b"", b"a", b"seven77", b"eight888", b"a/rather/long/key/1", b"a/rather/long/key/2", b"\xff"]
TYPES = ["bytes", "float32", "int64"]


@pytest.fixture(params=["vector", "portable"], autouse=True)
def instructions(request):
    native.kernels.select_instructions(request.param == "portable")
    yield
    native.kernels.select_instructions(False)


class Records:
    """Draws Examples in every encoding that protobuf allows."""

    def __init__(self, seed, oddness):
        self.random, self.oddness = random.Random(seed), oddness

    def odd(self):
        return self.random.random() < self.oddness

    def unknown(self):
        choices = [b"\x78\x01", b"\x79" + bytes(8), b"\x7d" + bytes(4), field(99, b"abc")]
        choices += [b"\x7b\x08\x01\x7c", b"\x09" + bytes(8), b"\x10\x01"]
        return self.random.choice(choices) if self.odd() else b""

    def field(self, number, body):
        length = varint(len(body))
        if self.odd():  # A length with needless bytes.
            length = length[:-1] + bytes([length[-1] | 128, 0])
        return self.unknown() + varint(number << 3 | 2) + length + body

    def values(self, kind):
        pick = self.random
        count = pick.choice([0, 1, 1, 1, 1, 2, 3, 40, 200])
        if kind == 1:
            size = pick.choice([0, 1, 8, 8, 17, 64, 130])
            items = [
                pick.randbytes(pick.choice([size, pick.randint(0, size)])) for _ in range(count)
            ]
            return b"".join(self.field(1, item) for item in items[:5])
        bits, sign = pick.choice([1, 7, 8, 16, 31, 32, 56, 57, 64]), pick.choice([1, 1, 1, -1])
        numbers = [pick.getrandbits(pick.randint(1, bits)) * sign for _ in range(count)]
        items = [pick.randbytes(4) if kind == 2 else varint(number) for number in numbers]
        cut = pick.randint(0, count) if self.odd() else count
        tag = b"\x0d" if kind == 2 else b"\x08"
        runs = [self.field(1, b"".join(items[:cut])), b"".join(tag + item for item in items[cut:])]
        return b"".join(runs[:: pick.choice([1, -1])])

    def feature(self, key):
        kinds = [self.random.randint(1, 3) if self.odd() else KEYS.index(key) % 3 + 1]
        kinds = self.random.choices([1, 2, 3], k=self.random.randint(0, 2)) if self.odd() else kinds
        return b"".join(self.field(kind, self.values(kind)) for kind in kinds)

    def steps(self, key):
        return b"".join(self.field(1, self.feature(key)) for _ in range(self.random.randint(0, 3)))

    def map(self, value):
        entries = b""
        for key in self.random.choices(KEYS, k=self.random.randint(0, 9)):
            values = self.random.randint(0, 2) if self.odd() else 1
            parts = [self.field(1, key), *(self.field(2, value(key)) for _ in range(values))]
            entries += self.field(1, b"".join(parts[::-1] if self.odd() else parts))
        return entries

    def record(self):
        record = self.field(1, self.map(self.feature))
        if self.random.random() < 0.5:
            record += self.field(2, self.map(self.steps))
        return record + self.record() if self.odd() else record

    def garbled(self):
        record = bytearray(self.record())
        for _ in range(self.random.randint(1, 3)):
            at = min(int(self.random.expovariate(1 / 40)), len(record))
            byte = self.random.choice([0, 0x80, 0xFF, 0x0A, 0x12, self.random.randrange(256)])
            record[at : at + self.random.choice([0, 1, 1, 2])] = [byte] * self.random.randint(0, 1)
        return bytes(record)


def scan(scanner, data):
    return scanner.scan(memoryview(data + b"\xff" * native.SLACK), len(data), 2**40)


def open_reader(path):
    with Catalog(load_settings(paths=[str(path)])) as catalog:
        catalog.wait()
        return catalog.snapshot(path.stem).reader


def plain(column, type):
    values = stored_values(column, type)
    values = values.tolist() if type == "bytes" else values.tobytes()
    return values, *(None if part is None else part.tolist() for part in column[2:])


def assert_same_columns(records, requests, indices, compact):
    """Returns whether the records fitted the requests."""
    columns = reader.ColumnReader(records, requests, compact)
    ours = columns.read_natively(indices)
    if isinstance(ours, int):
        columns.read_with_protobuf(indices[:ours])
        with pytest.raises(DataError):
            columns.read_with_protobuf(indices[ours : ours + 1])
        return False
    theirs = columns.read_with_protobuf(indices)
    for request, mine, reference in zip(requests, ours, theirs, strict=True):
        assert plain(mine, request.layout.type) == plain(reference, request.layout.type), request
    return True


def draw_request(pick):
    key = pick.choice(KEYS)
    type = TYPES[KEYS.index(key) % 3] if pick.random() < 0.95 else pick.choice(TYPES)
    width = pick.choice([None] * 6 + [1, 1, 2])
    layout = Layout(key.hex(), type, width, pick.random() < 0.7, pick.random() < 0.2)
    whole = Request(Layout(None, "bytes", 1), None, False)
    return whole if pick.random() < 0.05 else Request(layout, key, pick.random() < 0.4)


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


def test_the_kernels_check_their_arguments(tmp_path):
    shard = open_reader(write_shard(tmp_path / "data.tfrecord", [{"a": 5}]))
    columns = reader.ColumnReader(shard, [Request(Layout("a", "int64"), b"a", False)])
    assert [columns.read_natively(np.r_[0, index]) for index in (-1, 1, 2**62)] == [1, 1, 1]
    with pytest.raises(ValueError, match="SLACK"):
        NativeScanner(False).scan(memoryview(struct.pack("<Q", 1) * 4), 32, 0)
    with pytest.raises(ValueError, match="position"):
        native.kernels.permute(np.array([5]), 5, 8, bytes(80))
