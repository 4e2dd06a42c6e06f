"""Runs: the frames of `read_frames` must be those that Python makes of `read_batch`'s columns."""

import json
import struct
import tempfile
from pathlib import Path
from random import Random

import numpy as np

from shardserve.catalog.index import masks_of
from shardserve.formats.framing import ENTRY_DTYPE, FRAMING_SIZE, checksum
from shardserve.native import kernels
from shardserve.pipeline.batch import plain_tensor_names
from shardserve_client.core import wire
from support import framed

from .mutations import mutate_message
from .records import Records, draw_request

USES_C = True
SHORT = 500
OUTCOMES = ["whole", "part", "none"]
CHOICES = struct.Struct("<IBBB")
"""An input's start: a seed for the requests and record numbers; rows; batches; metadata's size."""
SEPARATOR = b"\xfe\xed\xfa\xce"
"""It lies between the records that follow."""


def example(pick, mutated=0):
    maker = Records(pick.random(), oddness=pick.choice([0, 0, 0.02]))
    records = [maker.record() for _ in range(pick.randint(1, 4))]
    records += [mutate_message(pick, pick.choice(records)) for _ in range(mutated)]
    return pick.randbytes(CHOICES.size) + SEPARATOR.join(records)


def case(pick, folder):
    return check(example(pick, pick.choice([0, 0, 1])))


def check(data):
    seed, rows, batches, note_size = CHOICES.unpack_from(data.ljust(CHOICES.size))
    pick, records = Random(seed), data[CHOICES.size :].split(SEPARATOR)
    requests = [draw_request(pick) for _ in range(pick.choice([0, 1, 1, 1, 2, 2, 4]))]
    compiled = kernels.compile_requests(tuple(request.for_kernel() for request in requests))
    names = plain_tensor_names({f"output {n}": [request] for n, request in enumerate(requests)})
    metadata = [{"note": "x" * (note_size + n)} for n in range(1 + batches % 6)]
    # Each batch draws on a few records, so that a run may meet a fault after valid batches.
    pools = [pick.choices(range(len(records)), k=pick.randint(1, 3)) for _ in metadata]
    numbers = np.array([pick.choices(pool, k=1 + rows) for pool in pools], np.int64)
    if pick.random() < 0.05:
        numbers[-1, -1] = pick.choice([-1, len(records), 2**63 - 1])
    compact = pick.random() < 0.7

    kernels.select_instructions(pick.random() < 0.2)
    with tempfile.TemporaryDirectory() as folder:
        shards = open_shard(Path(folder), records)
        described = tuple(json.dumps(one).encode() for one in metadata)
        pieces, count = kernels.read_frames(shards, compiled, numbers, compact, names, described)
        frames = []
        for batch, one in zip(numbers, metadata, strict=True):
            columns = kernels.read_batch(shards, compiled, batch, compact, np.frombuffer)
            if isinstance(columns, tuple):
                break
            parts = zip(names, [batch, *(part for c in columns for part in c)], strict=True)
            tensors = {name.decode(): part for name, part in parts if part is not None}
            frames.append(b"".join(wire.encode_frame(wire.Frame(one, tensors))))
    assert (count, b"".join(pieces)) == (len(frames), b"".join(frames))
    assert all(len(piece) for piece in pieces)
    return "whole" if count == len(metadata) else "part" if count else "none"


def open_shard(folder, records):
    """Indexed by hand, since the indexer would leave out the records that are not Examples."""
    index = np.zeros(len(records), ENTRY_DTYPE)
    ends = np.cumsum([0, *(len(record) + FRAMING_SIZE for record in records)], dtype=np.uint64)
    index["offset"] = ends[:-1] ^ masks_of(np.arange(len(records)))
    index["length"], index["checksum"] = list(map(len, records)), list(map(checksum, records))
    (folder / "data").write_bytes(framed(records))
    (folder / "index").write_bytes(index.tobytes())
    return kernels.open_shards(((bytes(folder / "data"), bytes(folder / "index"), len(index)),), 8)
