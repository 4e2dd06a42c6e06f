"""Example and SequenceExample: the C kernels must tally and read just as protobuf does."""

import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from shardserve import native
from shardserve.formats import scanner, tally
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

    strict, most = pick.random() < 0.2, pick.choice([3, 1000, 1000])
    with patch.object(scanner, "MAX_KEYS", most), patch.object(tally, "MAX_KEYS", most):
        ours, theirs = scanner.NativeScanner(strict), scanner.ReferenceScanner(strict)
        for payload in payloads:
            assert scan(ours, framed([payload])) == scan(theirs, framed([payload])), payload.hex()
            assert are_alike(ours.tally(), theirs.tally()), payload.hex()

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


def are_alike(one, other):
    """Where a record's two maps alternate, a full table may lack other keys on each path."""
    if not one.keys_overflowed:
        return one == other
    shared = one.features.keys() & other.features.keys()
    return (
        replace(one, features={}) == replace(other, features={})
        and len(one.features) == len(other.features)
        and all(one.features[name] == other.features[name] for name in shared)
    )
