import gzip
import json
import os
import zlib

import pytest

import shardserve
import shardserve_client as ss
from shardserve.catalog.discovery import discover
from support import framed, ids, numbered, write_file, write_shard


def lay_out(root, *names):
    for number, name in enumerate(names):
        write_shard(root / name, [{"id": number}])
    return root


def found(*sources):
    datasets = discover(map(str, sources)).datasets
    return {dataset.name: [shard.label for shard in dataset.shards] for dataset in datasets}


@pytest.mark.parametrize(
    "expected",
    [
        {"d": ["1", "2", "10"]},
        {"d": ["x-00000-of-00002.tfrecord", "x-00001-of-00002.tfrecord"]},
        {"d.test": ["d_test.tfrecord"], "d.train": ["train0.tfrecord", "train1.tfrecord"]},
        {"d": ["contest.tfrecord", "development.tfrecord", "latest.tfrecord"]},
        {"d.val": ["VAL.record"], "d.validation": ["validation.record"]},
        {"d.a": ["a/1.tfrecord"], "d.a.b": ["a/b/1.tfrecord"]},
        {"d.Split-train": ["Split-train/data_train.gz"], "d.test": ["test/test-00000-of-00001"]},
        {"d.a": ["a-00000-of-00001"], "d.b": ["b-00000-of-00001"], "d": ["loose.tfrecord"]},
        {"d.a.train": ["a-train-00000-of-00001"], "d.b.train": ["b-train-00000-of-00001"]},
        {"d.a.of-1": ["a-00000-of-00001"], "d.a.of-2": ["a-00000-of-00002", "a-00001-of-00002"]},
        {"d.train": ["train-00000-of-00002.tfrecord.gz", "train-00001-of-00002.tfrecord"]},
        {"d.test_data.test": ["test_data/test.tfr"], "d.test_data.train": ["test_data/train.tfr"]},
        {"d": ["n=1/a", "n=2/a"], "d.n=1": ["n=1/a"], "d.n=2": ["n=2/a"]},
    ],
)
def test_names(tmp_path, expected):
    root = lay_out(tmp_path / "d", *(name for names in expected.values() for name in names))
    assert found(root) == expected


def test_tfds_may_declare_other_splits(tmp_path):
    names = [f"svhn-{split}.tfrecord-00000-of-00001" for split in ("extra", "train", "train_easy")]
    root = lay_out(tmp_path / "svhn", *names)
    splits = [{"name": name} for name in ("train", "extra", "train_easy")]
    write_file(root / "dataset_info.json", json.dumps({"splits": splits}).encode())
    assert list(found(root)) == ["svhn.extra", "svhn.train", "svhn.train_easy"]


def test_files_globs_and_abbreviated_sets(tmp_path):
    shards = ["x-00000-of-00002.tfrecord", "x-00001-of-00002.tfrecord"]
    root = lay_out(tmp_path / "k=v", *shards, "train.tfrecord.gz", "_SUCCESS")
    assert found(root / "train.tfrecord.gz") == {"train": ["train.tfrecord.gz"]}
    assert found(root / "x-*") == {"k=v": shards}
    assert found(root / "x@2") == found(root / "x@2.tfrecord") == {"x": shards}
    assert found(f"all={root}/*") == {"all": ["train.tfrecord.gz", *shards]}


def test_a_name_joins_everything_and_warns(tmp_path):
    write_shard(tmp_path / "train" / "a-00000-of-00003", numbered(2))
    write_shard(tmp_path / "test" / "b", numbered(2))
    with pytest.warns(UserWarning) as caught:
        dataset = shardserve.open(f"all={tmp_path}")
    assert (dataset.name, len(dataset)) == ("all", 4)
    warnings = " ".join(str(warning.message) for warning in caught)
    assert "joins the splits test, train" in warnings
    assert "test/b and train/a-00000-of-00003 hold identical records" in warnings
    assert "2 of its 3 shards are missing (00001, 00002)" in warnings


