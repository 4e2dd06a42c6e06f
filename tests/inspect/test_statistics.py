"""Statistics, against NumPy over values that TensorFlow's protos parsed."""

import contextlib
from collections import Counter, defaultdict

import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import given
from hypothesis import strategies as st
from inspect_data import EMPTY_INTS, encoded

from shardserve.catalog.catalog import Catalog
from shardserve.inspect.statistics import compute, hashes, store
from shardserve.inspect.statistics.distributions import NumberSummary
from shardserve.inspect.statistics.sketches import Counts
from shardserve.pipeline import scan
from shardserve.pipeline.views.tables import StoredTable
from shardserve.settings import load_settings
from shardserve_client.errors import DataError
from support import CORPUS, entry, example, field, needs_corpus, write_shard


@contextlib.contextmanager
def opened(path, **settings):
    with Catalog(load_settings(paths=[str(path)], **settings)) as catalog:
        catalog.wait()
        statistics = store.StatisticsStore(catalog)
        yield catalog, lambda snapshot: statistics.compute(statistics.request(snapshot))


def statistics_of(path, **settings):
    with opened(path, **settings) as (catalog, obtain):
        return {name: obtain(catalog.snapshot(name)) for name in catalog.entries}


@pytest.fixture
def stats_of(tmp_path, monkeypatch):
    """Reads in short runs, so that every figure has to be joined from several."""
    monkeypatch.setattr(scan, "_MAX_CHUNK_RECORDS", 7)

    def make(records):
        shard = write_shard(tmp_path / "data.tfrecord", records)
        (stats,) = statistics_of(shard, cache_dir=tmp_path / "cache").values()
        return stats

    return make


def assert_describes(found, values, is_exact=True):
    if not len(values):
        assert found is None
        return
    number, wide = int if values.dtype.kind == "i" else float, values.astype(np.float64)
    assert (number(found.min), number(found.max)) == (values.min(), values.max())
    slack = 1e-12 * np.abs(wide).max()
    assert (found.mean, found.std) == pytest.approx((wide.mean(), wide.std()), 1e-9, slack)
    shares, quantiles = np.array(list(found.quantiles), float), list(found.quantiles.values())
    if is_exact:
        assert quantiles == pytest.approx(np.quantile(wide, shares), 1e-9, slack)
    else:
        assert (np.quantile(wide, shares - 0.005) <= quantiles).all()
        assert (quantiles <= np.quantile(wide, shares + 0.005)).all()
    edges = [number(edge) for edge in found.histogram.edges]
    exact = np.sort(values).astype(object if number is int else float)
    assert (
        found.histogram.counts
        == np.diff(np.searchsorted(exact, np.array(edges, exact.dtype))).tolist()
    )
    assert sum(found.histogram.counts) == len(values) and len(edges) <= 33


def stored_steps(tf, snapshot):
    """By feature, for each record that has it, the values of each step."""

    def values(feature):
        kind = feature.WhichOneof("kind")
        return list(getattr(feature, kind).value) if kind else []

    found = defaultdict(list)
    for record in map(snapshot.reader.record, range(snapshot.records)):
        if snapshot.schema.kind == "bytes":
            found["record"].append([[record]])
            continue
        message = tf.train.SequenceExample.FromString(record)
        for name, feature in message.context.feature.items():
            found[name] += [[values(feature)]] if feature.WhichOneof("kind") else []
        for name, steps in message.feature_lists.feature_list.items():
            found[name].append([values(step) for step in steps.feature])
    return found


@needs_corpus
@pytest.mark.slow
def test_the_corpus_agrees_with_numpy(tf):
    with opened(CORPUS) as (catalog, obtain):
        assert len(catalog.entries) > 20
        for snapshot in map(catalog.snapshot, catalog.entries):
            stats, stored = obtain(snapshot), stored_steps(tf, snapshot)
            records = set(map(snapshot.reader.record, range(snapshot.records)))
            if snapshot.schema.kind != "bytes":
                parsed = map(tf.train.SequenceExample.FromString, records)
                records = {message.SerializeToString(deterministic=True) for message in parsed}
            assert stats.duplicates == snapshot.records - len(records)
            for name, found in stats.features.items():
                assert_agrees(found, stored[name], snapshot.records, snapshot.schema[name])


