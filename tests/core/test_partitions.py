"""Trees of `key=value` folders."""

import json
import os

import numpy as np
import pytest

import shardserve
import shardserve_client as ss
from shardserve.catalog import indexer, reader
from shardserve.catalog.catalog import Catalog
from shardserve.catalog.discovery import discover
from shardserve.cli.datasets import say_skipped
from shardserve.settings import load_settings
from support import Server, example, ids, numbered, run_here, write_file, write_shard

NULL = "__HIVE_DEFAULT_PARTITION__"
DAYS = [f"2026-01-0{day}" for day in (1, 2, 3)]


def lay_out(root, *names, each=1):
    for number, name in enumerate(names):
        write_shard(root / name, numbered(each, number * each))
    return root


@pytest.fixture
def clicks(tmp_path):
    """As Spark leaves it. Ids 0 to 59: twenty a day, and ten an hour."""
    root = tmp_path / "clicks"
    names = [f"date={day}/hour={hour}/part-00000" for day in DAYS for hour in ("07", "10")]
    lay_out(root, *names, each=10)
    for name in ("_SUCCESS", "._SUCCESS.crc", f"date={DAYS[0]}/hour=07/.part-00000.crc"):
        write_file(root / name, b"")
    (root / "_temporary/0").mkdir(parents=True)
    (root / "date=2026-01-04/hour=00").mkdir(parents=True)
    return root


@pytest.fixture
def reads(monkeypatch):
    """The numbers of the records that are read from here on."""
    seen, read = [], reader.ColumnReader.read

    def counting(self, indices):
        seen.extend(indices.tolist())
        return read(self, indices)

    monkeypatch.setattr(reader.ColumnReader, "__call__", counting)
    monkeypatch.setattr(reader.ColumnReader, "read", counting)
    return seen


def column(dataset, name, spec=None):
    (batch,) = dataset.batches(len(dataset), {name: spec}, shuffle=False)
    return batch[name].tolist()


def trees(root):
    return {
        found.name: [shard.label for shard in found.shards]
        for found in discover([str(root)]).datasets
        if found.leaves
    }


