"""JAX and Keras on two loopback processes: 101 records, 3 epochs, and 16 rows in a step."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import shardserve_client as ss

pytestmark = pytest.mark.slow


def launch(server, folder, backend, *frameworks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "KERAS_BACKEND": backend,
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, Path(__file__).with_name("jax_keras_job.py"), server.url, folder]
    ranks = [
        subprocess.Popen([*command, str(port), rank, backend, *frameworks], env=environment)
        for rank in "01"
    ]
    try:
        # One that fails leaves the other waiting for it.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0, 0]
    return [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in "01"]


@pytest.fixture(scope="module")
def on_jax(training_server, tmp_path_factory):
    return launch(training_server, tmp_path_factory.mktemp("jax"), "jax", "keras")


@pytest.fixture(scope="module")
def expected(remote):
    """The ids of each step of each epoch."""
    records = remote[0].take(101)
    epochs = [[b["id"].tolist() for b in records.batches(16, ["id"], epoch=e)] for e in range(3)]
    orders = [tuple(i for step in steps for i in step) for steps in epochs]
    assert len({*orders}) == 3 and all(sorted(order) == list(range(101)) for order in orders)
    return [[sorted(step) for step in steps] for steps in epochs]


@pytest.mark.parametrize("name", ["auto", "no rank", "interleaved", "columns", "shared"])
def test_jax_builds_global_arrays_and_resumes(on_jax, expected, remote, name):
    (unbroken, resumed), other = (seen["jax"]["runs"][name] for seen in on_jax)
    assert [unbroken, resumed] == other == [unbroken, unbroken]
    assert [[sorted(b["id"]) for b in unbroken if b["epoch"] == e] for e in range(3)] == expected
    stored = next(remote[0].batches(101, ["x"], shuffle=False))["x"]
    assert all(b["rows"] == 16 and b["x"] == stored[b["id"]].tolist() for b in unbroken)


def test_jax_packs_shares_ranks_and_keeps_collectives_to_the_caller(on_jax, remote):
    tokens = {"a": ss.Padded(key="tokens"), "b": ss.Padded(key="tokens")}
    packed = list(remote[0].take(101).batches(4, tokens, pack={"a": 64, "b": 80}))[:3]
    for rank, seen in enumerate(seen["jax"] for seen in on_jax):
        assert [b["b"] for b in seen["packed"]] == [b["b"].tolist() for b in packed]
        assert seen["ranks"] == [{"rank": rank, "world_size": 2}, {"rank": 0, "world_size": 1}]
        assert seen["threads"] == []


@pytest.mark.parametrize("framework", ["jax", "keras"])
def test_what_cannot_be_right_is_refused(on_jax, framework):
    for seen in on_jax:
        for words, message in seen[framework]["refusals"].items():
            assert words in message


def test_keras_on_jax(on_jax, expected):
    for seen in on_jax:
        assert len(seen["keras"]["runs"]) == 4
        for name, epochs in seen["keras"]["runs"].items():
            assert epochs == expected, name


def test_keras_on_torch(training_server, tmp_path, expected):
    """Each process logs its own rows."""
    first, second = (seen["keras"] for seen in launch(training_server, tmp_path, "torch", "keras"))
    assert len(first["runs"]) == 3
    for name in first["runs"]:
        epochs = zip(first["runs"][name], second["runs"][name], strict=True)
        joined = [[sorted(a + b) for a, b in zip(*epoch, strict=True)] for epoch in epochs]
        assert joined == expected, name
    assert all(words in message for words, message in first["refusals"].items())
