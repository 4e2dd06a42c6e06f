"""Binary records, arrays and Parquet."""

import datetime
import decimal
import gzip
import pickle
import struct

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from convert_support import fail, succeed, tf_examples, tf_records

import shardserve

X = np.random.default_rng(0).normal(size=(5, 2, 3))
Y = np.arange(5, dtype=np.int32)


def whole(path):
    dataset = shardserve.open(path)
    return next(dataset.batches(len(dataset), shuffle=False))


@pytest.mark.parametrize(
    ("preset", "labels"), [("cifar10", ["label"]), ("cifar100", ["coarse_label", "label"])]
)
def test_cifar_is_stored_as_it_was_and_served_upright(tf, tmp_path, preset, labels):
    rows = np.random.default_rng(0).integers(0, 256, (400, len(labels) + 3072), np.uint8)
    rows[:, : len(labels)] %= 10
    rows.tofile(tmp_path / "batch.bin")
    (tmp_path / "batches.meta.txt").write_text("\n".join("abcdefghij") + "\n\n")
    out = tmp_path / "out"
    succeed("convert", "binary", tmp_path / "batch.bin", "--preset", preset, "--out", out)
    again = [bytes(e[name][0] for name in labels) + e["image"][0] for e in tf_examples(tf, out)]
    assert b"".join(again) == rows.tobytes()
    planes = rows[:, len(labels) :].reshape(-1, 3, 32, 32)
    assert np.array_equal(whole(out)["image"], planes.transpose(0, 2, 3, 1))
    names = {"label": list("abcdefghij")} if preset == "cifar10" else {}
    assert shardserve.open(out).class_names == names


def test_a_layout_with_a_header_a_footer_and_a_cut_record(tf, tmp_path):
    records = [struct.pack(">hx", -n) + struct.pack("<f2H", n / 2, n, 9) for n in range(3)]
    (path := tmp_path / "in").write_bytes(b"HEAD" + b"".join(records) + b"cut" + b"FT")
    layout = "n:>int16, _:uint8, x:float32, pair:uint16[2]"
    command = "convert", "binary", path, "--layout", layout, "--out", tmp_path / "out"
    command += "--header-bytes", 4, "--footer-bytes", 2
    assert "byte 37: the record has 3 of its 11 bytes" in fail(*command)
    assert "skipped 1" in succeed(*command, "--on-error", "skip")
    assert tf_examples(tf, tmp_path / "out") == [
        {"n": [-n], "x": [n / 2], "pair": [struct.pack("<2H", n, 9)]} for n in range(3)
    ]
    assert whole(tmp_path / "out")["pair"].tolist() == [[0, 9], [1, 9], [2, 9]]


@pytest.mark.parametrize("layout", ["", "a", "a:text", "a:uint8[0]", "a:uint8,a:uint8", "a:int"])
def test_a_bad_layout(tmp_path, layout):
    (tmp_path / "in").write_bytes(b"1234")
    said = fail("convert", "binary", tmp_path / "in", "--layout", layout, "--out", tmp_path / "o")
    assert "--layout is like" in said


def save_npy(folder):
    np.save(folder / "x.npy", np.asfortranarray(X))
    np.save(folder / "y.npy", Y.astype(">i4"))


def save_npz(folder):
    np.savez_compressed(folder / "1.npz", x=X[:2], y=Y[:2], version=3)
    np.savez(folder / "2.npz", x=np.asfortranarray(X[2:]), y=Y[2:])


def save_hdf5(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        file["x"], file["y"] = X, Y


@pytest.mark.parametrize("save", [save_npy, save_npz, save_hdf5])
def test_arrays(tf, tmp_path, save):
    (source := tmp_path / "in").mkdir()
    save(source)
    succeed("convert", "arrays", source, "--out", tmp_path / "out")
    expected = [{"x": [x.tobytes()], "y": [y]} for x, y in zip(X, Y, strict=True)]
    assert tf_examples(tf, tmp_path / "out") == expected
    batch = whole(tmp_path / "out")
    assert np.array_equal(batch["x"], X)
    assert batch["y"].dtype == np.int32


def test_mnist(tf, tmp_path):
    images = np.arange(3 * 28 * 28).astype(np.uint8).reshape(3, 28, 28)
    data = struct.pack(">4I", 0x803, 3, 28, 28) + images.tobytes()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(data))
    (labels := tmp_path / "train-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x03\7\2\1")
    succeed("convert", "arrays", tmp_path / "train-*", "--out", tmp_path / "out")
    assert [e["label"] for e in tf_examples(tf, tmp_path / "out")] == [[7], [2], [1]]
    assert np.array_equal(whole(tmp_path / "out")["image"], images)
    labels.write_bytes(labels.read_bytes()[:-1])
    said = fail("convert", "arrays", labels, "--out", tmp_path / "cut")
    assert "byte 10: the array is cut short" in said