def test_a_tree_is_one_dataset_whose_keys_come_when_named(clicks, parser):
    ds = shardserve.open(clicks)
    assert (ds.name, ids(ds)) == ("clicks", list(range(60)))
    assert [(f.name, f.type) for f in ds.schema.values()] == [
        ("id", "int64"),
        ("date", "bytes"),
        ("hour", "int64"),
    ]
    assert list(next(iter(ds.batches(4)))) == list(ds.specs()) == ["id"]
    for batch in ds.batches(7, ["hour", "id", "date"], seed=1):
        assert batch["date"].tolist() == [DAYS[i // 20].encode() for i in batch["id"]]
        assert batch["hour"].tolist() == [(7, 10)[i // 10 % 2] for i in batch["id"]]
    assert column(ds, "date", ss.Text())[::20] == DAYS
    assert ds.statistics("hour").mean == 8.5
    leaf = shardserve.open(clicks, f"clicks.date={DAYS[1]}.hour=10")
    assert (ids(leaf), list(leaf.schema)) == (list(range(30, 40)), ["id"])


@pytest.mark.parametrize(
    ("expression", "expected", "read"),
    [
        ('date >= "2026-01-02"', range(20, 60), []),
        ('date == "2026-01-02" and hour == 7', range(20, 30), []),
        ("hour in [1, 2]", [], []),
        ('contains(date, "-03") and id != 40', range(41, 60), range(40, 60)),
        ('not (date > "2026-01-01" or id < 15)', range(15, 20), range(20)),
        ("hour == 3 and id > 0", [], []),
        (
            '(date == "2026-01-01" and id == 3) or (date == "2026-01-03" and id == 44)',
            [3, 44],
            [*range(20), *range(40, 60)],
        ),
        ('date == "2026-01-01" or id == 59', [*range(20), 59], range(60)),
        ("id < hour", range(7), range(60)),
    ],
)
def test_a_filter_reads_only_partitions_that_may_pass(clicks, reads, expression, expected, read):
    view = shardserve.open(clicks).where(expression)
    assert len(view) == len(expected)
    assert sorted(reads) == list(read)
    assert not expected or ids(view) == list(expected)


def test_keys_choose_as_stored_features_would(clicks, tmp_path, reads):
    records = [
        {"id": i, "date": DAYS[i // 20].encode(), "hour": (7, 10)[i // 10 % 2]} for i in range(60)
    ]
    tree, flat = shardserve.open(clicks), shardserve.open(write_shard(tmp_path / "flat", records))
    for make in [
        lambda ds: ds.split({"a": 0.5, "b": 0.5}, by="date", seed=3)["a"],
        lambda ds: ds.split({"a": 0.5, "b": 0.5}, by="hour", seed=1)["b"],
        lambda ds: ds.sample(0.2, among="hour == 7"),
        lambda ds: ds.split({"a": 0.5, "b": 0.5})["a"].where("hour == 7"),
        lambda ds: ds[::-3].rename({"hour": "h"}).where("h == 10").where('date < "2026-01-03"'),
        lambda ds: ss.mix([(ds[:30], 1), (ds[30:], 2)])[:40].where("hour == 7"),
    ]:
        reads.clear()
        assert (len(make(tree)), reads) == (len(make(flat)), reads)
        reads.clear()
        len(make(shardserve.open(clicks)))
        assert not reads
        assert not len(make(flat)) or ids(make(tree)) == ids(make(flat))


def test_escapes_nulls_and_uneven_depth(tmp_path):
    names = ["a%3Ab=a%2Fy%20z/n=-1/p", "a%3Ab=é/n=02/p", f"a%3Ab=ü/n={NULL}/p", "a%3Ab=ÿ/p"]
    ds = shardserve.open(lay_out(tmp_path / "d", *names))
    assert column(ds, "a:b", ss.Text()) == ["a/y z", "é", "ü", "ÿ"]
    assert column(ds, "n") == [[-1], [2], [], []]
    assert column(ds, "n", ss.Fixed(default=9)) == [-1, 2, 9, 9]
    assert (ids(ds.where("not has(n)")), ids(ds.where("n != 2"))) == ([2, 3], [0])
    with pytest.raises(ss.DataError, match="/p: the key 'n' is null, and has no default"):
        column(ds, "n", ss.Fixed())


@pytest.mark.parametrize("other", ["x", "1.5", "", str(2**63), "٣"])
def test_one_value_that_is_no_integer_makes_a_key_text(tmp_path, other):
    ds = shardserve.open(lay_out(tmp_path / "d", "n=07/p", f"n={other}/p"))
    assert sorted(column(ds, "n")) == sorted([b"07", other.encode()])


@pytest.mark.parametrize(
    "expected",
    [
        {"d.eval": ["eval/n=1/p"], "d.train": ["train/n=1/p", "train/n=2/p"]},
        {"d.test": ["n=1/test-00000-of-00001"], "d.train": ["n=1/train-0", "n=2/train-0"]},
        {"d.Split-eval": ["n=1/Split-eval/p"], "d.Split-train": ["n=1/Split-train/p"]},
        {"d.a": ["n=1/a-00000-of-00001", "n=2/a-00000-of-00001"], "d.b": ["n=1/b-00000-of-00001"]},
        {"d": ["n=1/out-10h-00000-of-00001", "n=1/out-11h-00000-of-00001", "n=2/run7/p"]},
        {"d": ["n=1/p", "n=2/p"], "d.holdout": ["n=3/holdout-0"]},
        {"d.x": ["x/n=2/p", "x/n=10/p"], "d.y": ["y/n=1/p"]},
    ],
)
def test_splits_and_sets_in_partitions_stay_apart(tmp_path, expected):
    root = lay_out(tmp_path / "d", *(name for names in expected.values() for name in names))
    assert trees(root) == expected
    if len(expected) > 1:
        with pytest.raises(ss.RequestError, match=f"several datasets: {', '.join(expected)}\\. "):
            shardserve.open(root)


def test_a_tree_of_splits_warns_that_it_joins_them(tmp_path):
    root = lay_out(tmp_path / "d", "split=test/p", "split=train/p")
    with pytest.warns(UserWarning, match="joins the splits test and train.*split=train"):
        assert ids(shardserve.open(root).where('split == "train"')) == [1]
    assert ids(shardserve.open(root, "split=train")) == [1]


def test_a_partition_that_was_written_twice_is_warned_of_and_renames_nothing(tmp_path):
    again = [f"n=2/part-0000{n}-of-00002" for n in range(2)]
    root = lay_out(tmp_path / "d", "n=1/part-00000-of-00001", "n=2/part-00000-of-00001", *again)
    with pytest.warns(UserWarning, match="several -of-N sets of one name in n=2"):
        assert len(shardserve.open(root, "d")) == 4


def test_a_token_pattern_that_misses_the_leaves_is_warned_of(clicks, tmp_path, capsys):
    config = write_file(tmp_path / "c.toml", b'[[tokens]]\ntoken = "t"\ndatasets = ["*s"]\n')
    say_skipped(Catalog(load_settings(paths=[str(clicks)], config=config)))
    assert "matches clicks but not all its leaves" in capsys.readouterr().err


def test_a_tree_takes_no_name_that_meant_other_records(tmp_path):
    root = lay_out(tmp_path / "d", "part-0", "split=test/part-0")
    assert trees(root) == {"d.partitions": ["split=test/part-0"]}
    assert ids(shardserve.open(root, "d")) == [0]
    root = lay_out(tmp_path / "e", "old/train-0", "train/n=1/p", "train/n=2/p")
    assert ids(shardserve.open(root, "train")) == [0]
    assert ids(shardserve.open(root, "e.train")) == [1, 2]


def test_a_token_reaches_a_tree_by_its_name_or_by_all_its_leaves(clicks):
    tree = discover([str(clicks)]).datasets[0]
    assert all(tree.is_in_scope([pattern]) for pattern in ("clicks", "clicks*", "clicks.*"))
    assert not any(tree.is_in_scope([pattern]) for pattern in ("clicks.date=*1.*", "*s"))


def test_a_stored_feature_keeps_its_name(tmp_path):
    write_shard(tmp_path / "d/n=1/p", [{"id": 0}])
    write_shard(tmp_path / "d/n=2/p", [{"id": 1, "n": 5}])
    with pytest.warns(UserWarning, match="the folders' key is 'partition/n'"):
        ds = shardserve.open(tmp_path / "d")
    assert (column(ds, "n"), ids(ds.where("partition/n == 1"))) == ([[], [5]], [0])


def test_renames_and_mixes_leave_keys_out_by_default(clicks, tmp_path):
    ds, flat = shardserve.open(clicks), shardserve.open(write_shard(tmp_path / "f", numbered(3)))
    assert list(next(iter(ss.mix([(ds, 1), (flat, 1)]).batches(4)))) == ["id"]
    assert column(ds.rename({"id": "date"}), "date") == list(range(60))
    assert list(next(iter(ds.rename({"date": "day"}).batches(4)))) == ["id"]


@pytest.mark.parametrize("steps", [3, 40_000])
def test_windows_carry_their_records_keys(tmp_path, steps):
    for n in (1, 2):
        write_shard(tmp_path / f"d/n={n}/p", [example({"x": [n + 0.5] * steps})])
    ds = shardserve.open(tmp_path / "d")
    windows = ds.windows({"x": (0, 2)})
    batch = next(iter(windows.batches(6, ["n", "x"], seed=1)))
    assert np.array_equal(batch["n"] + 0.5, batch["x"][:, 0])
    assert len(windows.where("n == 2")) == steps
    with pytest.raises(ss.RequestError, match="partition key"):
        len(ds.windows({"n": (0, 1)}))


def test_records_that_are_not_examples_have_keys(tmp_path):
    for n in (1, 2):
        write_shard(tmp_path / f"d/n={n}/p.tfrecord", [b"\xff%d" % n])
    assert column(shardserve.open(tmp_path / "d").where("n == 2"), "record") == [b"\xff2"]
    shown = run_here("head", f"d={tmp_path}/d", "--json", check=True).stdout
    assert '"n":[1]' in "".join(shown.split())


@pytest.mark.parametrize("prefix", ["", "named="])
def test_the_same_bytes_under_other_keys_are_other_data(tmp_path, prefix):
    root = lay_out(tmp_path / "d", "n=1/p", "n=2/p", each=2000)
    expression = "n <= 2 and id > 5"
    stream = shardserve.open(f"{prefix}{root}").where(expression).batches(8)
    next(stream)
    state = stream.state_dict()
    stream.close()
    (root / "n=2").rename(root / "n=3")
    view = shardserve.open(f"{prefix}{root}").where(expression)
    assert ids(view) == list(range(6, 2000))
    with pytest.raises(ss.ShardserveError, match=r"fingerprint|the key n has values|other data"):
        view.batches(8).load_state_dict(state)


def test_released_datasets_keep_their_fingerprints(clicks, tmp_path):
    for number, path in enumerate(sorted(clicks.glob("*/*/part*"))):
        write_file(tmp_path / f"flat/{number}", path.read_bytes())
    named, flat = shardserve.open(f"c={clicks}"), shardserve.open(tmp_path / "flat")
    assert named.fingerprint == flat.fingerprint != shardserve.open(clicks).fingerprint
    assert ids(named.where("hour == 7 and id < 25")) == [*range(10), *range(20, 25)]
    root = lay_out(tmp_path / "one", "n=1/p")
    assert shardserve.open(root).fingerprint == shardserve.open(root, "one.n=1").fingerprint


def test_partitions_given_one_by_one_keep_their_keys(clicks):
    (found,) = discover([f"two={clicks}/date={day}" for day in DAYS[:2]]).datasets
    assert found.shards[-1].partition == (("date", b"2026-01-02"), ("hour", b"10"))
    assert column(shardserve.open(clicks / "date=*-0[23]"), "hour")[::10] == [7, 10, 7, 10]


def test_each_shard_is_indexed_once(clicks, monkeypatch):
    runs, run = [], indexer.Indexer.run
    monkeypatch.setattr(
        indexer.Indexer, "run", lambda self, force: runs.append(self.file.label) or run(self, force)
    )
    counted = json.loads(run_here("count", clicks, "--json", check=True).stdout)
    assert len(runs) == len(set(runs)) == 6
    assert (counted["total"], counted["datasets"][0]) == (60, {"name": "clicks", "records": 60})


@pytest.fixture
def days(tmp_path):
    return lay_out(tmp_path / "days", *(f"day={day}/p.tfrecord" for day in range(12)), each=2)


@pytest.mark.parametrize("command", ["ls", "schema", "head", "stats"])
def test_a_large_tree_stands_for_its_leaves_but_in_json(days, command):
    assert "days.day=" not in run_here(command, days, check=True).stdout
    listed = json.loads(run_here(command, days, "--json", check=True).stdout)["datasets"]
    assert [d["name"] for d in listed] == ["days", *(f"days.day={day}" for day in range(12))]


def test_a_large_tree_lists_its_unfit_leaves(days):
    path = days / "day=7/p.tfrecord"
    path.write_bytes(path.read_bytes()[:-2])
    done = run_here("ls", days)
    assert [line.split()[0] for line in done.stdout.splitlines()[1:]] == ["days", "days.day=7"]
    assert "days has 12 partitions" in done.stderr and "'days.day=7' is damaged" in done.stderr


def test_the_lines_of_count_add_up(days):
    done = run_here("count", days, check=True)
    assert done.stdout == "".join(f"2\tdays.day={day}\n" for day in range(12))
    assert "days: 24 records in 12 partitions" in done.stderr


@pytest.mark.parametrize("flags", [("--where", "hour == 10"), ("--features", "id,hour")])
def test_head_takes_keys(clicks, flags):
    (shown,) = json.loads(run_here("head", clicks, *flags, "--json", check=True).stdout)["datasets"]
    assert shown["records"][0]["features"]["hour"] == [10 if "--where" in flags else 7]


def test_a_reload_takes_up_a_day_with_a_new_feature(clicks):
    with Catalog(load_settings(paths=[str(clicks)])) as catalog:
        catalog.wait()
        write_shard(clicks / "date=2026-01-04/hour=00/part-00000", [{"id": 60, "new": 1}])
        assert sorted(catalog.reload()) == ["clicks", "clicks.date=2026-01-04.hour=00"]
        tree = catalog.snapshot("clicks")
        assert (tree.records, tree.schema["new"].optional) == (61, True)
        assert tree.partition_keys.value("hour", 60) == [0]
        assert "new" not in catalog.snapshot(f"clicks.date={DAYS[0]}.hour=07").schema


def test_an_empty_partition_counts_for_nothing(clicks):
    before = shardserve.open(clicks).fingerprint
    write_file(clicks / "date=0/hour=none/part-00000", b"")
    ds = shardserve.open(clicks)
    assert (ds.fingerprint, len(ds.where("hour == 7"))) == (before, 30)


def test_a_damaged_partition_is_never_left_out_in_silence(clicks):
    path = clicks / f"date={DAYS[1]}/hour=07/part-00000"
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(ss.DataError, match=f"date={DAYS[1]}/hour=07/part-00000"):
        ids(shardserve.open(clicks))
    assert len(ids(shardserve.open(clicks, f"date={DAYS[0]}.hour=07"))) == 10
    assert len(shardserve.open(clicks, on_damage="skip").where("hour == 7")) == 29


@pytest.mark.parametrize("content", [None, b"PAR1" + bytes(100) + b"PAR1"])
def test_a_bad_partition_that_a_filter_excludes_is_named_with_the_ways_round(tmp_path, content):
    root = lay_out(tmp_path / "d", *(f"day={day}/p.tfrecord" for day in range(3)), each=2)
    path = root / "day=1/p.tfrecord"
    path.write_bytes(content or path.read_bytes()[:-2])
    ways = "day=1/p.tfrecord.*--on-damage skip.*whatever the filter.*datasets of their own.*glob"
    with pytest.raises(ss.DataError, match=ways):
        ids(shardserve.open(root).where("day == 2"))
    assert ids(shardserve.open(root, on_damage="skip").where("day == 2")) == [4, 5]
    assert ids(shardserve.open(root, "day=2")) == [4, 5]
    assert column(shardserve.open(root / "day=[02]"), "day") == [0, 0, 2, 2]


def test_a_partition_that_cannot_be_listed_fails_its_tree(clicks, monkeypatch):
    scandir = os.scandir

    def refusing(path):
        if str(path).endswith(DAYS[1]):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(ss.ShardserveError, match=f"{DAYS[1]}.*Permission denied"):
        shardserve.open(clicks)
    assert "Error: clicks: " in run_here("ls", clicks).stderr


def test_a_sample_reads_only_partitions_that_may_be_among_it(clicks, reads):
    view = shardserve.open(clicks).sample(0, among=f'date == "{DAYS[1]}" and id < 35')
    assert (len(view), sorted(reads)) == (45, list(range(20, 40)))


def test_export_writes_the_keys_that_are_named(clicks, tmp_path):
    def export(out, *flags):
        where = ("--where", f'date == "{DAYS[1]}"', "--out", tmp_path / out)
        return run_here("export", clicks, *where, *flags, check=True).stderr

    assert "Left out the partition keys date, hour" in export("plain")
    assert list(shardserve.open(tmp_path / "plain").schema) == ["id"]
    export("keys", "--features", "date,hour")
    ds = shardserve.open(tmp_path / "keys")
    assert list(ds.specs()) == ["date", "hour"]
    assert (column(ds, "hour")[9:11], set(column(ds, "date"))) == ([7, 10], {DAYS[1].encode()})
    export("lines", "--features", "id,date", "--format", "jsonl")
    (lines,) = (tmp_path / "lines").glob("*.jsonl")
    assert json.loads(lines.read_text().splitlines()[0]) == {"id": 20, "date": DAYS[1]}


@pytest.mark.slow
def test_a_server_with_workers_serves_keys(clicks):
    with Server(clicks, "--workers", 2) as server:
        base = "/v1/datasets/clicks"
        schema = server.http.get(f"{base}/schema").json()
        # Released clients read whatever is in `features` by default.
        assert list(schema["features"]) == list(schema["specs"]) == ["id"]
        assert list(schema["partition_keys"]) == ["date", "hour"]
        page = server.http.get(f"{base}/records", params={"where": "hour == 10", "search": "-02"})
        assert page.json()["records"][0]["features"] == {
            "id": [30],
            "date": [DAYS[1]],
            "hour": [10],
        }
        value = server.http.get(f"{base}/records/30/value", params={"feature": "date"})
        assert value.text == DAYS[1]
        view = ss.Client(server.url).dataset("clicks").where("hour == 10")
        assert column(view, "date", ss.Text())[::10] == DAYS
        assert list(next(iter(view.batches(4)))) == ["id"]
    stats = run_here("stats", f"c={clicks}", "--json", check=True)
    assert '"hour"' in stats.stdout
