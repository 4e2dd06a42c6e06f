"""Tests on a real cluster of two Ray nodes. test_ray.py runs them, cut off from the network."""

import contextlib
import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import PIL.Image
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardserve
import shardserve_client as ss
from support import framed, run_cli, wait_until, write_file, write_shard

assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these through test_ray.py"
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="ab" * 32)
# Find a dead node sooner, and do not starve on a busy machine.
os.environ.update(RAY_health_check_period_ms="1000", RAY_worker_niceness="0")

import ray  # noqa: E402
from ray import serve  # noqa: E402

from shardserve import cluster  # noqa: E402
from shardserve.cli import app as cli  # noqa: E402
from shardserve.cluster import indexing, tasks  # noqa: E402
from shardserve.convert.reading import Reading  # noqa: E402

ADDRESS = "127.0.0.1:6379"
TOKEN = "a-token-for-the-ray-tests"
START = [Path(sys.executable).with_name("ray"), "start", "--disable-usage-stats"]
START += ["--num-cpus=1", "--object-store-memory=500000000"]


@pytest.fixture(scope="module", autouse=True)
def nodes():
    """Each node's own cache folder."""
    folder = Path(tempfile.mkdtemp(prefix="ray"))  # Short, as its sockets' paths must be.
    head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={folder}"]
    caches = [folder / "head-cache", folder / "worker-cache"]
    for role, cache in zip((head, [f"--address={ADDRESS}"]), caches, strict=True):
        subprocess.run(
            [*START, *role],
            env={**os.environ, "SHARDSERVE_CACHE_DIR": str(cache)},
            check=True,
        )
    ray.init(ADDRESS, log_to_driver=False)  # Once: each joining starts new workers.
    yield caches
    ray.shutdown()
    shutil.rmtree(folder, ignore_errors=True)


