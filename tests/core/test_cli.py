import json
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

import shardserve
import shardserve_client as ss
from shardserve.settings import Settings, load_settings
from support import (
    ROOT,
    Server,
    command,
    framed,
    ids,
    numbered,
    run_cli,
    run_here,
    wait_until,
    write_file,
    write_shard,
)


@pytest.fixture
def data(tmp_path):
    write_shard(tmp_path / "d" / "train.tfrecord", [{"id": i, "x": b"\1\2"} for i in range(1200)])
    write_shard(tmp_path / "d" / "test.tfrecord", [{"id": 0, "x": b"\3\4"}])
    write_file(tmp_path / "d" / "_SUCCESS", b"")
    return tmp_path / "d"


def test_looking_at_shards(data):
    listing = run_cli("ls", data, check=True)
    assert listing.stdout.splitlines()[2].split()[:3] == ["d.train", "1,200", "1"]
    assert "Skipped _SUCCESS" in listing.stderr
    assert run_here("count", data / "train.tfrecord", check=True).stdout == "1200\n"
    assert json.loads(run_here("count", data, "--json").stdout)["total"] == 1201
    row = run_here("schema", data, check=True).stdout.splitlines()[-1]
    assert row.split() == ["x", "bytes", "1", "2", "1,200", "Fixed()"]
    indexed = json.loads(run_here("index", data, "--json", check=True).stdout)["datasets"]
    assert [(d["name"], d["records"]) for d in indexed] == [("d.test", 1), ("d.train", 1200)]


def test_damage_fails_the_commands_that_would_mislead(data):
    assert run_here("verify", data).returncode == 0
    write_file(data / "test.tfrecord", framed(numbered(3))[:-1])
    place = "test.tfrecord, record 2, byte offset 62"
    counting, verifying = run_here("count", data), run_here("verify", data)
    assert (counting.returncode, verifying.returncode) == (1, 1) and place in counting.stderr
    assert place in verifying.stdout and place not in verifying.stderr
    assert "is damaged in 1 place" in verifying.stderr
    skipping = run_here("count", data / "test.tfrecord", "--on-damage", "skip", check=True)
    assert skipping.stdout == "2\n" and "dropped 30 bytes in 1 place" in skipping.stderr


def assert_one_sentence(result, words):
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    assert words in result.stderr


@pytest.mark.slow
def test_failures_to_start_take_one_sentence(data, tmp_path):
    (tmp_path / "nothing").mkdir()
    hollow = write_file(tmp_path / "hollow.tfrecord", b"")
    assert_one_sentence(run_cli("serve", tmp_path / "nothing", "--port", 0), "no TFRecord shards")
    assert_one_sentence(run_cli("serve", hollow, "--port", 0), "no records")
    unwritable = run_cli("serve", data, "--port", 0, "--cache-dir", hollow / "cache")
    assert_one_sentence(unwritable, f"Cannot write to the cache folder {hollow / 'cache'}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_sentence(run_cli("serve", data, "--port", port), f"Port {port} on 127.0.0.1 is")


def test_the_fallback_serves_the_same_and_says_so(data):
    with Server(data, env={"SHARDSERVE_NO_NATIVE": "1"}) as server:
        assert "parser: protobuf" in server.log
        served = ids(ss.Client(server.url).dataset("d.train"), shuffle=True)
    assert served == ids(shardserve.open(data, "train"), shuffle=True)


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_stops_the_server_despite_a_paused_reader(data, number, workers):
    with Server(data, "--workers", workers) as server:
        assert "parser: native" in server.log
        dataset = ss.Client(server.url).dataset("d.train")
        assert ids(dataset) == list(range(1200))
        with dataset.batches(1000, epochs=None, prefetch_bytes=0) as stream:
            next(stream)
            server.process.send_signal(number)
            server.process.wait(30)
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_2000_shards_under_256_open_files(tmp_path):
    for number in range(2000):
        write_shard(tmp_path / "many" / f"part-{number}", [{"id": number}])
    with Server(tmp_path / "many", open_files=256) as server:
        assert ids(ss.Client(server.url).dataset("many"), batch_size=2000) == list(range(2000))


def test_a_terminal_gets_a_progress_bar(tmp_path):
    write_shard(tmp_path / "slow.tfrecord", numbered(1) * 30_000)
    ours, theirs = pty.openpty()
    environment = {**os.environ, "SHARDSERVE_NO_NATIVE": "1", "TERM": "xterm"}
    with subprocess.Popen(command("index", tmp_path), stderr=theirs, env=environment):
        shown = b""
        while b"indexes are in" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b"Indexing" in shown


def test_the_demo_reads_an_epoch_and_keeps_serving(tmp_path):
    with Server("--cache-dir", tmp_path, program=command("demo")) as server:
        wait_until(lambda: "records/s" in server.log)
        assert "Read an epoch of 50,000" in server.log and "Skipped" not in server.log
        assert ss.Client(server.url).dataset("shapes")[49_999]["id"] == 49_999


CONFIG = """
port = 1
threads = 3
on-damage = "skip"
[datasets.pixels]
path = "d/train.tfrecord"
features.image = { spec = "Raw", key = "x", stored_dtype = "uint8", shape = [2] }
"""


def test_flags_outrank_variables_which_outrank_the_config(tmp_path, monkeypatch):
    config = write_file(tmp_path / "c.toml", CONFIG.encode("utf-8-sig"))
    monkeypatch.setenv("SHARDSERVE_PORT", "2")
    monkeypatch.setenv("SHARDSERVE_THREADS", "4")
    settings = load_settings(config, threads=5, port=None)
    assert (settings.on_damage, settings.port, settings.threads) == ("skip", 2, 5)


def test_the_config_gives_a_dataset_its_specs(data):
    with Server("--config", write_file(data.parent / "c.toml", CONFIG.encode())) as server:
        dataset = ss.Client(server.url).dataset("pixels")
        assert dataset.specs() == {"image": ss.Raw("uint8", 2, key="x")}
        assert next(dataset.batches(1))["image"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "Did you mean 'port'"),
        ("port = 'x'", "port cannot be 'x'"),
        ("port = ", "not valid TOML"),
        ("version = 2", "only 1 is known"),
        ("datasets.a.pth = 'x'", "Did you mean 'path'"),
        ("datasets.a.features.x.spec = 'Fixd'", "Did you mean 'Fixed'"),
    ],
)
def test_bad_configs(tmp_path, text, message):
    with pytest.raises(ss.RequestError, match=message):
        load_settings(write_file(tmp_path / "c.toml", text.encode()))


def test_every_setting_is_a_documented_flag():
    flags, manual = run_here("serve", "--help").stdout, (ROOT / "docs/configuration.md").read_text()
    for name in Settings.model_fields.keys() - {"paths", "datasets", "token", "tokens"}:
        flag = f"--{name.replace('_', '-')}"
        assert flag in flags and flag in manual


def test_serving_imports_no_framework_and_the_client_no_server():
    def imported(module):
        code = f"import sys, {module}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    frameworks = {"tensorflow", "torch", "jax", "keras"}
    assert not imported("shardserve.cli, shardserve.api.server") & frameworks
    assert not imported("shardserve_client") & {*frameworks, "shardserve", "pydantic", "google"}
