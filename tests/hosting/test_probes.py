"""What a fleet asks of a server: an honest readiness probe, and both address families."""

import gzip
import re
import signal
import socket
import sys
from pathlib import Path

import httpx
import pytest

from namespaces import isolated
from support import ROOT, Server, framed, numbered, wait_until, write_file, write_shard

MANIFEST = (ROOT / "deploy/kubernetes/deployment.yaml").read_text()
PROBE = re.search(r'readinessProbe:.*\n.*path: "(.*)"', MANIFEST)[1]
TRUNCATED = framed(numbered(9))[:-3]


def probes(server):
    """Each on a new connection, so that every worker is asked."""
    return {httpx.get(server.url + PROBE, trust_env=False).status_code for _ in range(4)}


@pytest.mark.slow
@pytest.mark.parametrize("good", [0, 1])
def test_a_server_that_starts_with_bad_datasets_fails_the_manifests_probe(tmp_path, good):
    paths = [
        write_file(tmp_path / "secret.tfrecord", TRUNCATED),
        write_file(tmp_path / "large.tfrecord", gzip.compress(framed(numbered(999)))),
        *[write_shard(tmp_path / "good.tfrecord", numbered(3))] * good,
    ]
    with Server(*paths, "--cache-size", 99, env={"SHARDSERVE_TOKEN": "sesame"}) as server:
        listed = server.http.get("/v1/datasets", headers={"Authorization": "Bearer sesame"}).json()
        assert {"damaged", "failed"} <= {dataset["status"] for dataset in listed["datasets"]}
        assert server.http.get("/readyz").status_code == 200
        refusal = server.http.get(PROBE)
        assert refusal.status_code == 503 and "secret" not in refusal.text
        assert f"{good} of {good + 2} datasets" in refusal.json()["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_bad_dataset_that_a_reload_finds_takes_no_server_out(tmp_path, workers):
    write_shard(tmp_path / "good" / "0.tfrecord", numbered(3))
    write_shard(tmp_path / "other" / "0.tfrecord", numbered(3))
    with Server(tmp_path, "--reload-seconds", 0, "--workers", workers) as server:
        assert server.http.get(PROBE).status_code == 200
        write_file(tmp_path / "late" / "0.tfrecord", TRUNCATED)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: '"damaged"' in server.http.get("/v1/datasets").text)
        assert probes(server) == {200}


@pytest.mark.slow
@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_listening_on_every_address():
    result = isolated(
        sys.executable, "-m", "pytest", Path(__file__).with_name("on_every_address.py")
    )
    assert result.returncode == 0, result.stdout + result.stderr
