"""Duplicates, shared records and drift."""

import json
import random
import struct
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from test_statistics import opened, statistics_of

from shardserve import native
from shardserve.formats import tally
from shardserve.inspect.statistics import compute, hashes
from shardserve.pipeline import scan
from support import Server, entry, example, feature, field, run_here, varint, write_shard


@pytest.fixture
def compare(tmp_path):
    """The statistics of train and of eval."""

    def make(train, eval):
        write_shard(tmp_path / "d/train.tfrecord", train)
        write_shard(tmp_path / "d/eval.tfrecord", eval)
        found = statistics_of(tmp_path / "d", cache_dir=tmp_path / "cache")
        return found["d.train"], found["d.eval"]

    return make


def drifts(stats):
    return {w.feature: w.message for w in stats.warnings if w.code == "drift"}


def rows(**columns):
    plain = ([v.item() if isinstance(v, np.generic) else v for v in c] for c in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*plain, strict=True)]


def respelled(record, dice):
    """The same values, with the keys in any order, and numbers packed or not."""
    entries = []
    for name, values in dice.sample(sorted(record.items()), len(record)):
        stored = feature(values)
        if not isinstance(values[0], bytes) and dice.random() < 0.5:
            if isinstance(values[0], int):
                stored = field(3, b"".join(b"\x08" + varint(value) for value in values))
            else:
                stored = field(2, b"".join(b"\x0d" + struct.pack("<f", v) for v in values))
        entries.append(entry(name, stored))
    return field(1, b"".join(entries))


@pytest.mark.parametrize("chunk", [3, 1000])
def test_records_are_equal_if_their_values_are(compare, monkeypatch, parser, chunk):
    monkeypatch.setattr(scan, "_MAX_CHUNK_RECORDS", chunk)
    dice, long = random.Random(0), b"x" * 200
    choices = {
        "a": [[0], [1], [0, 1], [1, 0], [0, 0], [-1], [1.0]],
        "b": [[0], [1]],
        "f": [[0.5], [0.5, 2.0], [2.0, 0.5]],
        "s": [[b""], [b"\0"], [b"a", b"b"], [b"ab"], [b"12345678"], [b"12345678\0"]],
    }
    choices["s"] += [[long + b"1"], [long + b"2"]]

    def draw(count):
        return [
            {name: dice.choice(among) for name, among in choices.items() if dice.random() < 0.8}
            for _ in range(count)
        ]

    train, eval = draw(300), draw(100)
    stats, other = compare(*([respelled(r, dice) for r in split] for split in (train, eval)))
    mine, theirs = list(map(repr, train)), list(map(repr, eval))
    assert stats.duplicates == 300 - len(set(mine)) > 0
    assert stats.shared == {"d.eval": sum(record in theirs for record in mine)}
    assert other.shared == {"d.train": sum(record in mine for record in theirs)}


def test_steps_and_other_types_tell_records_apart(compare):
    steps = [[[1, 2], [3]], [[1], [2, 3]], [[1, 2, 3]], [[3], [1, 2]], [[1], [2.0]], [[1], [3.0]]]
    train = [example({"x": 1}, {"f": s}) for s in steps] + [example({"x": 0.5}, {"f": [[1]]})]
    eval = [example({"x": x}, {"f": [[1]]}) for x in (0.5, 1.5, 2.5)]
    stats, other = compare(train, eval)
    assert (stats.features["x"].type, other.features["x"].type) == ("int64", "float32")
    assert (stats.duplicates, stats.shared, other.shared) == (0, {"d.eval": 1}, {"d.train": 1})


def test_no_overlap_is_claimed_only_when_every_record_was_checked(compare, monkeypatch):
    train, eval = rows(n=range(2000)), rows(n=range(2000, 2100))
    stats, _ = compare(train, eval)
    assert stats.comparisons["d.eval"].summary == "Shares no records with 'd.eval'."
    monkeypatch.setattr(hashes, "_MAX_RECORDS", 500)
    _, other = compare(train[1:], eval)
    assert other.approximate == ["shared"]
    assert other.comparisons["d.train"].summary.startswith("Of 1 record in 4 that was checked")
    _, other = compare(train[1:], train[:400])
    assert other.shared["d.train"] == pytest.approx(400, 0.25)


