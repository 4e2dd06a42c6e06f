"""All workers of a server serve the same snapshots, and none outlives it."""

import contextlib
import gzip
import multiprocessing
import shutil
import signal
import threading

import httpx
import psutil
import pytest
import trustme

import shardserve_client as ss
from shardserve.catalog import retired
from shardserve.catalog.catalog import Catalog
from shardserve.catalog.following import Follower, serve_follower
from shardserve.settings import load_settings
from support import Server, example, framed, ids, numbered, wait_until, write_file, write_shard


@pytest.fixture
def folder(tmp_path):
    write_shard(tmp_path / "d" / "part-0.tfrecord", numbered(3))
    write_file(tmp_path / "d" / "part-1.tfrecord", gzip.compress(framed(numbered(3, 3))))
    write_file(tmp_path / "d" / "dataset_info.json", b"{}")
    write_file(tmp_path / "d" / "id.labels.txt", b"a\nb\n")
    return tmp_path / "d"


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def workers_of(server):
    """Both, once each is following the parent's catalog."""

    def started():
        with contextlib.suppress(psutil.NoSuchProcess):
            children = psutil.Process(server.process.pid).children()
            found = [c for c in children if "spawn_main" in " ".join(c.cmdline())]
            return len(found) == 2 and all(c.num_threads() > 3 for c in found) and found

    return wait_until(started)


def ask_each(server, path):
    """Each worker's response. While one is stopped, only the other can accept a connection."""
    responses = []
    for other in workers_of(server):
        other.suspend()
        try:
            responses.append(httpx.get(f"{server.url}/v1/datasets/{path}", timeout=60))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                other.resume()
    return [response.json() for response in responses]


def replace_a_worker(server):
    (victim := workers_of(server)[0]).kill()
    wait_until(lambda: not is_running(victim))


@pytest.mark.slow
def test_a_replaced_worker_serves_what_the_parent_found(folder):
    with Server(folder, "--workers", 2) as server:
        schema = server.http.get("/v1/datasets/d/schema").json()
        assert (schema["records"], schema["features"]["id"]["class_names"]) == (6, ["a", "b"])
        write_shard(folder / "part-2.tfrecord", numbered(3, 6))
        write_file(folder / "id.labels.txt", b"b\na\n")
        replace_a_worker(server)
        assert ask_each(server, "d/schema") == [schema] * 2
        assert ids(ss.Client(server.url).dataset("d")) == list(range(6))

        write_shard(folder / "part-0.tfrecord", numbered(3, 10))
        assert [r["code"] for r in ask_each(server, "d/records/0")] == ["changed"] * 2

        folder.rename(folder.with_name("away"))
        replace_a_worker(server)
        assert ask_each(server, "d/schema") == [schema] * 2
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_workers_reload_as_one_and_end_with_their_parent(folder):
    with Server(folder, "--workers", 2, "--reload-seconds", 0) as server:
        client = ss.Client(server.url)
        old = client.dataset("d")
        for records in (7, 8, 9):
            write_shard(folder / f"part-{records}.tfrecord", numbered(1, records - 1))
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: len(client.dataset("d")) == records)  # noqa: B023
            assert [info["records"] for info in ask_each(server, "d")] == [records] * 2
        replace_a_worker(server)
        pinned = ask_each(server, f"d/records?fingerprint={old.fingerprint}")
        assert pinned[0] == pinned[1] and pinned[0]["total"] == 6
        assert ids(old) == list(range(6))

        workers = workers_of(server)
        server.process.kill()
        wait_until(lambda: not any(map(is_running, workers)))


@pytest.mark.slow
def test_a_worker_that_cannot_start_stops_the_server(folder, tmp_path):
    issued = trustme.CA().issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(cert := tmp_path / "cert.pem")
    with Server(folder, "--workers", 2, "--tls-cert", cert, verify=False) as server:
        workers_of(server)
        cert.unlink()
        replace_a_worker(server)
        assert server.process.wait(60) == 1 and "A worker could not start" in server.log


@pytest.fixture
def pair(folder, tmp_path):
    """A catalog that has not started indexing, and its follower."""
    catalog = Catalog(load_settings(paths=[str(folder)], cache_dir=tmp_path / "cache"))
    ours, theirs = multiprocessing.Pipe()
    threading.Thread(target=serve_follower, args=(catalog, ours), daemon=True).start()
    with contextlib.closing(catalog), theirs:
        yield catalog, Follower(catalog.settings, catalog.generation, theirs)


def test_a_follower_sees_progress_reloads_and_expiry(pair, folder, monkeypatch):
    catalog, follower = pair
    follower.refresh()
    catalog.entry("d").report(0, catalog.entry("d").size // 2)
    follower.refresh()
    assert 0 < follower.entry("d").progress == catalog.entry("d").progress < 1
    catalog.start()
    catalog.wait()
    follower.refresh()
    old = follower.snapshot("d")
    assert not follower.is_stale and old.reader.record(5) == example({"id": 5})

    write_shard(folder / "part-2.tfrecord", numbered(1, 6))
    catalog.reload()
    assert follower.is_stale
    follower.refresh()
    assert follower.snapshot("d").records == 7 and follower.snapshot("d", old.fingerprint) is old

    # The follower's reads keep the parent from dropping the snapshot.
    (original,) = catalog.retired.snapshots
    original.reader.last_read -= 2 * retired.KEPT_SECONDS
    with follower.following():
        catalog.expire()
        assert not follower.is_stale
        monkeypatch.setattr(retired, "KEPT_SECONDS", 0)
        catalog.expire()
        follower.refresh()
    with pytest.raises(ss.MismatchError):
        follower.snapshot("d", old.fingerprint)


def test_a_follower_repairs_the_cache_and_reports_other_records(pair, folder):
    catalog, follower = pair
    catalog.start()
    catalog.wait()
    follower.refresh()
    old, follower.repairs.wait_seconds = follower.snapshot("d"), None
    shutil.rmtree(catalog.cache.folder)
    assert old.reader.record(5) == example({"id": 5})

    write_shard(folder / "part-0.tfrecord", numbered(3, 10))
    old.reader.repair(old.shards[0])
    catalog.wait()
    follower.refresh()
    new = follower.snapshot("d")
    assert old.fingerprint != new.fingerprint == catalog.snapshot("d").fingerprint
    assert new.reader.record(0) == example({"id": 10})
