"""A cache that is deleted, damaged, full, left by a killed server, or shared. It heals itself."""

import contextlib
import gzip
import os
import random
import re
import resource
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from storage_support import (
    BEYOND_BUFFERS,
    EACH,
    ORDERS,
    RECORDS,
    checked,
    overwrite,
    valid_orders,
    write_dataset,
)

import shardserve
import shardserve_client as ss
from shardserve.catalog import indexer
from shardserve.catalog.catalog import Catalog
from shardserve.catalog.reader import ColumnReader
from shardserve.inspect.statistics.compute import compute_profile
from shardserve.settings import load_settings
from shardserve.storage.cache import Cache
from support import Server, command, example, framed, ids, wait_until, write_file

ALL = list(range(RECORDS))
ENTRIES = 16 * EACH


def rotate(path, by, size=ENTRIES):
    data = path.read_bytes()[:size]
    overwrite(path, data[by:] + data[:by])


def swap_first_two(path):
    rotate(path, 16, 32)


def keeping_times(harm):
    def quietly(path):
        before = path.stat()
        harm(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return quietly


HARMS = {
    "entries-swapped": ("index", swap_first_two),
    "entries-shifted": ("index", lambda path: rotate(path, ENTRIES // 2)),
    "entries-zeroed": ("index", lambda path: overwrite(path, bytes(ENTRIES))),
    "entries-random": ("index", lambda path: overwrite(path, random.Random(0).randbytes(ENTRIES))),
    "lengths-huge": ("index", lambda path: overwrite(path, b"\xff\xff\xff\x7f", 8)),
    "index-cut": ("index", lambda path: os.truncate(path, 100)),
    "summary": ("index", lambda path: path.write_bytes(path.read_bytes().replace(b"48", b"47"))),
    "copy-rotten": ("inflated", keeping_times(lambda path: overwrite(path, b"junk", 5000))),
    "copy-shifted": ("inflated", keeping_times(lambda path: rotate(path, 16_000, 1 << 30))),
    "copy-cut": ("inflated", lambda path: os.truncate(path, 5000)),
    "all-deleted": ("*", lambda path: shutil.rmtree(path.parent, ignore_errors=True)),
}


def do_harm(harm, folder, cache):
    suffix, action = HARMS[harm]
    slots = [Cache(cache, 0).slot(shard) for shard in folder.iterdir()]
    paths = [path for slot in slots for path in slot.folder.glob(f"*.{suffix}")]
    assert paths
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # A reader has noticed, and is repairing it.
            action(path)


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    return valid_orders(tmp_path_factory.mktemp("orders"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def environment(parser):
    return {"SHARDSERVE_NO_NATIVE": "1"} if parser == "protobuf" else {}


@pytest.fixture(scope="module", params=["native", "protobuf"])
def served(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    folders = [write_dataset(root / harm, "gzip") for harm in HARMS]
    flags = ("--cache-dir", root / "cache")
    with (
        Server(*folders, *flags, env=environment(request.param)) as server,
        ss.Client(server.url) as client,
    ):
        yield root, client


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
def test_a_served_stream_outlasts_damage(served, valid, harm):
    root, client = served
    dataset, order = client.dataset(harm), list(ORDERS)[list(HARMS).index(harm) % len(ORDERS)]
    with ORDERS[order](dataset, epochs=None) as stream:
        seen = checked(stream, 2)
        do_harm(harm, root / harm, root / "cache")
        seen += checked(stream, BEYOND_BUFFERS)
    assert seen == valid[order][: BEYOND_BUFFERS + 2]
    assert ids(dataset) == ALL


READS = {
    "record": lambda data: [data[0]["id"], data[1]["id"]] == [0, 1],
    "filter": lambda data: ids(data.where("id in [0, 70]")) == [0, 70],
    "buckets": lambda data: sorted(sum(checked(ORDERS["bucketed"](data)), [])) == ALL,  # noqa: RUF017
}


@pytest.mark.parametrize(
    "read", ["record", *(pytest.param(r, marks=pytest.mark.slow) for r in ("filter", "buckets"))]
)
@pytest.mark.parametrize("harm", HARMS)
def test_an_opened_dataset_outlasts_damage(tmp_path, cache, monkeypatch, parser, harm, read):
    folder = write_dataset(tmp_path / f"{harm}-{parser}-{read}", "gzip")
    dataset = shardserve.open(folder)
    do_harm(harm, folder, cache)
    assert READS[read](dataset)
    assert ids(dataset) == ALL
    if parser == "native":  # Healed, and not merely worked around.
        monkeypatch.delattr(ColumnReader, "read_with_protobuf")
    monkeypatch.delattr(indexer.Indexer, "_build")
    assert ids(dataset) == ALL


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
def test_damage_done_between_runs_is_repaired(tmp_path, cache, harm):
    folder = write_dataset(tmp_path / "d", "gzip")
    fingerprint = shardserve.open(folder).fingerprint
    do_harm(harm, folder, cache)
    dataset = shardserve.open(folder)
    assert (dataset.fingerprint, ids(dataset)) == (fingerprint, ALL)


def test_a_retired_snapshot_is_repaired_too(tmp_path, cache):
    folder = write_dataset(tmp_path / "d")
    with Catalog(load_settings(paths=[str(folder)])) as catalog:
        catalog.wait()
        old = catalog.snapshot("d")
        expected = old.reader.record(3)
        write_file(folder / "2.tfrecord", framed([example({"id": 1})]))
        assert catalog.reload() == ["d"]
        shutil.rmtree(cache)
        assert catalog.snapshot("d", old.fingerprint).reader.record(3) == expected


def test_a_long_repair_holds_up_no_thread_and_its_failure_is_heard(tmp_path, cache, monkeypatch):
    may_end = threading.Event()

    def slow_failure(self):
        may_end.wait()
        raise ss.DataError("the reason")

    with Catalog(load_settings(paths=[str(write_dataset(tmp_path / "d"))])) as catalog:
        catalog.wait()
        reader, catalog.repairs.wait_seconds = catalog.snapshot("d").reader, 0
        shutil.rmtree(cache)
        with monkeypatch.context() as patch:
            patch.setattr(indexer.Indexer, "repair", slow_failure)
            with pytest.raises(ss.UnavailableError, match="being indexed again"):
                reader.record(3)
            may_end.set()
            catalog.repairs.wait_seconds = None
            with pytest.raises(ss.DataError, match="the reason"):
                reader.record(3)
        assert reader.record(3)


def test_the_cache_may_be_deleted_while_a_shard_is_indexed(tmp_path, cache, monkeypatch):
    once, scan_shard = [cache], indexer.scan_shard

    def deleting(file, scanner):
        if once:
            shutil.rmtree(once.pop())
        return scan_shard(file, scanner)

    monkeypatch.setattr(indexer, "scan_shard", deleting)
    assert ids(shardserve.open(write_dataset(tmp_path / "d", "gzip"), threads=1)) == ALL


@pytest.mark.parametrize("harm", [b"", b"not a database" * 1000])
def test_a_block_database_that_is_damaged_while_open_starts_afresh(cache, harm):
    own = Cache(cache, 1 << 20)
    sparse = own.blocks.folder / "a.mirror"
    assert own.keep(sparse, 0, b"x" * 8192, evicts=True)
    (own.blocks.folder / "ledger").write_bytes(harm)
    assert own.blocks.missing({sparse: [(0, 8192)]}) == {sparse: [(0, 8192)]}
    assert sparse.read_bytes() == bytes(8192)


def test_wanting_part_of_a_range_renews_only_that_part(cache):
    page = 4096
    own = Cache(cache, 8 * page)
    sparse = own.blocks.folder / "a.mirror"
    for start in (0, 4 * page):
        assert own.keep(sparse, start, b"x" * 4 * page, evicts=True)
    wanted = {sparse: [(page, 2 * page), (5 * page, 6 * page), (8 * page, 12 * page)]}
    assert own.blocks.missing(wanted) == {sparse: [(8 * page, 12 * page)]}
    assert own.keep(sparse, 8 * page, b"x" * 4 * page, evicts=True)
    assert own.blocks.missing(wanted) == {}


def status(server, name):
    return server.http.get(f"/v1/datasets/{name}").json()["status"]


@pytest.mark.slow
def test_a_full_disk_is_named_and_outlasted(tmp_path, cache):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=80m cache "$0" && head -c 80M /dev/zero >"$0/ballast"'
    cache.mkdir()
    if not shutil.which("unshare") or subprocess.run([*private, mount, cache]).returncode:
        pytest.skip("this user may not mount a file system of their own")
    folders = [write_dataset(tmp_path / packing, packing) for packing in ("plain", "gzip")]
    program = [*private, f'{mount} && exec "$@"', cache, *command("serve")]
    with Server(*folders, program=program) as server, ss.Client(server.url) as client:
        inside = Path(f"/proc/{server.process.pid}/root{cache}")
        for name, cause in (("plain", "No space left"), ("gzip", "the disk's free space")):
            with pytest.raises(ss.ShardserveError, match=f"<cache>.*{cause}"):
                client.dataset(name)
            assert re.search(f"{re.escape(str(cache))}.*{cause}", server.log)
        (inside / "ballast").unlink()
        wait_until(lambda: status(server, "plain") == status(server, "gzip") == "ready")
        assert ids(client.dataset("plain")) == ids(client.dataset("gzip")) == ALL
        assert not list(inside.rglob("*.partial"))


@pytest.mark.slow
def test_a_repair_that_cannot_be_written_is_named_and_tried_again(tmp_path, cache):
    folder = write_dataset(tmp_path / "d", "gzip")
    with Server(folder) as server, ss.Client(server.url) as client:
        dataset = client.dataset("d")
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100_000, limits[1]))
        do_harm("copy-cut", folder, cache)
        with pytest.raises(ss.ShardserveError, match=r"cache folder .*File too large"):
            ids(dataset)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        assert ids(dataset) == ALL


@pytest.mark.slow
def test_a_server_killed_while_indexing_leaves_nothing_in_the_way(tmp_path, cache):
    count, record = 300, framed([{"id": 1, "filler": bytes(1 << 20)}])
    large = write_file(tmp_path / "large.tfrecord", gzip.compress(record, 1) * count)
    flags = ("--cache-size", count * len(record))  # No room for anything left behind.

    def kill_while_inflating():
        shutil.rmtree(cache, ignore_errors=True)
        with Server(large, *flags, ready=False) as server:
            wait_until(lambda: server.process.poll() is None and list(cache.rglob("*.inflated*")))
            server.process.kill()
        return list(cache.rglob("*.inflated*.partial"))

    (left,) = wait_until(kill_while_inflating)
    os.truncate(left, count * len(record))
    with Server(large, *flags) as server:
        assert ids(ss.Client(server.url).dataset("large")) == [1] * count
    assert not list(cache.rglob("*.partial"))
    shutil.rmtree(cache)


def test_what_a_killed_indexer_left_gives_way_to_other_data(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("SHARDSERVE_CACHE_SIZE", "2000000")
    slot = Cache(cache, 0).slot(write_file(tmp_path / "other.gz", b""))
    left = write_file(slot.folder / f"{slot.inflated.name}.0.partial", bytes(1_900_000))
    assert ids(shardserve.open(write_dataset(tmp_path / "d", "gzip"))) == ALL
    assert not left.exists()


@pytest.mark.slow
def test_two_servers_share_a_cache_that_holds_only_one_dataset(tmp_path, cache, valid):
    """One reads through maps, and the other by name, which an eviction takes from it."""
    first, second = (write_dataset(tmp_path / name, "gzip") for name in ("first", "second"))
    flags = ("--cache-size", 2_000_000, "--threads", 1)

    def read(server, name):
        with ss.Client(server.url) as client:
            return checked(client.dataset(name).batches(16, epochs=10))

    with Server(first, *flags, env=environment("protobuf")) as one, Server(second, *flags) as other:
        assert len(list(cache.rglob("*.inflated"))) == 2, "the second should have evicted copies"
        for harm in (lambda: None, lambda: shutil.rmtree(cache), lambda: None):
            harm()
            with ThreadPoolExecutor() as pool:
                both = list(pool.map(read, (one, other), ("first", "second")))
            assert both == [valid["shuffled"][:60]] * 2


@pytest.mark.slow
def test_two_servers_repair_the_same_files_at_once(tmp_path, cache, valid):
    folder = write_dataset(tmp_path / "d", "gzip")
    with Server(folder, env=environment("protobuf")) as one, Server(folder) as other:
        datasets = [ss.Client(server.url).dataset("d") for server in (one, other)]
        for harm in HARMS:
            do_harm(harm, folder, cache)
            with ThreadPoolExecutor() as pool:
                both = list(pool.map(lambda data: checked(data.batches(16)), datasets))
            assert both == [valid["shuffled"][:6]] * 2, harm


def test_statistics_are_not_drawn_from_a_damaged_index(tmp_path, cache):
    folder = tmp_path / "d"
    write_file(folder / "0.tfrecord", framed([{"id": 1}] * 3))
    with Catalog(load_settings(paths=[str(folder)])) as catalog:
        catalog.wait()
        snapshot = catalog.snapshot("d")
        index = snapshot.shards[0].slot.index
        data = bytearray(index.read_bytes())
        data[12] ^= 1
        write_file(tmp_path / "new", data).replace(index)  # The map of the valid one lives on.
        assert compute_profile(snapshot, lambda share: None).statistics.duplicates == 2
