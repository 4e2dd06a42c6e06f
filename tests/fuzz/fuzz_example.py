"""Example and SequenceExample: the C kernels must tally and read just as protobuf does."""

import shutil

import numpy as np

from shardserve import native
from shardserve.formats.scanner import NativeScanner, ReferenceScanner
from support import framed, write_shard

from .mutations import mutate_message
from .records import Records, assert_same_columns, draw_request, open_reader, scan

USES_C = True
SHORT = 25
OUTCOMES = ["read"]
RECORDS = 24


def case(pick, folder):
    native.kernels.select_instructions(pick.random() < 0.3)
    records = Records(pick.random(), oddness=pick.choice([0, 0.02, 0.2]))
    payloads = [records.record() for _ in range(RECORDS // 4)]
    while len(payloads) < RECORDS:
        payloads.append(mutate_message(pick, pick.choice(payloads)))

    strict = pick.random() < 0.2
    ours, theirs = NativeScanner(strict), ReferenceScanner(strict)
    for payload in payloads:
        assert scan(ours, framed([payload])) == scan(theirs, framed([payload])), payload.hex()
        assert ours.tally() == theirs.tally(), payload.hex()

    # Mostly text, so that the shard counts as bytes and keeps its garbled records.
    shard = open_reader(write_shard(folder / "data.tfrecord", payloads + [b"text"] * 2 * RECORDS))
    batches = [[row] for row in range(RECORDS)]
    batches += [pick.choices(range(pool), k=12) for pool in (2, 6, 6, 8)]
    fitted = 0
    for rows in batches:
        requests = [draw_request(pick) for _ in range(pick.randint(1, 4))]
        fitted += assert_same_columns(shard, requests, np.array(rows), pick.random() < 0.7)
    shutil.rmtree(folder / "cache")
    return "read" if fitted else "refused"
