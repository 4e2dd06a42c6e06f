import gzip
import signal
from itertools import islice

import pytest

import shardserve_client as ss
from shardserve.catalog import indexer, retired
from shardserve.catalog.catalog import Catalog
from shardserve.settings import load_settings
from shardserve.storage import leases
from support import Server, example, framed, ids, numbered, wait_until, write_file, write_shard


@pytest.fixture
def folder(tmp_path):
    write_shard(tmp_path / "d" / "train-0.tfrecord", numbered(3))
    write_file(tmp_path / "d" / "train-1.tfrecord", gzip.compress(framed(numbered(3, 3))))
    return tmp_path / "d"


@pytest.fixture
def catalog(folder, tmp_path):
    with Catalog(load_settings(paths=[str(folder)], cache_dir=tmp_path / "cache")) as catalog:
        catalog.wait()
        yield catalog


def test_only_new_or_changed_shards_are_read(catalog, folder, monkeypatch):
    built, build = [], indexer.Indexer._build

    def watched(self, slot):
        built.append((self.file.label, catalog.is_indexed and catalog.snapshot("d.train").records))
        return build(self, slot)

    monkeypatch.setattr(indexer.Indexer, "_build", watched)
    old = catalog.snapshot("d.train")
    assert catalog.reload() == [] and catalog.snapshot("d.train") is old
    write_file(folder / "train-1.tfrecord", gzip.compress(framed(numbered(4, 10))))
    write_shard(folder / "test-0.tfrecord", numbered(2))
    assert sorted(catalog.reload()) == ["d.test", "d.train"]
    assert sorted(built) == [("test-0.tfrecord", 6), ("train-1.tfrecord", 6)]
    assert catalog.snapshot("d.train").records == 7
    assert catalog.snapshot("d.train", old.fingerprint).reader.record(5) == example({"id": 5})

    monkeypatch.setattr(retired, "KEPT_SECONDS", 0)
    catalog.expire()
    with pytest.raises(ss.MismatchError):
        catalog.snapshot("d.train", old.fingerprint)


def test_a_half_copied_shard_does_not_replace_a_ready_dataset(catalog, folder, caplog):
    write_file(folder / "train-2.tfrecord", framed(numbered(3))[:-5])
    assert catalog.reload() == [] and catalog.entry("d.train").status == "ready"
    assert "train-2.tfrecord" in caplog.text
    write_shard(folder / "train-2.tfrecord", numbered(3))
    assert catalog.reload() == ["d.train"] and catalog.snapshot("d.train").records == 9


def test_a_resume_hears_that_a_retired_snapshot_has_lost_a_shard(catalog, folder):
    old = catalog.snapshot("d.train")
    write_shard(folder / "train-2.tfrecord", numbered(3, 6))
    catalog.reload()
    assert catalog.pinned("d.train", old.fingerprint, old.roster) is old
    moved = (folder / "train-0.tfrecord").rename(folder.with_name("away"))
    catalog.reload()
    assert catalog.pinned("d.train", old.fingerprint, None) is old  # A stream may not need it.
    wanted = catalog.pinned("d.train", old.fingerprint, old.roster)
    assert "1 of the 2 shards is gone" in str(wait_until(lambda: catalog.ask_for(wanted)))

    moved.rename(folder / "train-3.tfrecord")
    catalog.reload()
    catalog.restore(wanted)
    wait_until(lambda: catalog.pinned("d.train", old.fingerprint, old.roster) != wanted)
    assert catalog.snapshot("d.train", old.fingerprint).reader.record(0) == example({"id": 0})


def test_removed_datasets_and_changed_sidecars_are_noticed(catalog, folder):
    write_file(folder / "dataset_info.json", b"{}")
    write_file(folder / "id.labels.txt", b"a\nb\n")
    assert catalog.reload() == ["d.train"]
    old = catalog.snapshot("d.train")
    assert list(old.schema["id"].class_names) == ["a", "b"]
    for path in list(folder.glob("train*")):
        path.rename(path.with_name(path.name.replace("train", "test")))
    catalog.reload()
    assert list(catalog.entries) == ["d.test"]
    assert catalog.snapshot("d.train", old.fingerprint) is old


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_pinned_stream_reconnects_after_sighup(folder, tmp_path, workers):
    flags = ("--reload-seconds", 0, "--workers", workers, "--cache-dir", tmp_path / "cache")
    with Server(folder, *flags) as server:
        client = ss.Client(server.url)
        old = client.dataset("d.train")
        expected = ids(old, batch_size=2, shuffle=True)
        with old.batches(2) as stream:
            seen = [batch["id"].tolist() for batch in islice(stream, 1)]
            state = stream.state_dict()
        write_shard(folder / "train-2.tfrecord", numbered(3, 6))
        assert len(client.dataset("d.train")) == 6
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(client.dataset("d.train")) == 9)

        with ss.Client(server.url).dataset("d.train", fingerprint=old.fingerprint).batches(2) as s:
            s.load_state_dict(state)
            seen += [batch["id"].tolist() for batch in s]
        assert [number for batch in seen for number in batch] == expected


def test_an_interval_reloads_and_survives_a_vanished_folder(folder):
    with Server(folder, "--reload-seconds", 0.2) as server:
        client = ss.Client(server.url)
        moved = folder.rename(folder.with_name("away"))
        wait_until(lambda: "stay as they were" in server.log)
        assert ids(client.dataset("d.train")) == list(range(6))
        write_shard(moved / "train-2.tfrecord", numbered(3, 6))
        moved.rename(folder)
        wait_until(lambda: len(client.dataset("d.train")) == 9)


@pytest.mark.slow
def test_a_changed_source_is_converted_again(tmp_path):
    source, cache = write_file(tmp_path / "rows.csv", b"id\n1\n2\n"), tmp_path / "cache"
    flags = ("--reload-seconds", 0.2, "--cache-dir", cache)
    with Server(source, *flags, env={"SHARDSERVE_NO_NATIVE": "1"}) as server:  # So, with no maps.
        wait_until(lambda: leases.leased_shards(cache))
        client = ss.Client(server.url)
        old = client.dataset("rows")
        state = old.batches(1).state_dict()
        write_file(tmp_path / "new", b"id\n3\n4\n5\n").replace(source)
        wait_until(lambda: len(client.dataset("rows")) == 3)
        assert (ids(old), ids(client.dataset("rows"))) == ([1, 2], [3, 4, 5])
        assert ids(client.dataset("rows", state=state)) == [1, 2]
