"""Partitioned Parquet that is served directly."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardserve
import shardserve_client as ss
from shardserve.convert import direct
from shardserve.convert.shards import Sharding
from support import Server, ids, run_here

YEARS = [2020] * 5 + [2021] * 9 + [2022] * 6
RELEASED_STATE = {
    "version": 1,
    "fingerprint": "6878d6295894b5fb41c6bbd4f824d2f3",
    "shuffle": True,
    "seed": 1,
    "epoch": 0,
    "position": 4,
}
RELEASED_BATCH = {"id": [2, 15, 13, 7]}


def write_tree(root, years=YEARS):
    table = pa.table({"id": range(len(years)), "year": years})
    pq.write_to_dataset(table, root, partition_cols=["year"], basename_template="{i}.parquet")
    return root


def years_of(dataset):
    (batch,) = dataset.batches(len(dataset), ["year"], shuffle=False)
    return batch["year"].tolist()


def test_the_released_batches_and_state_hold(tmp_path):
    """The state and the batch are those of release 686d87b."""
    ds = shardserve.open(write_tree(tmp_path / "sales"))
    with ds.batches(4, seed=1) as stream:
        stream.load_state_dict(RELEASED_STATE)
        assert {name: rows.tolist() for name, rows in next(stream).items()} == RELEASED_BATCH


@pytest.mark.parametrize("shard_records", [None, 4])
def test_keys_come_by_name_and_in_filters(tmp_path, monkeypatch, shard_records):
    monkeypatch.setattr(direct, "Sharding", lambda: Sharding(records=shard_records))
    ds = shardserve.open(write_tree(tmp_path / "sales"))
    for batch in ds.batches(6, ["id", "year"], seed=2):
        assert batch["year"].tolist() == [YEARS[i] for i in batch["id"]]
    assert ids(ds.where("year == 2021")) == list(range(5, 14))
    assert ids(ds[::2].where("year > 2020 and id != 8")) == [6, 10, 12, 14, 16, 18]


def test_empty_files_skipped_rows_and_nulls_move_no_key(tmp_path):
    files = {"1": [[1], [2, None]], "2": [], "3": [[3]], "__HIVE_DEFAULT_PARTITION__": [[4]]}
    for year, rows in files.items():
        (folder := tmp_path / f"sales/year={year}").mkdir(parents=True)
        pq.write_table(pa.table({"id": pa.array(rows, pa.list_(pa.int64()))}), folder / "p.parquet")
    with pytest.warns(UserWarning, match="were skipped: 1"):
        ds = shardserve.open(tmp_path / "sales", on_damage="skip")
    assert years_of(ds) == [[1], [3], []]


def test_the_same_records_in_other_partitions_are_other_data(tmp_path):
    before = shardserve.open(write_tree(tmp_path / "a/sales"))
    after = shardserve.open(write_tree(tmp_path / "b/sales", [2020, *YEARS[:13], *YEARS[14:]]))
    assert before.fingerprint == after.fingerprint
    before, after = (ds.where("year == 2020 and id >= 0") for ds in (before, after))
    assert (len(before), len(after)) == (5, 6)
    with before.batches(2) as stream, pytest.raises(ss.ShardserveError, match="key year"):
        after.batches(2).load_state_dict(stream.state_dict())


def test_a_copy_that_has_lost_count_is_refused(tmp_path):
    shardserve.open(write_tree(tmp_path / "sales"), cache_dir=tmp_path / "c")
    (runs,) = (tmp_path / "c").rglob("partitions.shardserve.json")
    runs.write_text(json.dumps(json.loads(runs.read_text())[1:]))
    with pytest.raises(ss.DataError, match="partition keys are unknown"):
        shardserve.open(tmp_path / "sales", cache_dir=tmp_path / "c")


def test_trees_under_one_name_keep_their_keys(tmp_path):
    one, other = write_tree(tmp_path / "a"), write_tree(tmp_path / "b", [7, 8])
    paths = [f"all={path}" for path in (other, other, one)]
    shown = run_here("head", *paths, "-n", 6, "--json", check=True).stdout
    years = [r["features"]["year"] for r in json.loads(shown)["datasets"][0]["records"]]
    assert years == [[7], [8], [7], [8], [2020], [2020]]


@pytest.mark.slow
def test_workers_serve_the_keys(tmp_path):
    with Server(write_tree(tmp_path / "sales"), "--workers", 2) as server:
        assert list(server.http.get("/v1/datasets/sales/schema").json()["features"]) == ["id"]
        assert years_of(ss.Client(server.url).dataset("sales")) == YEARS
