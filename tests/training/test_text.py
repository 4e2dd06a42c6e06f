"""Bucketing, packing and the block shuffle."""

from itertools import islice

import numpy as np
import pytest
from training_support import ROWS, all_ids, resumed, row

import shardserve
import shardserve_client as ss
from support import entry, example, field, numbered, write_shard

PADDED = {"ids": ss.Padded()}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """Lengths as in the benchmarks' `tokens`."""
    lengths = np.random.default_rng(0).lognormal(5, 0.7, 30_000).clip(1, 1024).astype(int)
    records = (field(1, entry("ids", field(3, field(1, b"\x01" * n)))) for n in lengths)
    return shardserve.open(write_shard(tmp_path_factory.mktemp("tokens") / "t.tfrecord", records))


def fullness(steps):
    """The share that is real, if every rank pads to the longest of its step."""
    real = sum(batch.lengths["ids"].sum() for step in steps for batch in step)
    padded = [
        max(b["ids"].shape[1] for b in step) * sum(len(b.mask) for b in step) for step in steps
    ]
    return real / sum(padded)


def test_buckets_are_mostly_real_and_alike_on_all_ranks(tokens):
    ranks = [tokens.batches(64, PADDED, rank=r, world_size=4, bucket_by="ids") for r in range(4)]
    steps = list(zip(*ranks, strict=True))
    assert fullness(steps) > 0.9
    assert fullness([[batch] for batch in tokens.batches(256, PADDED)]) < 0.3
    widths = [step[0]["ids"].shape[1] for step in steps]
    assert abs(np.corrcoef(widths[:-1], widths[1:])[0, 1]) < 0.3
    loads = [sum(step[rank].lengths["ids"].sum() for step in steps) for rank in range(4)]
    assert max(loads) / min(loads) < 1.01


def test_buckets_tighten_again_after_a_change_of_size(tokens):
    state = list(islice(tokens.batches(32, PADDED, bucket_by="ids"), 5))[-1].state
    batches = list(resumed(tokens.batches(100, PADDED, bucket_by="ids"), state))
    assert fullness([[batch] for batch in batches[25:]]) > 0.9


def test_dropping_a_bucketed_tail_does_not_always_drop_the_longest(local):
    view = local[0].take(110)
    assert (
        len(set(all_ids(view, 25, shuffle=True, bucket_by="tokens", last="drop", epochs=9))) == 110
    )


@pytest.mark.parametrize("length", [1024, 8192])
def test_packed_rows_are_nearly_full(tokens, length):
    used = np.concatenate([batch.lengths["ids"] for batch in tokens.batches(64, pack=length)])
    assert used.mean() / length > 0.99


def test_a_packed_row_can_be_taken_apart(rows):
    features, seen = {"id": None, "tokens": ss.Padded(fill=-1, dtype="int32")}, []
    for batch in rows.batches(32, features, pack=100, last="pad"):
        assert (batch["tokens"].shape, batch["tokens"].dtype) == ((32, 100), np.int32)
        assert not batch.segment_ids["tokens"][~batch.mask].any()
        assert (batch.indices[~batch.mask].values == -1).all()
        for at in np.flatnonzero(batch.mask):
            records = [row(i)["tokens"] for i in batch.indices[at].tolist()]
            rest = 100 - sum(map(len, records))
            assert batch["tokens"][at].tolist() == [t for r in records for t in r] + [-1] * rest
            segments = [n for n, record in enumerate(records, 1) for _ in record]
            assert batch.segment_ids["tokens"][at].tolist() == segments + [0] * rest
            positions = [n for record in records for n in range(len(record))]
            assert batch.positions["tokens"][at].tolist() == positions + [0] * rest
            assert batch["id"][at].tolist() == batch.indices[at].tolist()
            seen += batch["id"][at].tolist()
    assert not batch.mask.all()
    assert sorted(seen) == list(range(ROWS))


def test_several_features_share_their_rows(dataset_of):
    records = [example({"pairs": [i, i] * (i % 5)}, {"steps": [[i]] * (i % 9)}) for i in range(99)]
    features = {"pairs": ss.VarLen(2), "steps": ss.Padded(6, overflow="cut")}
    (batch,) = dataset_of(records).batches(99, features, pack={"pairs": 5, "steps": 12})
    for at, indices in enumerate(batch.indices.tolist()):
        for segment, i in enumerate(indices, 1):
            own = {name: batch[name][at][batch.segment_ids[name][at] == segment] for name in batch}
            assert own["pairs"].tolist() == [[i, i]] * (i % 5)
            assert own["steps"].tolist() == [i] * min(i % 9, 6)
    assert sorted(batch.indices.values) == list(range(99))


def test_a_record_longer_than_a_row_is_cut_only_if_asked(rows):
    with pytest.raises(ss.DataError, match=r"rows\.tfrecord, record \d+.*a packed row holds 30"):
        list(rows.batches(8, ["tokens"], pack=30))
    cut = rows.batches(8, {"tokens": ss.Padded(overflow="cut")}, pack=30)
    expected = sum(min(len(row(i)["tokens"]), 30) for i in range(ROWS))
    assert sum(batch.lengths["tokens"].sum() for batch in cut) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_by": "tokns"}, "Did you mean 'tokens'"),
        ({"pack": {"tokns": 8}}, "Did you mean 'tokens'"),
        ({"pack": 0}, "pack must be"),
        ({"pack": 8, "features": ["id"]}, "nothing to pack"),
        ({"pack": {"x": 8}}, "read it as VarLen"),
        ({"pack": 8, "bucket_by": "tokens"}, "only one"),
        ({"pack": 10_000, "last": "drop"}, "no steps"),
        ({"shuffle": "block"}, "'blocks'"),
    ],
)
def test_bad_options(rows, options, message):
    with pytest.raises(ss.RequestError, match=message):
        next(rows.batches(8, **options))


def test_the_block_shuffle_is_local_and_mixes_sorted_classes(dataset_of):
    dataset = dataset_of(numbered(40_001))
    first, second = np.reshape(
        all_ids(dataset, 5000, shuffle="blocks", block_size=16, epochs=2), (2, -1)
    )
    assert sorted(first) == sorted(second) == list(range(40_001))
    assert (first == second).mean() < 0.01
    runs = 1 + (np.diff(np.sort(first[:4016])) > 1).sum()  # One window.
    assert runs <= 256
    classes = [len(set(batch // 4000)) for batch in first[:39_936].reshape(-1, 256)]
    assert min(classes) >= 10