def test_names_that_only_hint_at_splits_get_a_warning(tmp_path):
    for folder, names in {
        "a": ("trainers", "testruns"),
        "b": ("myTrainData", "oldTestRun"),
    }.items():
        (dataset,) = discover([str(lay_out(tmp_path / folder, *names))]).datasets
        assert "look like different splits" in dataset.warnings[0]
    (dataset,) = discover([str(lay_out(tmp_path / "c", "train-contest", "train-latest"))]).datasets
    assert dataset.warnings == []


def test_open_never_mixes_splits_unasked(tmp_path):
    root = lay_out(tmp_path / "d", "train.tfrecord", "test.tfrecord")
    with pytest.raises(ss.RequestError, match=r"several datasets: d\.test, d\.train"):
        shardserve.open(root)
    assert ids(shardserve.open(root, "test")) == ids(shardserve.open(root, "d.test")) == [1]


def test_markers_and_sidecars_are_skipped_and_listed(tmp_path):
    root = lay_out(tmp_path, "part-r-00000", "_stats.pb", "events.out.tfevents.1.host")
    lay_out(root, "part-r-00000", "_temporary/part-r-00001", "part-r-00003.tmp")
    others = ["_SUCCESS", ".part-r-00000.crc", "part-r-00000.idx", "README.md", "notes.txt"]
    others += ["part-00000.parquet", "schema.pbtxt", "labels.csv"]
    for name in others:
        write_file(root / name, b"" if name == "_SUCCESS" else b"0 45\n45 45\n")
    write_file(root / "part-r-00002", b"")
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to(root)
    discovery = discover([str(root)])
    assert [s.label for s in discovery.datasets[0].shards] == ["part-r-00000", "part-r-00002"]
    unread = ["_stats.pb", "events.out.tfevents.1.host", "_temporary", "part-r-00003.tmp"]
    assert {s.file for s in discovery.skipped} == {*others, *unread, "pipe", "loop"}


def test_content_decides_the_compression(tmp_path, parser):
    part = [framed(numbered(2, start)) for start in range(0, 14, 2)]
    write_file(tmp_path / "0.tfrecord", gzip.compress(part[0]))
    write_file(tmp_path / "1.tfrecord.gz", part[1])
    write_file(tmp_path / "2.tfrecord.gz", zlib.compress(part[2]))
    write_file(
        tmp_path / "3.tfrecord", b"".join(map(gzip.compress, (part[3][:5], b"", part[3][5:])))
    )
    write_file(tmp_path / "4.tfrecord", zlib.compress(part[4]) + zlib.compress(part[5]))
    for number, empty in enumerate([b"", gzip.compress(b""), zlib.compress(b"")], 5):
        write_file(tmp_path / f"{number}.tfrecord", empty)
    write_file(tmp_path / "8.jpg", part[6])
    assert ids(shardserve.open(tmp_path)) == list(range(14))


@pytest.mark.parametrize("length", [35_615, 559_903, 40_056, 3_000_000, 0])
def test_plain_records_of_awkward_lengths(dataset_of, length):
    records = [b"\xff" * length, b"after"]
    (batch,) = dataset_of(records).batches(2, shuffle=False)
    assert batch["record"].tolist() == records


def test_paths_that_lead_nowhere(tmp_path):
    with pytest.raises(ss.NotFoundError, match="missing does not exist"):
        discover([str(tmp_path / "missing")])
    for path in (tmp_path, tmp_path / "*.tfrecord", tmp_path / "x@3"):
        with pytest.raises(ss.NotFoundError, match="no TFRecord shards"):
            discover([str(path)])
    with pytest.raises(ss.RequestError, match="Two datasets would be called 'd'"):
        found(lay_out(tmp_path / "a" / "d", "1"), lay_out(tmp_path / "b" / "d", "1"))


def test_file_names_need_not_be_text(tmp_path):
    root = lay_out(tmp_path / "d", os.fsdecode(b"\xff\x1b.tfrecord"))
    assert found(root) == {"d": ["\\udcff\\x1b.tfrecord"]}
    assert ids(shardserve.open(root)) == [0]