def assert_agrees(found, rows, records, feature):
    steps = [step for row in rows for step in row]
    values = [value for step in steps for value in step]
    empty = sum(not (row if feature.feature_list else row[0]) for row in rows)
    assert (found.missing, found.empty, found.values) == (records - len(rows), empty, len(values))
    assert_describes(found.lengths, np.array([len(step) for step in steps]))
    if feature.feature_list:
        assert_describes(found.steps, np.array([len(row) for row in rows]))
    if found.type == "bytes":
        assert_describes(found.sizes, np.array([len(value) for value in values]))
    else:
        numbers = np.array(values, found.type)
        assert found.nan == np.isnan(numbers).sum()
        assert_describes(found.numbers, numbers[np.isfinite(numbers)])
        values = numbers[np.isfinite(numbers)].tolist()
    counts = Counter(values)
    assert (found.approximate, found.distinct) == ([], len(counts))
    assert [top.count for top in found.top] == [count for _, count in counts.most_common(20)]
    if number := {"int64": int, "float32": float}.get(found.type):
        assert all(counts[number(top.value)] == top.count for top in found.top)


floats = st.floats(width=32, allow_nan=False, allow_infinity=False)
integers = st.integers(-(2**63), 2**63 - 1) | st.integers(-40, 40)


@given(st.lists(st.lists(floats), min_size=1) | st.lists(st.lists(integers), min_size=1))
def test_any_numbers_in_any_runs(runs):
    values = [value for run in runs for value in run]
    dtype = np.int64 if values and isinstance(values[0], int) else np.float32
    numbers = NumberSummary(4096)
    for run in runs:
        numbers.add(Counts.of_sorted(np.sort(np.array(run, dtype))))
    assert_describes(numbers.distribution(), np.array(values, dtype))
    assert numbers.distinct() == len(set(values))


def test_estimates_are_marked_and_close(stats_of, monkeypatch):
    monkeypatch.setattr(compute, "_MAX_ROOM", 4096)
    values = np.random.default_rng(0).lognormal(size=(300, 200)).astype(np.float32)
    values[:, :10] = 7
    stats = stats_of([{"x": row, "s": [b"%a" % float(v) for v in row]} for row in values])
    x, s = stats.features["x"], stats.features["s"]
    assert (x.approximate, s.approximate) == (
        ["numbers.quantiles", "distinct", "top"],
        ["distinct", "top"],
    )
    assert_describes(x.numbers, values.ravel(), is_exact=False)
    assert [x.distinct, s.distinct] == pytest.approx([len(np.unique(values))] * 2, rel=0.05)
    assert [(f.top[0].value, f.top[0].count) for f in (x, s)] == [(7.0, 3000), ("7.0", 3000)]


def test_odd_values_are_counted_apart(stats_of, parser):
    odd = [{"x": [np.nan, -np.nan, np.inf, 1.0]}, {"x": [-np.inf, 3.0]}, {"x": b"text"}, {"y": 1}]
    garbage = [field(1, entry("x", value)) for value in (EMPTY_INTS, b"\x12\x09")]
    stats = stats_of([*odd, *garbage, *({"x": 2.0, "y": n} for n in range(9))])
    x = stats.features["x"]
    assert (x.nan, x.positive_infinity, x.negative_infinity) == (2, 1, 1)
    assert (x.missing, x.empty, x.mistyped, x.values, x.distinct) == (2, 1, 1, 15, 3)
    assert_describes(x.numbers, np.float32([1, 3, *[2] * 9]))
    assert [w.code for w in stats.warnings if w.feature == "x"] == ["mixed_types", "not_finite"]


def test_feature_lists_and_images(stats_of):
    png, jpeg = encoded(np.zeros((4, 6), np.uint8)), encoded(np.zeros((9, 8), np.uint8), "JPEG")
    lists = [{"f": [[png], [png, jpeg]]}, {"f": []}, {"g": [1]}, {"f": [[png[:8] + bytes(30)]]}]
    f = stats_of([example({"id": 1}, steps) for steps in lists]).features["f"]
    assert (f.missing, f.empty, f.steps.min, f.steps.max, f.lengths.max) == (1, 1, 0, 2, 2)
    assert (f.images.formats, f.images.unreadable) == ({"png": 3, "jpeg": 1}, 1)
    assert (f.images.width.min, f.images.height.max, f.distinct) == (6, 9, 3)