def honest(rng, start, count):
    """Features of one distribution, and ids of many kinds."""
    numbers = range(start, start + count)
    return rows(
        normal=rng.normal(size=count),
        heavy=rng.standard_cauchy(count),
        tips=rng.exponential(size=count) * (rng.random(count) < 0.1),
        label=rng.integers(10, size=count),
        word=[b"w%d" % n for n in rng.zipf(1.3, count)],
        country=[b"c%d" % n for n in rng.integers(40, size=count)],
        # One record's values are alike, and a few records hold most of them.
        signal=[np.full(int(rng.lognormal(2, 1.5)) + 1, rng.normal()) for _ in numbers],
        number=numbers,
        odd=[3 * n + int(rng.integers(3)) for n in numbers],
        name=[b"img_%d.jpg" % n for n in numbers],
        userId=[n // 20 for n in numbers],
        speaker_id=[b"s%d" % (n // 50) for n in numbers],
    )


@pytest.mark.parametrize("sizes", [(5, 3), (30, 30), (100, 10), (600, 150)])
def test_two_samples_of_one_distribution_do_not_drift(compare, sizes):
    for seed in range(3):
        rng = np.random.default_rng([seed, *sizes])
        stats, other = compare(honest(rng, 0, sizes[0]), honest(rng, *sizes))
        assert drifts(stats) == drifts(other) == {}


@pytest.mark.parametrize("room", [256, 1 << 18], ids=["sketched", "exact"])
def test_drift_is_named(compare, monkeypatch, room):
    monkeypatch.setattr(compute, "_MAX_ROOM", room)
    rng = np.random.default_rng(0)

    def split(count, is_eval):
        scale, case = (1000, bytes.upper) if is_eval else (1, bytes.lower)
        records = rows(
            centred=rng.normal(size=count) * scale,
            tips=rng.uniform(1, 1.01, count) * (rng.random(count) < 0.1) * scale,
            cents=np.arange(1, count + 1) * scale,
            shifted=rng.normal(size=count) + is_eval,
            class_id=(rng.random(count) < (0.6 if is_eval else 0.1)).astype(int),
            kind=[case(b"k%d" % n) for n in rng.integers(30, size=count)],
            pay=[b"cash" if x < (0.8 if is_eval else 0.2) else b"card" for x in rng.random(count)],
            tokens=[[1, 2] * (9 if is_eval else 2)] * count,
            same=rng.normal(size=count),
        )
        return records if is_eval else [{**record, "target": 1.0} for record in records]

    stats, other = map(drifts, compare(split(800, False), split(400, True)))
    assert stats.keys() == other.keys() == split(1, False)[0].keys() - {"same"}
    assert stats["tips"] == "'tips' drifts: its values are about 1,000 times larger in 'd.eval'."
    assert "times smaller in 'd.train'" in other["centred"]
    assert "100% of its values in 'd.eval' never occur here" in stats["kind"]
    assert "100% of its lengths are at most 4 here, and 0% in 'd.eval'" in stats["tokens"]
    assert "100% of records have it here, and 0% in 'd.eval'" in stats["target"]


def test_a_change_of_unit_shows_in_a_small_split(compare):
    rng = np.random.default_rng(0)
    stats, _ = compare(rows(x=rng.normal(size=100)), rows(x=1000 * rng.normal(size=10)))
    assert "times larger in 'd.eval'" in drifts(stats)["x"]


def test_overlaid_histograms_are_numpys(compare):
    rng = np.random.default_rng(0)
    train = {"x": np.float32(rng.normal(size=90)), "n": rng.integers(-5, 9, 90), "c": [0.0] * 90}
    eval = {"x": np.float32(rng.normal(7, 9, 40)), "n": 2**60 + np.arange(40), "c": [0.3] * 40}
    stats, _ = compare(rows(**train), rows(**eval))
    for name, found in stats.comparisons["d.eval"].features.items():
        overlay = found.histograms["numbers"]
        edges = np.array(overlay.edges, int if name == "n" else float)
        assert 8 < len(edges) <= 33
        for counts, values in (overlay.counts, train[name]), (overlay.sibling_counts, eval[name]):
            assert counts == np.diff(np.searchsorted(np.sort(values), edges)).tolist()
            assert sum(counts) == len(values)


def test_an_empty_sibling(compare):
    stats, other = compare(rows(x=[1, 2]), [])
    assert (stats.shared, other.shared, drifts(stats)) == ({"d.eval": 0}, {"d.train": 0}, {})


@pytest.mark.slow
def test_over_http_and_in_the_terminal(tmp_path):
    write_shard(tmp_path / "d/train.tfrecord", rows(fare=np.linspace(1, 2, 100)))
    write_shard(tmp_path / "d/eval.tfrecord", rows(fare=np.linspace(1000, 2000, 50)))
    with Server(tmp_path / "d") as server:
        url = "/v1/datasets/d.train/stats?wait=60"
        alone, whole = (server.http.get(url + more).json() for more in ("&compare=false", ""))
    assert (alone["shared"], alone["comparisons"], alone["warnings"]) == ({}, {}, [])
    assert alone["siblings"] == {"d.eval": (tmp_path / "d/eval.tfrecord").stat().st_size}
    assert [(w["code"], w["sibling"]) for w in whole["warnings"]] == [("drift", "d.eval")]
    printed = run_here("stats", tmp_path / "d").stdout
    assert "Shares no records with 'd.eval'.\nWarning: 'fare' drifts" in printed
    documents = json.loads(run_here("stats", tmp_path / "d", "--json").stdout)["datasets"]
    assert documents[1]["comparisons"] == whole["comparisons"]


def test_a_folders_key_hides_no_copy(tmp_path):
    for day in (1, 2):
        write_shard(tmp_path / f"d/day={day}/part-0.tfrecord", [{"x": 0}, {"x": day}])
    stats = statistics_of(tmp_path / "d")["d"]
    assert (stats.features["day"].distinct, stats.duplicates) == (2, 1)


@pytest.mark.slow
def test_parts_for_a_cluster_keep_the_types_of_keys(tmp_path, monkeypatch):
    cluster = pytest.importorskip("shardserve.cluster.statistics")
    monkeypatch.setattr(scan, "_MAX_CHUNK_RECORDS", 2)
    for key in ("1", "a", "__HIVE_DEFAULT_PARTITION__"):
        write_shard(tmp_path / f"d/k={key}/part-0.tfrecord", [{"x": 1}, {"x": 2}])
    with opened(tmp_path / "d") as (catalog, _):
        summarizers = None, partial(cluster.summarize_chunks, SimpleNamespace(map=map))
        whole, parts = (
            compute.compute_profile(catalog.snapshot("d"), lambda share: None, summarizer)
            for summarizer in summarizers
        )
    assert parts.serialize() == whole.serialize()


def test_keys_beyond_the_schema_count_too(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "enabled", False)
    monkeypatch.setattr(tally, "MAX_KEYS", 5)
    many = {f"k{n}": 1 for n in range(5)}
    records = [many, {"y": 1, "z": 1}, {"y": 1, "z": 2}, {"z": 2, "y": 1}]
    stats = statistics_of(write_shard(tmp_path / "a.tfrecord", records))["a"]
    assert "z" not in stats.features
    assert stats.duplicates == 1
