import gzip
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from convert_support import fail, shards_of, succeed, tf_examples, tf_records

import shardserve
import shardserve_client as ss
from support import example, field, framed, numbered, write_file, write_shard

RECORDS = [
    example({"label": int(n % 10 == 0), "id": n, "user": n // 5}) + field(9, b"unknown")
    for n in range(200)
]


@pytest.fixture
def source(tmp_path):
    write_shard(tmp_path / "in" / "a.tfrecord", RECORDS[:70])
    write_file(tmp_path / "in" / "b.tfrecord.gz", gzip.compress(framed(RECORDS[70:])))
    return tmp_path / "in"


def ids_in(tf, folder, split=""):
    return [e["id"][0] for e in tf_examples(tf, folder, split)]


def test_resharding_and_recompressing_keep_every_byte(tf, source, tmp_path):
    succeed("export", source, "--out", tmp_path / "out", "--shards", 3, "--compression", "zlib")
    assert len(shards_of(tmp_path / "out")) == 3
    assert tf_records(tf, tmp_path / "out") == RECORDS
    succeed("export", source, "--out", tmp_path / "mixed", "--shuffle")
    mixed = tf_records(tf, tmp_path / "mixed")
    assert mixed != RECORDS
    assert sorted(mixed) == sorted(RECORDS)


def test_down_sampling_keeps_all_the_others(tf, source, tmp_path):
    flags = "--where", "id < 100", "--sample", 0.1, "--among", "label == 0", "--seed", 3
    succeed("export", source, "--out", tmp_path / "out", *flags)
    kept = ids_in(tf, tmp_path / "out")
    assert [n for n in kept if n % 10 == 0] == list(range(0, 100, 10))
    assert (len(kept), kept) == (19, sorted(kept))
    assert tf_records(tf, tmp_path / "out") == [RECORDS[n] for n in kept]


def test_splits_keep_order_and_groups(tf, source, tmp_path):
    succeed("export", source, "--out", tmp_path / "a", "--split", "train=0.75,test=0.25")
    train, test = (ids_in(tf, tmp_path / "a", name) for name in ("train", "test"))
    assert (len(test), test, sorted(train + test)) == (50, sorted(test), list(range(200)))
    succeed("export", source, "--out", tmp_path / "b", "--split", "x=0.5,y=0.5", "--by", "user")
    one, other = ({n // 5 for n in ids_in(tf, tmp_path / "b", name)} for name in "xy")
    assert one and other and not one & other
    assert "--dataset" in fail("export", tmp_path / "a", "--out", tmp_path / "c")
    succeed("export", tmp_path / "a", "--dataset", "test", "--out", tmp_path / "c")
    assert ids_in(tf, tmp_path / "c") == test


def test_salvage(tf, tmp_path):
    data = bytearray(framed(numbered(10)))
    data[3 * len(data) // 10 + 14] ^= 1
    path = write_file(tmp_path / "in.tfrecord", data[:-3])
    assert "--on-damage skip" in fail("export", path, "--out", tmp_path / "out")
    assert "record 3" in succeed("export", path, "--out", tmp_path / "out", "--on-damage", "skip")
    assert ids_in(tf, tmp_path / "out") == [0, 1, 2, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--where", "lable == 1"), "Did you mean 'label'?"),
        (("--where", "id < 0"), "No record"),
        (("--features", "idd"), "Did you mean 'id'?"),
        (("--sample", 10), "from 0 to 1"),
        (("--among", "id < 3"), "needs --sample"),
        (("--shards", 2, "--shard-size", "1MB"), "not both"),
    ],
)
def test_bad_requests_write_nothing(source, tmp_path, flags, message):
    assert message in fail("export", source, "--out", tmp_path / "out", *flags)
    assert list(tmp_path.iterdir()) == [source]


def test_the_input_is_never_replaced(tf, source):
    assert "the input" in fail("export", source, "--out", source, "--overwrite", "--sample", 0.5)
    assert tf_records(tf, source) == RECORDS


@pytest.fixture
def varied(tmp_path):
    with shardserve.Writer(tmp_path / "in", class_names={"id": ["a", "b"]}) as writer:
        first = {"id": 2**53 + 1, "s": "é", "b": b"\xff\0", "m": np.eye(2), "ids": [1, 2], "n": 5}
        writer.write({**first, "wave": np.ones((1, 2))}, {"steps": [[1], [2, 3]]})
        second = {"id": 1, "s": "", "b": b"", "m": np.full((2, 2), np.nan), "ids": []}
        writer.write({**second, "wave": np.zeros((2, 2))}, {"steps": [[4]]})
    return tmp_path / "in"


def test_chosen_features_keep_their_meanings(varied, tmp_path):
    succeed("export", varied, "--out", tmp_path / "out", "--features", "id,m,steps")
    dataset = shardserve.open(tmp_path / "out")
    assert dataset.specs().keys() == {"id", "m", "steps"}
    assert dataset.specs()["m"] == ss.Raw("float64", (2, 2))
    assert dataset.class_names == {"id": ["a", "b"]}
    assert dataset[0]["steps"].tolist() == [[1], [2, 3]]


FIRST_ROW = {
    "id": 2**53 + 1,
    "s": "é",
    "m": [[1, 0], [0, 1]],
    "ids": [1, 2],
    "n": 5,
    "wave": [[1, 1]],
    "steps": [[1], [2, 3]],
}


def test_json_lines(varied, tmp_path):
    succeed("export", varied, "--out", tmp_path / "o", "--format", "jsonl", "--compression", "gzip")
    with gzip.open(tmp_path / "o" / "data-00000-of-00001.jsonl.gz") as file:
        first, second = map(json.loads, file)
    assert first == {**FIRST_ROW, "b": {"base64": "/wA="}}
    assert "n" not in second
    assert second["m"] == [["NaN", "NaN"], ["NaN", "NaN"]]


def test_parquet(varied, tmp_path):
    succeed("export", varied, "--out", tmp_path / "out", "--format", "parquet", "--shards", 3)
    first, second = pq.read_table(tmp_path / "out").to_pylist()
    assert first == {**FIRST_ROW, "b": b"\xff\0"}
    assert (second["n"], second["ids"], second["wave"]) == (None, [], [[0, 0], [0, 0]])


def test_npz_needs_no_pickle(varied, tmp_path):
    succeed("export", varied, "--out", tmp_path / "out", "--format", "npz")
    with np.load(tmp_path / "out" / "data-00000-of-00001.npz") as file:
        arrays = {name: array.tolist() for name, array in file.items()}
    assert arrays["id"] == [2**53 + 1, 1]
    assert arrays["s"] == ["é", ""]
    assert arrays["m"][0] == [[1, 0], [0, 1]]
    assert (arrays["n"], arrays["n/present"]) == ([5, 0], [True, False])
    assert (arrays["b/values"], arrays["b/offsets"]) == ([255, 0], [0, 2, 2])
    assert arrays["steps/values"] == [1, 2, 3, 4]
    assert (arrays["steps/offsets"], arrays["steps/offsets_1"]) == ([0, 2, 3], [0, 1, 3, 4])


def test_npz_offsets_run_on_through_a_long_dataset(tmp_path):
    offsets = np.append(0, np.cumsum(np.arange(20_000) % 3))
    with shardserve.Writer(tmp_path / "in") as writer:
        writer.write_batch({"ids": ss.Ragged(np.arange(offsets[-1]), offsets)})
    succeed("export", tmp_path / "in", "--out", tmp_path / "out", "--format", "npz")
    with np.load(tmp_path / "out" / "data-00000-of-00001.npz") as file:
        assert np.array_equal(file["ids/offsets"], offsets)
        assert np.array_equal(file["ids/values"], np.arange(offsets[-1]))


@pytest.mark.parametrize(
    "names",
    [["x", "x.npy"], ["a\0b", "a\0c"], ["../../up"], ["a\\..\\..\\b"], ["/top"], ["n" * 70_000]],
    ids=lambda names: repr(names[0][:12]),
)
def test_a_name_is_kept_or_refused(tmp_path, names):
    row = {name: number for number, name in enumerate([*names, "a..b/c.npy"])}
    with shardserve.Writer(tmp_path / "in") as writer:
        writer.write(row)
    command = "export", tmp_path / "in", "--overwrite", "--out", tmp_path / "out", "--format"
    assert f"cannot hold {names[0][:80]!r}" in fail(*command, "npz")
    assert not (tmp_path / "out").exists()
    succeed(*command, "npz", "--features", "a..b/c.npy")
    with np.load(tmp_path / "out" / "data-00000-of-00001.npz") as file:
        assert dict(file) == {"a..b/c.npy": len(names)}
    succeed(*command, "parquet")
    assert pq.ParquetFile(*(tmp_path / "out").iterdir()).read().to_pylist() == [row]
    succeed(*command, "jsonl")
    assert json.loads(next((tmp_path / "out").iterdir()).read_text()) == row
