"""What must not grow, judged by counts of lines, maps and pages rather than by the clock."""

import gc
import os
import resource
import sys
import tracemalloc
from bisect import bisect_left
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from crc32c import crc32c

import shardserve
import shardserve_client as ss
from shardserve.catalog import reader
from shardserve.catalog.catalog import Catalog
from shardserve.catalog.discovery import discover
from shardserve.catalog.indexer import Indexer
from shardserve.execution.executor import executor
from shardserve.pipeline import prefetch
from shardserve.pipeline.job import Job
from shardserve.pipeline.plan import Plan, View
from shardserve.pipeline.shuffle import Shuffle, window_span
from shardserve.settings import load_settings
from shardserve.storage import preload
from shardserve.storage.cache import Cache
from shardserve_client.core.columns import Layout
from shardserve_client.core.wire import INDICES, mask
from support import field, framed, header, numbered, varint, write_file, write_shard

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own counters")


def lines_run(work):
    count = 0

    def trace(*event):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    gc.disable()  # Other tests' finalisers would be counted.
    sys.settrace(trace)
    try:
        work()
    finally:
        gc.enable()
        sys.settrace(before)
    return count


def write_shards(folder, count):
    for number in range(count):
        write_shard(folder / f"{number}.tfrecord", [{"id": number}])
    return folder


def snapshot_of(path):
    with Catalog(load_settings(paths=[f"data={path}"])) as catalog:
        catalog.wait()
        return catalog.snapshot("data")


def first_frame(snapshot, **order):
    job = Job(snapshot, Plan(view=View(dataset="data"), features=["id"], **order))
    return job.build(next(job.steps())).to_frame()


def maps_under(folder):
    return Path("/proc/self/maps").read_text().count(f"{folder}/")


