"""Tests of a server that listens on every address. test_probes.py runs them, off the network."""

import json
import socket

import pytest

import shardserve_client as ss
from support import Server, ids, numbered, run_cli, wait_until, write_shard

assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these through test_probes.py"


@pytest.mark.parametrize("workers", [1, 2])
def test_both_families_are_served(tmp_path, workers):
    shard = write_shard(tmp_path / "d.tfrecord", numbered(5))
    flags = ("--host", "::", "--workers", workers, "--log-format", "json")
    with Server(shard, *flags, env={"SHARDSERVE_TOKEN": "sesame"}) as server:
        for host in ("127.0.0.1", "[::1]"):
            with ss.Client(f"http://{host}:{server.port}", "sesame", retry_seconds=0) as client:
                assert ids(client.dataset("d")) == list(range(5))
        wait_until(lambda: server.log.count('"/v1/batches"') == 2)
        clients = {json.loads(line).get("client") for line in server.log.splitlines()}
        assert clients == {None, "127.0.0.1", "::1"}


def test_it_still_needs_a_token(tmp_path):
    shard = write_shard(tmp_path / "d.tfrecord", numbered(5))
    assert "Anyone who can reach ::" in run_cli("serve", shard, "--host", "::").stderr
