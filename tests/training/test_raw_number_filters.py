"""Filters compare the numbers that a sidecar declares as raw bytes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardserve
import shardserve_client as ss
from shardserve.formats import sidecar
from support import Server, ids, write_file, write_shard

DTYPES = {"x": "float64", "half": "float16", "big": "uint64", "be": ">i2", "flag": "bool"}
DTYPES |= {"vector": "float64", "rare": "float64"}
ROWS = [
    {
        "id": i,
        "x": [0.1, 0.1 + 1e-12, -3.0, float("nan"), 1e300][i % 5],
        "half": [0.1, 2.0][i % 2],
        "big": 2**64 - 1 - i,
        "be": 300 - 40 * i,
        "flag": i % 3 == 0,
        "vector": [i, -i][: i % 3],
        **({"rare": i} if i % 4 else {}),
    }
    for i in range(20)
]
CASES = {
    "x == 0.1": lambda r: r["x"] == 0.1,
    "0.1 < x <= 1e300": lambda r: 0.1 < r["x"] <= 1e300,
    "x not in [0.1, -3]": lambda r: r["x"] not in [0.1, -3],
    f"x in {[*range(-40, 0)]}": lambda r: r["x"] == -3,
    "half == 0.1": lambda r: r["half"] == 0.1,
    "half < 1e9": lambda r: True,
    f"big > {2**64 - 4}": lambda r: r["id"] < 3,
    f"big in [{2**64 - 2}, -1]": lambda r: r["id"] == 1,
    "be < 0 or flag == 1": lambda r: r["be"] < 0 or r["flag"],
    "be > id": lambda r: r["be"] > r["id"],
    "x < be": lambda r: r["x"] < r["be"],
    "any(vector < -4)": lambda r: any(v < -4 for v in r["vector"]),
    "contains(vector, 7) or -5 in vector": lambda r: r["id"] in (5, 7),
    "rare != 3": lambda r: r.get("rare", 3) != 3,
    r'len(x) == 8 and flag == "\x01"': lambda r: r["flag"],
}


def declare(folder, **dtypes):
    specs = {name: ss.Raw(dtype, default=b"") for name, dtype in {**DTYPES, **dtypes}.items()}
    write_file(folder / sidecar.NAME, sidecar.serialize(specs, {}))


@pytest.fixture
def folder(tmp_path):
    def stored(name, value):
        return np.array(value, DTYPES[name]).tobytes() if name in DTYPES else value

    records = [{name: stored(name, value) for name, value in row.items()} for row in ROWS]
    declare(write_shard(tmp_path / "d" / "0.tfrecord", records).parent)
    return tmp_path / "d"


def test_raw_numbers_compare_as_in_python(folder, parser):
    dataset = shardserve.open(folder)
    for expression, test in CASES.items():
        assert ids(dataset.where(expression)) == [r["id"] for r in ROWS if test(r)], expression
    renamed = dataset.rename({"x": "y"})
    assert set(ids(ss.mix([(renamed, 1), (renamed, 1)]).where("y < 0"))) == {2, 7, 12, 17}
    with pytest.raises(ss.RequestError, match="several values"):
        len(dataset.where("vector > 0"))
    declare(folder, be="float64")
    with pytest.raises(ss.DataError, match="'be' is declared as float64, but has a value of 2"):
        len(shardserve.open(folder).where("be > 0"))


def test_another_declared_type_changes_no_stream_and_refuses_its_state(folder):
    def state_of(dataset, expression):
        return dataset.where(expression).batches(2, ["id"]).state_dict()

    old = shardserve.open(folder)
    as_bytes = r'has(x) and len(x) == 8 and not x in ["", "a"] and not contains(x, "abc")'
    assert "raw_numbers" not in state_of(old, as_bytes)
    state = state_of(old, "x > 1")
    declare(folder, x="int64")
    new = shardserve.open(folder)
    with pytest.raises(ss.MismatchError, match="'x is float64', not 'x is int64'"):
        new.where("x > 1").batches(2, ["id"]).load_state_dict(state)
    assert len(new.where("x > 1")) == 16
    old._source._opened = new._source._opened  # As when a server restarts.
    assert ids(old.where("x > 1")) == [4, 9, 14, 19]


def test_a_parquet_double_is_filtered_over_http(tmp_path):
    prices = [0.1, None, 2.5, 1 + 1e-12, 1.0]
    pq.write_table(pa.table({"id": range(5), "price": prices}), tmp_path / "shop.parquet")
    with Server(tmp_path / "shop.parquet") as server, ss.Client(server.url) as client:
        dataset = client.dataset("shop")
        assert dataset.schema["price"].stored_dtype == "float64"
        assert ids(dataset.where("price > 1")) == [2, 3]
