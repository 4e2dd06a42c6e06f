"""With no flags, a server uses its machine; the flags that are given keep their meaning."""

import os
import socket
from collections import Counter

import numpy as np
import psutil
import pytest

import shardserve_client as ss
from shardserve import settings as settings_module
from shardserve.api import sizing
from shardserve.execution.executor import executor
from shardserve.execution.memo import Memo
from shardserve.settings import load_settings
from support import Server, command, ids, numbered, wait_until, write_shard

GIB = 1 << 30


@pytest.fixture
def on_machine(monkeypatch):
    def worker_settings(cores, gibibytes, **flags):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
        monkeypatch.setattr(settings_module, "_cgroups", lambda _: [])
        for module in (settings_module, sizing):
            monkeypatch.setattr(module, "memory_limit", lambda: gibibytes * GIB)
        return sizing.worker_settings(load_settings(**flags))

    return worker_settings


@pytest.mark.parametrize(
    ("cores", "gibibytes", "workers", "threads"),
    [(1, 1, 1, 1), (4, 64, 1, 4), (8, 32, 2, 4), (64, 256, 11, 6), (64, 16, 2, 32), (64, 2, 1, 64)],
)
def test_the_defaults_are_for_the_machine(on_machine, cores, gibibytes, workers, threads):
    each = on_machine(cores, gibibytes)
    assert (each.workers, each.threads) == (workers, threads)
    assert each.stream_memory == min(GIB, gibibytes * GIB // 8 // workers)
    assert each.batch_memory == each.decode_cache == min(4 * GIB, gibibytes * GIB // 4)


def test_given_values_are_for_the_server_unless_workers_is_given(on_machine):
    def chosen(**flags):
        each = on_machine(64, 256, **flags)
        return each.workers, each.threads, each.stream_memory, each.max_streams

    assert chosen(threads=4) == (1, 4, GIB, 2048)
    assert chosen(threads=24, stream_memory="2GiB", max_streams=400) == (4, 6, GIB // 2, 100)
    assert chosen(max_streams=3) == (1, 64, GIB, 3)
    assert chosen(stream_memory="256MiB") == (2, 32, GIB // 8, 2048)
    assert chosen(workers=1) == (1, 64, GIB, 2048)
    assert chosen(workers=4) == (4, 16, GIB, 2048)
    assert chosen(workers=4, threads=3, stream_memory="2GiB", max_streams=9) == (4, 3, 2 * GIB, 9)


@pytest.mark.parametrize(("workers", "kept"), [(1, 8), (4, 2)])
def test_workers_divide_each_memo(monkeypatch, workers, kept):
    monkeypatch.setattr(executor, "_settings", load_settings(workers=workers))
    memo, result = Memo(GIB), np.broadcast_to(np.uint8(0), 120 << 20)
    for key in range(10):
        memo.get(key, lambda: result)
    assert len(memo._done) == kept


@pytest.mark.slow
def test_connections_spread_evenly_over_the_workers_of_a_large_machine(tmp_path):
    shard = write_shard(tmp_path / "d.tfrecord", numbered(5))
    script = (
        "import os, shardserve.settings as s, shardserve.api.sizing as z, shardserve.cli as cli;"
        "os.sched_getaffinity = lambda _: range(18); s._cgroups = lambda _: [];"
        "z.memory_limit = lambda: 64 << 30; cli.main()"
    )
    with Server(shard, program=[command()[0], "-c", script, "serve"]) as server:
        assert ids(ss.Client(server.url).dataset("d")) == list(range(5))
        children = psutil.Process(server.process.pid).children()
        workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        assert len(workers) == 3
        peers = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(30)]
        ports = {peer.getsockname()[1] for peer in peers}

        def accepted():
            held = ((w.pid, c.raddr) for w in workers for c in w.net_connections())
            counts = Counter(pid for pid, peer in held if peer and peer.port in ports)
            return counts.total() == 30 and counts

        counts = wait_until(accepted)
        for peer in peers:
            peer.close()
        assert len(counts) == 3 and max(counts.values()) <= 13, counts
        assert "Traceback" not in server.log
