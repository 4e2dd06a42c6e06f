"""What goes in comes out: as it was, or with a word about it, or not at all."""

import pickle

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from convert_support import fail, succeed

import shardserve
import shardserve_client as ss
from support import write_file

BIG = 2**60 + 1


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(name):
    dataset = shardserve.open("out")
    return next(dataset.batches(len(dataset), shuffle=False))[name].tolist()


@pytest.mark.parametrize(
    "column",
    [pd.Series([BIG, None], dtype="Int64"), pl.Series([BIG, None]), pa.array([BIG, None])],
    ids=["pandas", "polars", "arrow"],
)
def test_integer_columns_with_gaps_stay_exact(column):
    with shardserve.Writer("out") as writer:
        writer.write_batch({"id": column})
    assert rows("id") == [[BIG], []]


@pytest.mark.parametrize(
    "value",
    [
        [0.5, np.int64(2**40 + 1)],
        [np.float32(0.5), BIG],
        [np.int64(1), np.uint64(2**63 + 1)],
        [np.array([0.5]), np.array([BIG])],
    ],
    ids=repr,
)
def test_integers_are_not_rounded_by_their_neighbours(value):
    with shardserve.Writer("out") as writer, pytest.raises(ss.RequestError, match="would round"):
        writer.write({"x": value})


def test_a_complex_number_among_floats_keeps_both_parts():
    with shardserve.Writer("out") as writer:
        writer.write({"x": [0.5, np.complex64(2j)]})
    assert rows("x") == [[0.5, 2j]]


def test_rows_that_a_table_leaves_out_are_counted(tmp_path):
    write_file(tmp_path / "t.csv", b"a,b\n1,2\n,\n\na,b\n3,4\n,\n,\n")
    said = succeed("convert", "csv", "t.csv", "--out", "out")
    assert rows("a") == [1, 3]
    assert "Left out 2 blank rows" in said and "Left out 1 repeat of the header" in said


def test_a_file_without_a_header_loses_no_row_to_one(tmp_path):
    write_file(tmp_path / "t.csv", b"word\nhouse\n")
    succeed("convert", "csv", "t.csv", "--out", "out", "--no-header", "--columns", "word")
    assert rows("word") == ["word", "house"]


def test_json_numbers_beyond_float64_are_not_made_infinite(tmp_path):
    write_file(tmp_path / "t.jsonl", b'{"x": 1.5}\n{"x": 1e400}\n{"x": Infinity}\n')
    assert "line 2: 1e400 is beyond float64" in fail("convert", "jsonl", "t.jsonl", "--out", "out")
    succeed("convert", "jsonl", "t.jsonl", "--out", "out", "--on-error", "skip")
    assert rows("x") == [1.5, np.inf]


def test_a_json_default_stands_in_for_a_marker(tmp_path):
    write_file(tmp_path / "t.jsonl", b'{"x": 1}\n{"x": "NA"}\n{"x": null}\n')
    flags = "--types", "x=int64", "--defaults", "x=7"
    succeed("convert", "jsonl", "t.jsonl", "--out", "out", *flags)
    assert rows("x") == [1, 7, 7]


def test_a_byte_order_mark_deep_in_a_json_line_is_kept(tmp_path):
    text = "\ufeff" * 70_000
    write_file(tmp_path / "t.json", f'[{{"x": "{text}"}}]'.encode())
    succeed("convert", "jsonl", "t.json", "--out", "out")
    assert rows("x")[0].count("\ufeff") == 70_000


def test_times_in_different_units_are_not_joined(tmp_path):
    for unit in ("ms", "us"):
        (tmp_path / unit).mkdir()
        times = np.array(["2020-01-01"], f"M8[{unit}]")
        pq.write_table(pa.table({"at": [{"t": t} for t in pa.array(times)]}), f"{unit}/t.parquet")
        np.save(f"{unit}/t.npy", times)
    for kind in ("parquet", "arrays"):
        said = fail("convert", kind, "ms", "us", "--out", "out")
        assert "[ms]" in said and "[us]" in said and "one unit" in said


def test_columns_that_are_only_in_folder_names_are_kept():
    table = pa.table({"city": ["a/b é", "z"], "year": [2020, None], "x": [1, 2]})
    pq.write_to_dataset(table, "sales", partition_cols=["city", "year"])
    assert "'year' is taken from" in succeed("convert", "parquet", "sales", "--out", "out")
    assert (rows("x"), rows("city")) == ([1, 2], ["a/b é", "z"])
    assert rows("year") == [[2020], []]
    succeed("convert", "parquet", "sales", "--select", "c=city", "--out", "out", "--overwrite")
    assert rows("c") == ["a/b é", "z"]
    succeed("convert", "parquet", "sales/city=z", "--out", "out", "--overwrite")
    assert (rows("x"), rows("city")) == ([2], ["z"])


def test_arrow_list_views_keep_their_type():
    table = pa.table({"x": pa.array([[0.1], [1e-60, 0.3]], pa.list_view(pa.float64()))})
    with pa.ipc.new_file("t.arrow", table.schema) as file:
        file.write(table)
    succeed("convert", "parquet", "t.arrow", "--out", "out")
    assert [row.tolist() for row in rows("x")] == [[0.1], [1e-60, 0.3]]


@pytest.mark.parametrize(
    "save",
    [np.save, lambda file, array: np.save(file, array.T), lambda file, a: pickle.dump(a, file)],
    ids=["npy", "fortran", "pickle"],
)
def test_arrays_saved_one_after_another_are_not_cut_to_the_first(save, tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        for _ in range(2):
            save(file, np.ones((3, 2)))
    assert "several arrays" in fail("convert", "arrays", "x.npy", "--out", "out", "--allow-pickle")


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_field_names_beyond_latin_1():
    np.save("t.npy", np.array([(1,), (2,)], [("цена", "i8")]))
    succeed("convert", "arrays", "t.npy", "--out", "out")
    assert rows("t/цена") == [1, 2]


def test_hdf5_links_are_mentioned():
    with h5py.File("labels.h5", "w") as file:
        file["y"] = [3, 4]
    with h5py.File("t.h5", "w") as file:
        file["x"], file["y"] = [1, 2], h5py.ExternalLink("labels.h5", "y")
    assert "Left out 'y'" in succeed("convert", "arrays", "t.h5", "--out", "out")
    assert rows("x") == [1, 2]


def test_two_selections_cannot_share_a_name():
    np.savez("t.npz", a=[1], b=[2])
    assert "'x' twice" in fail("convert", "arrays", "t.npz", "--out", "out", "--select", "x=a,x=b")


def test_npz_export_does_not_trim_text():
    with shardserve.Writer("in") as writer:
        writer.write({"text": "a\0"})
    assert "NUL" in fail("export", "in", "--format", "npz", "--out", "out")
