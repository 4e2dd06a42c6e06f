"""Runs on_ray.py inside namespaces of its own.

Ray listens on every address and asks cloud metadata services about its machine, so it is given
a network that has only loopback. Its many processes end with their process namespace.
"""

import importlib.util
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from namespaces import isolated
from support import numbered, run_cli, write_shard

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_on_a_cluster_of_two_nodes():
    cases = Path(__file__).with_name("on_ray.py")
    result = isolated(sys.executable, "-m", "pytest", "--disable-warnings", cases)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("address", ["local", "http://127.0.0.1:1"])
def test_an_address_of_the_wrong_form_starts_no_cluster(tmp_path, address):
    result = run_cli("index", write_shard(tmp_path / "a.tfrecord", numbered(1)), "--ray", address)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: --ray is a running cluster's HOST:PORT")


def test_a_cluster_that_is_not_there_is_named(tmp_path):
    shard = write_shard(tmp_path / "a.tfrecord", numbered(1))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        result = run_cli("stats", shard, "--ray", address)
    assert result.stderr == f"Error: No Ray cluster responds at {address}: Connection refused.\n"


def test_without_ray_the_extra_is_named():
    hidden = "import sys; sys.modules['ray'] = None; import shardserve.cluster"
    result = subprocess.run([sys.executable, "-c", hidden], capture_output=True, text=True)
    assert "pip install 'shardserve[ray]'" in result.stderr