def drop_pages(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def usage():
    return resource.getrusage(resource.RUSAGE_SELF)


def test_each_shard_costs_the_same_to_discover_and_index(tmp_path):
    def lines_a_shard(count):
        folder = write_shards(tmp_path / str(count), count)
        cache = Cache(tmp_path / f"cache{count}", 1 << 20)

        def index():
            files = discover([str(folder)]).datasets[0].shards
            return [Indexer(file, cache).run() for file in files]

        return lines_run(index) / count

    lines_a_shard(1)  # Imports and patterns.
    assert lines_a_shard(200) < 1.1 * lines_a_shard(20)


def test_a_first_batch_costs_the_same_however_many_shards_there_are(tmp_path):
    def lines(count):
        snapshot = snapshot_of(write_shards(tmp_path / str(count), count))
        first_frame(snapshot)
        return lines_run(lambda: first_frame(snapshot, batch_size=4))

    assert lines(100) < lines(4) + 50


def test_shards_are_mapped_once_another_reader_has_given_up_its_maps(tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "data", 8)
    other = snapshot_of(write_shards(tmp_path / "other", 8))
    snapshot = snapshot_of(folder)

    def maps_with(limit):
        monkeypatch.setattr(reader, "_max_maps", lambda: limit)
        snapshot.reader.handle = None
        snapshot.reader.remap(None)
        return maps_under(folder)

    gc.collect()
    # The least limit that lets a file in stands just above what the process has mapped.
    maps_with(bisect_left(range(1 << 16), 1, key=maps_with))
    assert maps_under(folder) < 8
    other.reader.handle = None
    frame = first_frame(snapshot, batch_size=8)
    assert frame.tensors["id"].tolist() == frame.tensors[INDICES].tolist()
    assert maps_under(folder) == 8


def test_a_batch_is_refused_by_the_size_of_its_columns_without_reading(
    tmp_path, parser, monkeypatch
):
    """Each record takes 2 kB as stored; its integers take 8 kB once read."""
    monkeypatch.setenv("SHARDSERVE_BATCH_MEMORY", "1000000")
    monkeypatch.setattr(executor, "_settings", executor._settings)  # Restored afterwards.
    records = [{"id": 1, "data": bytes(1000), "tokens": [1] * 1000, "word": b"a"}] * 800
    dataset = shardserve.open(write_shard(tmp_path / "data.tfrecord", records))
    assert len(next(dataset.batches(800, ["id", "word", "data"]))["data"]) == 800
    assert len(next(dataset.batches(100, ["tokens"]))["tokens"]) == 100
    for read in ("read_natively", "read_with_protobuf"):
        monkeypatch.delattr(reader.ColumnReader, read)
    with pytest.raises(ss.RequestError, match=r"of 800 would take 6,4.*At most 12\d such rows"):
        next(dataset.batches(800, ["tokens"]))


@pytest.fixture
def on_disk(tmp_path):
    """Skips where files have no disk behind them, or reading it is not counted."""
    probe = write_file(tmp_path / "probe", bytes(1 << 16))
    drop_pages(probe)
    before = usage().ru_inblock
    probe.read_bytes()
    if usage().ru_inblock == before:
        pytest.skip("the temporary folder's pages cannot be dropped")
    return tmp_path


def test_a_large_cold_record_is_not_faulted_in_page_by_page(on_disk):
    shard = write_shard(on_disk / "data.tfrecord", [{"id": 0}, {"id": 1, "data": bytes(24 << 20)}])
    snapshot = snapshot_of(shard)
    for _ in range(8):  # Warm reads, after which the reader expects no waiting.
        first_frame(snapshot, batch_size=1, shuffle=False)
    drop_pages(shard)
    before = usage()
    frame = first_frame(snapshot, batch_size=1, shuffle=False, position=1)
    assert frame.tensors["id"].tolist() == [1]
    assert (usage().ru_inblock - before.ru_inblock) * 512 > 16 << 20
    assert usage().ru_majflt - before.ru_majflt < 600  # Of 6,144 pages.


def test_a_cold_block_shuffle_asks_for_its_window_and_no_more(on_disk, monkeypatch):
    count, order = 4096, {"shuffle": "blocks", "block_size": 8, "batch_size": 16}
    records = [{"id": 1000 + number, "data": bytes(1000)} for number in range(count)]
    shard, size = write_shard(on_disk / "data.tfrecord", records), len(framed(records[:1]))
    job = Job(snapshot_of(shard), Plan(view=View(dataset="data"), features=["id"], **order))
    drop_pages(shard)
    asked = []

    def note(_, start, length, advice):
        asked.extend(range(start // size, (start + length) // size))

    monkeypatch.setattr(os, "posix_fadvise", note)
    span = window_span(count, 8)
    frames = [job.build(step).to_frame() for step in job.steps() if step.start.position < span]
    window = Shuffle("blocks", 0, 8).apply(np.arange(span), count, 0)
    assert np.array_equal(np.concatenate([f.tensors["id"] for f in frames]), 1000 + window)
    assert len(asked) == len(set(asked)) > 0.99 * span
    assert set(asked) <= set(window.tolist())


@pytest.fixture
def cold_job(on_disk, monkeypatch):
    """Jobs on 8 MiB of cold shards, with the sizes that decide reading ahead scaled down."""
    monkeypatch.setattr(preload, "EXTENT_BYTES", 1 << 19)
    for name in ("_MIN_PRELOADED_BYTES", "_SHORT_READ_BYTES", "_READ_AHEAD_BYTES"):
        monkeypatch.setattr(prefetch, name, 1 << 19)
    for module in (preload, prefetch):
        monkeypatch.setattr(module, "in_background", lambda _, work: queued.append(work))
    queued, shards = [], [on_disk / "data" / f"{n}.tfrecord" for n in range(3)]
    for shard, first, count in zip(shards, (0, 3000, 3010), (3000, 10, 5000), strict=True):
        write_shard(shard, [{"id": first + n, "data": bytes(1000)} for n in range(count)])

    def read(batches, ops=(), is_cold=True, **order):
        """The job, and the bytes that it took from the disk."""
        view = View(dataset="data", ops=list(ops))
        snapshot = snapshot_of(on_disk / "data")
        for shard in shards if is_cold else ():
            drop_pages(shard)
        job = Job(snapshot, Plan(view=view, features=["id"], batch_size=50, **order))
        before = usage().ru_inblock
        for step in islice(job.steps(), batches):
            frame = job.build(step).to_frame()
            assert frame.tensors["id"].tolist() == frame.tensors[INDICES].tolist()
            while queued:
                queued.pop()()
        return job, (usage().ru_inblock - before) * 512

    return read


def test_a_cold_global_shuffle_preloads_its_shards(cold_job):
    assert cold_job(16)[1] > 8_000_000  # After a tenth of the records.


def test_nothing_is_preloaded_for_a_short_look_or_outside_the_view(cold_job):
    assert cold_job(1)[1] < 500_000
    assert 1_000_000 < cold_job(16, [{"op": "slice", "stop": 1000}])[1] < 2_000_000


def test_shards_that_do_not_fit_in_memory_are_not_preloaded(cold_job, monkeypatch):
    monkeypatch.setattr(prefetch, "_MEMORY_FOR_SHARDS", 1 << 20)
    assert cold_job(16)[1] < 4_500_000


def test_an_unshuffled_stream_reads_one_window_ahead(cold_job):
    assert 1_500_000 < cold_job(22, shuffle=False)[1] < 2_300_000  # For 1,100,000 bytes.


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
def test_the_prefetcher_is_idle_on_data_in_memory(cold_job, monkeypatch, shuffle):
    monkeypatch.setattr(prefetch, "_disk_activity", lambda: 0)
    job, _ = cold_job(16, is_cold=False, shuffle=shuffle)
    assert job._prefetcher.is_idle and not job._prefetcher._rows


@pytest.mark.slow
def test_records_beyond_four_gibibytes_in_one_shard(tmp_path):
    """The bulk is an unknown field of zeros, which is a hole in the file."""
    hole = 32 << 20
    zeros, fillers = bytes(hole), (1 << 32) // hole
    start = field(1, b"") + varint(15 << 3 | 2) + varint(hole)
    checksum = mask(crc32c(zeros, crc32c(start))).to_bytes(4, "little")
    shard = tmp_path / "data.tfrecord"
    with shard.open("wb") as file:
        for _ in range(fillers):
            file.write(header(len(start) + hole) + start)
            file.seek(hole, os.SEEK_CUR)
            file.write(checksum)
        beyond = file.tell()
        file.write(framed(numbered(300)))
    snapshot = snapshot_of(shard)
    assert snapshot.reader.place(fillers).offset == beyond > 1 << 32
    assert snapshot.reader.record(fillers + 299) == framed([{"id": 299}])[12:-4]
    columns = snapshot.columns([Layout("id", "int64", 1)])
    for read in (columns.read_natively, columns.read_with_protobuf):
        assert read(fillers + np.arange(300))[0].values.tolist() == list(range(300))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_records_of_a_shard(tmp_path):
    def peak(thousands):
        shard = write_file(tmp_path / f"{thousands}.tfrecord", framed(numbered(1000)) * thousands)
        tracemalloc.start()
        try:
            for _ in range(2):  # From an empty cache, and from a full one.
                frame = first_frame(snapshot_of(shard), batch_size=1000)
            assert np.array_equal(frame.tensors["id"], frame.tensors[INDICES] % 1000)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < peak(200) + (1 << 20)