def rows(start, count):
    random = np.random.default_rng(start)
    return [
        {
            "id": i,
            "x": random.random(40).tolist(),
            "tokens": random.integers(0, 99, i % 5),
            "name": b"n%d" % (i % 7),
            "padding": bytes(8000),  # So that statistics take several runs, which cross shards.
        }
        for i in range(start, start + count)
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "rows"
    for number in range(7):
        write_shard(folder / f"rows-{number}.tfrecord", rows(number * 1000, 1000))
    write_shard(folder / "rows-7.tfrecord", [])
    write_file(folder / "rows-8.tfrecord", gzip.compress(framed(rows(7000, 1000))))
    return folder


def shardserve_here(capfd, *arguments):
    capfd.readouterr()
    cli(list(map(str, arguments)), standalone_mode=False)
    return capfd.readouterr()


def contents(folder, pattern="*"):
    files = (path for path in folder.rglob(pattern) if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def refuse(*arguments, **options):
    raise AssertionError("this is for the nodes to do")


def test_tasks_reach_both_nodes_and_come_back_in_order():
    with tasks.connect(ADDRESS) as both:
        done = list(both.map(lambda n: (n, ray.get_runtime_context().get_node_id()), range(20)))
        with pytest.raises(ss.DataError, match=r"node .* cannot see /no/such/shard"):
            both.require_visible([Path("/no/such/shard")])
    assert [number for number, _ in done] == list(range(20))
    assert len({node for _, node in done}) == 2


def test_the_index_is_that_of_one_process(data, tmp_path, capfd, monkeypatch):
    damaged = bytearray(framed(rows(0, 10)))
    damaged[40] ^= 1
    other = write_file(tmp_path / "other/other.tfrecord", damaged)
    arguments = ["index", data, other, "--json", "--on-damage", "skip", "--cache-dir"]
    alone = shardserve_here(capfd, *arguments, tmp_path / "alone")
    monkeypatch.setattr("shardserve.catalog.indexer.Indexer._scan", refuse)
    spread = shardserve_here(capfd, *arguments, tmp_path / "spread", "--ray", ADDRESS)
    assert json.loads(spread.out) == json.loads(alone.out)
    assert len(expected := contents(tmp_path / "alone", "*.index")) == 10
    assert contents(tmp_path / "spread", "*.index") == expected


def test_statistics_are_those_of_one_process(data, tmp_path, nodes):
    arguments = ["stats", data.name, "--json", "--cache-dir"]
    alone = run_cli(*arguments, tmp_path / "alone", cwd=data.parent)
    spread = run_cli(*arguments, tmp_path / "spread", "--ray", ADDRESS, cwd=data.parent)
    assert spread.returncode == 0, spread.stderr
    assert json.loads(alone.stdout)["datasets"][0]["features"]["x"]["values"] == 8000 * 40
    assert spread.stdout == alone.stdout
    assert all(contents(cache, "*.index") for cache in nodes)


def write_sources(kind, folder):
    """Five files, of which the last changes what the whole must be stored as."""
    folder.mkdir()
    for number in range(5):
        ids, is_last = range(number * 50, number * 50 + 50), number == 4
        if kind == "csv":
            lines = [f"{i},{i + 0.5 if is_last else i},w{i}" for i in ids]
            (folder / f"{number}.csv").write_text("\n".join(["id,x,word", *lines, "1,2,3,4"]))
        elif kind == "jsonl":
            items = [{"id": i, "xs": [0.5 if is_last else 1] * (i % 3)} for i in ids]
            items[0] |= {"rare": "yes"} if is_last else {}
            (folder / f"{number}.jsonl").write_text("\n".join([*map(json.dumps, items), "{"]))
        elif kind == "text":
            (folder / f"{number}.txt").write_text("\n".join(map(str, ids)))
        elif kind == "binary":
            (folder / f"{number}.bin").write_bytes(bytes([number]) * (3073 * 4 + is_last))
        elif kind == "arrays":
            np.savez(folder / f"{number}.npz", id=np.array(ids), x=np.ones((50, 2 + is_last)))
        elif kind == "parquet":  # The last file's type clashes, which no one node can know.
            table = pa.table({"id": [str(i) if is_last else i for i in ids]})
            pq.write_table(table, folder / f"{number}.parquet")
        else:
            (folder / f"class{number}").mkdir()
            for i in ids[:8]:
                PIL.Image.new("RGB", (9, 9 + is_last), i).save(folder / f"class{number}/{i}.png")
            (folder / f"class{number}/bad.png").write_bytes(b"not a picture")


@pytest.mark.parametrize("kind", ["csv", "jsonl", "text", "binary", "arrays", "parquet", "images"])
def test_a_conversion_is_that_of_one_process(kind, tmp_path, capfd, monkeypatch):
    write_sources(kind, tmp_path / "in")
    arguments = ["convert", kind, tmp_path / "in", "--on-error", "skip", "--shuffle", "--shards", 3]
    arguments += ["--preset", "cifar10"] if kind == "binary" else []
    alone = shardserve_here(capfd, *arguments, "--out", tmp_path / "alone")
    monkeypatch.setattr(Reading, "each", refuse)
    monkeypatch.setattr(Reading, "map", refuse)
    spread = shardserve_here(capfd, *arguments, "--out", tmp_path / "spread", "--ray", ADDRESS)
    assert len(expected := contents(tmp_path / "alone")) == 4
    assert contents(tmp_path / "spread") == expected
    assert spread.err.endswith(alone.err.replace("/alone", "/spread"))


def test_a_bad_row_on_a_node_is_named_and_nothing_is_written(tmp_path, capfd, monkeypatch):
    write_sources("csv", tmp_path / "in")
    arguments = ["convert", "csv", "in", "--out", "out"]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ss.DataError, match=r"^in/0\.csv, line 52"):
        shardserve_here(capfd, *arguments, "--ray", ADDRESS)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_ray_data_reads_a_view_as_arrow_blocks(data):
    view = shardserve.open(data).where("id >= 100")
    source = cluster.read_dataset(view, ["id", "x", "tokens", "name"], override_num_blocks=5)
    blocks = ray.get(source.to_arrow_refs())
    assert len(blocks) >= 5
    table = pa.concat_tables(blocks).sort_by("id")
    assert table.schema.field("x").type == pa.list_(pa.float32(), 40)
    (expected,) = view.batches(len(view), shuffle=False)
    for name in ("id", "x", "tokens", "name"):
        assert table[name].to_pylist() == expected[name].tolist()
    assert table[":index"].to_pylist() == list(range(100, 8000))
    with pytest.raises(ss.RequestError, match="Did you mean 'tokens'"):
        cluster.read_dataset(view, ["token"])


TRANSFORMS = b"""
import shardserve

@shardserve.transform(version=1, varying=["tokens"])
def extend(row, rng):
    return {"id": row["id"], "tokens": [*row["tokens"], rng.integers(99)]}
"""


def test_applied_exports_are_those_of_one_process(data, tmp_path, capfd, monkeypatch):
    file = write_file(tmp_path / "mine.py", TRANSFORMS)
    arguments = ["export", data, "--transforms", file, "--apply", "extend", "--shuffle", "--out"]
    shardserve_here(capfd, *arguments, tmp_path / "alone")
    monkeypatch.setattr("shardserve.convert.export.exporting.ordered_map", refuse)
    shardserve_here(capfd, *arguments, tmp_path / "spread", "--ray", ADDRESS)
    assert len(shardserve.open(tmp_path / "spread")) == 8000
    assert contents(tmp_path / "spread") == contents(tmp_path / "alone")


def test_ray_serve_applies_transforms(data, tmp_path):
    file = write_file(tmp_path / "mine.py", TRANSFORMS)
    settings = {"paths": [str(data)], "token": TOKEN, "transforms": [str(file)]}
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(cluster.application(settings), route_prefix="/data")
    served = ss.Client("http://127.0.0.1:8000/data", TOKEN).dataset("rows")
    remote, local = (
        next(dataset.batches(50, apply=ss.Apply("extend")))["tokens"].tolist()
        for dataset in (served, shardserve.open(data, transforms=file))
    )
    serve.shutdown()
    assert remote == local


def test_ray_serve_refuses_settings_before_it_deploys(data):
    with pytest.raises(ss.RequestError, match="no_auth"):
        cluster.application({"paths": [str(data)]})
    with pytest.raises(ss.RequestError, match="Did you mean 'paths'"):
        cluster.application({"path": str(data)})


def test_ray_serve_gives_the_same_batches_and_scales(tmp_path):
    with shardserve.Writer(tmp_path / "wide", shard_records=5000) as writer:
        values = np.random.default_rng(0).random((20_000, 1024), np.float32)
        writer.write_batch({"id": np.arange(20_000), "values": values})
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 0.05}
    scaling |= {"upscale_delay_s": 0, "look_back_period_s": 2, "metrics_interval_s": 0.2}
    settings = {"paths": [str(tmp_path / "wide")], "token": TOKEN}
    settings["deployment"] = {"autoscaling_config": scaling}
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(cluster.application(settings), route_prefix="/data")
    url, local = "http://127.0.0.1:8000/data", shardserve.open(tmp_path / "wide")
    assert httpx.get(f"{url}/v1/datasets").status_code == 401

    def replicas_after_an_epoch():
        status = serve.status().applications["default"].deployments["shardserve"]
        stream = served.batches(100, seed=3)
        for batch, wanted in zip(stream, local.batches(100, seed=3), strict=True):
            assert np.array_equal(batch["id"], wanted["id"])
            assert np.array_equal(batch["values"], wanted["values"])
        retries.append(stream.stats.retries)
        return status.replica_states.get("RUNNING")

    with ss.Client(url, TOKEN, compress=False) as client:
        served, retries = client.dataset("wide"), []
        # 82 MB come in two parts, unless the stream has asked anew to try more connections.
        wait_until(lambda: replicas_after_an_epoch() == 2 and any(retries), 120)

    # A format that cannot resume must not seem to have ended.
    headers = {"Authorization": f"Bearer {TOKEN}", "Accept": "application/vnd.apache.arrow.stream"}
    batches = f"{url}/v1/datasets/wide/batches?batch_size=100"
    ids = httpx.get(f"{batches}&features=id", headers=headers, timeout=60)
    assert pa.ipc.open_stream(ids.content).read_all().num_rows == 20_000
    received = bytearray()
    with (
        httpx.stream("GET", batches, headers=headers, timeout=60) as part,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        for piece in part.iter_raw():
            received += piece
    sent = int(re.search(rb"stream_too_long.* after (\d+) batches", received[-500:])[1])
    rest = httpx.get(f"{batches}&skip={sent}", headers=headers, timeout=60)
    assert pa.ipc.open_stream(rest.content).read_all().num_rows == 20_000 - sent * 100
    serve.shutdown()


def test_killing_the_only_replica_during_an_epoch_loses_nothing(tmp_path):
    with shardserve.Writer(tmp_path / "wide") as writer:
        values = np.random.default_rng(0).random((40_000, 1024), np.float32)
        writer.write_batch({"id": np.arange(40_000), "values": values})
    settings = {"paths": [str(tmp_path / "wide")], "token": TOKEN}
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(cluster.application({**settings, "deployment": {"num_replicas": 1}}))

    def replicas():  # This process namespace holds only what these tests started.
        everyone = psutil.process_iter(["cmdline"])
        return [p for p in everyone if "".join(p.info["cmdline"] or []).startswith("ray::ServeRep")]

    (doomed,) = replicas()
    with ss.Client("http://127.0.0.1:8000", TOKEN, retry_seconds=120) as client:
        stream = client.dataset("wide").batches(100, seed=3, prefetch_bytes=0)
        local = shardserve.open(tmp_path / "wide").batches(100, seed=3)
        for step, (batch, wanted) in enumerate(zip(stream, local, strict=True)):
            if step == 0:
                doomed.kill()
            assert np.array_equal(batch["id"], wanted["id"])
            assert np.array_equal(batch["values"], wanted["values"])
    assert replicas() and doomed not in replicas()
    serve.shutdown()


def test_killing_a_node_during_indexing_loses_nothing(tmp_path, capfd, monkeypatch):
    """It dies with one shard half read, and with the index of another still in its memory."""
    with shardserve.Writer(tmp_path / "many", shard_records=10_000) as writer:
        writer.write_batch({"id": np.arange(120_000)})
    arguments = ["index", tmp_path / "many", "--json", "--cache-dir"]
    alone = shardserve_here(capfd, *arguments, tmp_path / "alone")
    finished, begun, killed = (tmp_path / name for name in ("finished", "begun", "killed"))
    build, fetch = indexing._build, tasks.fetch

    def build_in_turn(file):
        if "IS_DOOMED" in os.environ and not finished.exists():
            finished.touch()
            return build(file)
        if "IS_DOOMED" in os.environ:
            begun.touch()
        while not killed.exists():
            time.sleep(0.05)
        return build(file)

    def fetch_after_the_death(reference):
        wait_until(lambda: killed.exists() and alive() == 2, 120)
        return fetch(reference)

    def kill(node):
        try:
            wait_until(begun.exists, 100)
        finally:
            for process in [node, *node.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            killed.touch()

    def alive():
        return sum(node["Alive"] for node in ray.nodes())

    command = [*START, f"--address={ADDRESS}", "--block"]
    node = psutil.Popen(command, env={**os.environ, "IS_DOOMED": "1"}, stdout=subprocess.DEVNULL)
    wait_until(lambda: alive() == 3 and ray.available_resources().get("CPU") == 3)
    monkeypatch.setattr(indexing, "_build", build_in_turn)
    monkeypatch.setattr(tasks, "fetch", fetch_after_the_death)
    monkeypatch.setattr(tasks.Cluster, "require_visible", lambda cluster, paths: None)
    monkeypatch.setattr("shardserve.catalog.indexer.Indexer._scan", refuse)
    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill, node)
        spread = shardserve_here(capfd, *arguments, tmp_path / "spread", "--ray", ADDRESS)
        killing.result()
    assert "marked dead" in spread.err
    assert json.loads(spread.out) == json.loads(alone.out)
    assert len(expected := contents(tmp_path / "alone", "*.index")) == 12
    assert contents(tmp_path / "spread", "*.index") == expected