def test_warnings_name_only_what_is_wrong(stats_of):
    mixed = np.random.default_rng(0).integers(3, size=90).tolist()
    records = [
        {"id": i, "sorted": i // 30, "name": b"%d" % (i // 45), "mixed": mixed[i], "same": 1.0}
        | {"rare": int(i == 89), "blank": None}
        for i in range(90)
    ]
    assert {(w.code, w.feature) for w in stats_of(records).warnings} == {
        ("sorted", "sorted"),
        ("sorted", "name"),
        ("constant", "same"),
        ("no_values", "blank"),
    }


def colliding_records():
    """Two records of one length and checksum, by the birthday bound."""
    rng, seen = np.random.default_rng(0), {}
    head = example({"id": bytes(8)})[:-8]
    for noise in rng.integers(256, size=(1 << 20, 8), dtype=np.uint8):
        record = head + noise.tobytes()
        if (twin := seen.setdefault(crc32c(record), record)) != record:
            return twin, record


def test_duplicates_and_leaks_are_exact(tmp_path):
    one, other = colliding_records()
    a, b, c = ({"id": name} for name in (b"a", b"b", b"c"))
    write_shard(tmp_path / "d/train.tfrecord", [a, b, a, a, one, other, c])
    write_shard(tmp_path / "d/test.tfrecord", [a, one])
    write_shard(tmp_path / "d/val.tfrecord", [other])
    stats = statistics_of(tmp_path / "d")
    assert (stats["d.train"].duplicates, stats["d.train"].shared) == (2, {"d.test": 4, "d.val": 1})
    assert (stats["d.test"].duplicates, stats["d.test"].shared) == (0, {"d.train": 2, "d.val": 0})
    assert [w.code for w in stats["d.train"].warnings] == ["duplicates", "shared", "shared"]


def test_duplicates_of_a_huge_dataset_are_estimated(stats_of, monkeypatch):
    monkeypatch.setattr(hashes, "_MAX_RECORDS", 1000)
    monkeypatch.setattr(scan, "_MAX_CHUNK_RECORDS", 1 << 20)
    stats = stats_of([{"id": i % 3000} for i in range(4000)])
    assert (stats.duplicates, stats.approximate) == (pytest.approx(1000, 0.2), ["duplicates"])


def test_a_large_record_shortens_only_its_own_chunk(tmp_path):
    for shard in range(2):
        records = [{"x": bytes(9 << 20 if i == 500 else 4)} for i in range(1000)]
        write_shard(tmp_path / f"d/{shard}.tfrecord", records)
    with opened(tmp_path / "d") as (catalog, _):
        chunks = scan.Scan(StoredTable(catalog.snapshot("d"))).chunks(2000, np.asarray)
        chunks = [chunk.tolist() for chunk in chunks]
    assert [index for chunk in chunks for index in chunk] == list(range(2000))
    assert [500] in chunks
    assert [1500] in chunks
    assert len(chunks) < 500


def test_the_cache(tmp_path, monkeypatch):
    shard, cache = write_shard(tmp_path / "a.tfrecord", [{"x": 0.1}, {"x": 2.0}]), tmp_path / "c"
    first = statistics_of(shard, cache_dir=cache)
    (saved,) = cache.glob("statistics-v*/*.profile")
    with monkeypatch.context() as patch:
        patch.delattr(store, "compute_profile")
        assert statistics_of(shard, cache_dir=cache) == first
    saved.write_bytes(saved.read_bytes()[:50])
    assert statistics_of(shard, cache_dir=cache) == first
    write_shard(shard, [{"x": 0.1}, {"x": 3.0}])
    assert statistics_of(shard, cache_dir=cache)["a"].features["x"].numbers.max == 3


def test_a_failure_is_reported_and_not_kept(tmp_path):
    shard = write_shard(tmp_path / "a.tfrecord", [{"x": 41}])
    with opened(shard, cache_dir=tmp_path / "cache") as (catalog, obtain):
        write_shard(shard, [{"x": 42}])
        with pytest.raises(DataError, match="has changed"):
            obtain(catalog.snapshot("a"))
        write_shard(shard, [{"x": 41}])
        assert obtain(catalog.snapshot("a")).features["x"].numbers.max == 41