def test_arrays_of_different_lengths_are_chosen_among(tf, tmp_path):
    np.savez(path := tmp_path / "in.npz", x_train=X, x_test=X[:2])
    command = "convert", "arrays", path, "--out", tmp_path / "out"
    assert "x_train has 5, x_test has 2. Choose some with --select" in fail(*command)
    succeed(*command, "--select", "x=x_test", "--float32")
    expected = [{"x": x.astype("f4").ravel().tolist()} for x in X[:2]]
    assert tf_examples(tf, tmp_path / "out") == expected


@pytest.mark.parametrize("name", ["in.npy", "in.pkl"])
def test_pickles_need_leave(tf, tmp_path, name):
    content, path = {"ids": [[1], [2, 3], {}]}, tmp_path / name
    np.save(path, content) if name == "in.npy" else path.write_bytes(pickle.dumps(content))
    command = "convert", "arrays", path, "--out", tmp_path / "out"
    assert "--allow-pickle" in fail(*command)
    assert "row 2: 'ids' holds dict" in fail(*command, "--allow-pickle")
    succeed(*command, "--allow-pickle", "--on-error", "skip")
    assert tf_examples(tf, tmp_path / "out") == [{"ids": [1]}, {"ids": [2, 3]}]


def save_arrow(table, path, new=pa.ipc.new_file):
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


@pytest.mark.parametrize(
    "save", [pq.write_table, save_arrow, lambda t, p: save_arrow(t, p, pa.ipc.new_stream)]
)
def test_parquet_and_arrow(tf, tmp_path, save):
    table = pa.table(
        {
            "n": [2**53 + 1, None],
            "x": [0.1, None],
            "s": pa.array(["é", "b"]).dictionary_encode(),
            "ids": pa.array([[1, 2], None], pa.list_(pa.int32())),
            "xy": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
            "user": [{"name": b"\0"}, None],
            "tags": [[{"k": "a"}, {"k": "b"}], []],
            "day": [datetime.date(1970, 1, 3), None],
            "cost": [decimal.Decimal("1.10"), None],
        }
    )
    save(table, tmp_path / "in")
    succeed("convert", "parquet", tmp_path / "in", "--out", tmp_path / "out")
    first, second = tf_examples(tf, tmp_path / "out")
    assert first == {
        "n": [2**53 + 1],
        "x": [struct.pack("<d", 0.1)],
        "s": ["é".encode()],
        "ids": [1, 2],
        "xy": [1, 2],
        "user/name": [b"\0"],
        "tags/k": [b"a", b"b"],
        "day": [2],
        "cost": [b"1.10"],
    }
    assert second == {"s": [b"b"], "xy": [3, 4], "tags/k": []}
    assert whole(tmp_path / "out")["x"][0] == 0.1


def test_lists_of_lists_are_feature_lists_and_a_gap_is_a_bad_row(tf, tmp_path):
    table = pa.table({"steps": [[[1], [2, 3]], [[4]], None], "ids": [[1], [2, None], [3]]})
    pq.write_table(table, path := tmp_path / "in.parquet")
    command = "convert", "parquet", path, "--out", tmp_path / "out"
    assert "row 1: 'ids'" in fail(*command)
    succeed(*command, "--on-error", "skip")
    ragged = {"steps": tf.io.RaggedFeature(tf.int64)}
    _, lists, _ = tf.io.parse_sequence_example(tf_records(tf, tmp_path / "out"), None, ragged)
    assert lists["steps"].to_list() == [[[1], [2, 3]], []]


@pytest.mark.parametrize(
    ("kind", "content"),
    [("parquet", b"PAR1...."), ("parquet", b"a,b"), ("arrays", b"PK.."), ("arrays", b"\x93NUMPY")],
)
def test_a_damaged_file_is_named(tmp_path, kind, content):
    (tmp_path / "broken").write_bytes(content)
    assert "broken" in fail("convert", kind, tmp_path / "broken", "--out", tmp_path / "out")
