"""Drawing Examples, and comparing what the C kernels and protobuf make of them."""

import random

import numpy as np
import pytest
from google.protobuf.internal import api_implementation

from shardserve import native
from shardserve.catalog import reader
from shardserve.catalog.catalog import Catalog
from shardserve.formats.columns import Request
from shardserve.settings import load_settings
from shardserve_client.core.columns import Layout, stored_values
from shardserve_client.errors import DataError
from support import field, varint

KEYS = [b"", b"a", b"seven77", b"eight888", b"a/rather/long/key/1", b"a/rather/long/key/2", b"\xff"]
TYPES = ["bytes", "float32", "int64"]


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


def open_snapshot(path):
    with Catalog(load_settings(paths=[str(path)])) as catalog:
        catalog.wait()
        return catalog.snapshot(path.stem)


def open_reader(path):
    return open_snapshot(path).reader


def plain(column, type):
    values = stored_values(column, type)
    if type == "float32" and api_implementation.Type() == "python":  # It loses the bits of NaNs.
        values = np.where(np.isnan(values), np.float32("nan"), values)
    values = values.tolist() if type == "bytes" else values.tobytes()
    return values, *(None if part is None else part.tolist() for part in column[2:])


def assert_same_columns(records, requests, indices, compact):
    """Returns whether the records fitted the requests."""
    columns = reader.ColumnReader(records, requests, compact)
    ours = columns.read_natively(indices)
    if isinstance(ours, reader.Fault):
        columns.read_with_protobuf(indices[: ours.row])
        with pytest.raises(DataError):
            columns.read_with_protobuf(indices[ours.row : ours.row + 1])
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
