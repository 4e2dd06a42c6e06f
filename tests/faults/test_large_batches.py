"""Batches that are large because of their records, on a server whose memory is capped."""

import re
import sys
from pathlib import Path

import pytest

import shardserve_client as ss
from support import Server, command, framed, write_file, write_shard

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")]

CAPPED = {
    "program": ["prlimit", f"--data={3 << 29}", "--cpu=120", *command("serve")],
    "env": {"OPENBLAS_NUM_THREADS": "1"},
}


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


def test_millions_of_rows_of_tokens_are_refused_before_they_are_read(tmp_path):
    """They are stored in 1 GB, and would take 7 GB."""
    records = [{"id": i, "tokens": [1] * (100 + i % 200)} for i in range(1000)]
    shard = write_file(tmp_path / "tokens.tfrecord", framed(records) * 200)
    with Server(shard, "--batch-memory", "4GiB", **CAPPED) as server:
        dataset = ss.Client(server.url).dataset("tokens")
        with pytest.raises(ss.RequestError, match=r"4,194,304 would take .*--batch-memory"):
            next(dataset.batches(1 << 22, ["tokens"], last="wrap", epochs=None))
        assert peak_bytes(server) < 600 << 20
        assert len(next(dataset.batches(1000))["tokens"]) == 1000


def test_a_stream_whose_records_grow_stays_within_the_budget(tmp_path):
    sizes = [1000] * 2000 + [10 << 20] * 40
    for number, group in enumerate([sizes[:2000], *([size] for size in sizes[2000:])]):
        write_shard(
            tmp_path / "d" / f"{number}.tfrecord", [{"id": 1, "x": bytes(n)} for n in group]
        )
    # Without maps, since the pages of mapped shards would count as the server's.
    unmapped = (
        "from shardserve.catalog import reader; reader._max_maps = lambda: 0;"
        "import runpy; runpy.run_module('shardserve', run_name='__main__')"
    )
    program = [*CAPPED["program"][:3], sys.executable, "-c", unmapped, "serve"]
    flags = ("--stream-memory", "64MiB", "--threads", 2)
    with Server(tmp_path / "d", *flags, program=program, env=CAPPED["env"]) as server:
        dataset, before = ss.Client(server.url).dataset("d"), peak_bytes(server)
        assert [len(batch["x"][0]) for batch in dataset.batches(1, shuffle=False)] == sizes
        assert peak_bytes(server) - before < 100 << 20
