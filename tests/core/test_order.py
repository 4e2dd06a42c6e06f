import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import shardserve_client as ss
from shardserve.pipeline.permutation import permute
from support import ids, numbered


def order(size, seed=0, epoch=0):
    return permute(np.arange(size), size, seed, epoch)


def test_the_order_never_changes(parser, dataset_of):
    """Saved states and published results depend on these. Never update them."""
    assert order(10).tolist() == [4, 3, 7, 0, 6, 1, 5, 2, 8, 9]
    assert order(10, seed=1).tolist() == [1, 4, 3, 8, 2, 6, 0, 7, 5, 9]
    assert order(10, epoch=1).tolist() == [3, 4, 2, 8, 6, 7, 9, 0, 1, 5]
    assert order(257, seed=-5, epoch=3)[:6].tolist() == [1, 197, 12, 63, 145, 72]
    assert permute(np.array([0, 1, 10**12 - 1]), 10**12, 2**64 - 1, 7).tolist() == [
        964625721147,
        745437560902,
        230328509234,
    ]
    assert ids(dataset_of(numbered(10)), shuffle=True, batch_size=3) == order(10).tolist()


@pytest.mark.parametrize("size", [1, 2, 3, 255, 256, 257, 1025, 70_001])
def test_it_is_a_permutation_and_the_same_on_both_paths(size, monkeypatch):
    native = order(size, seed=size)
    assert np.array_equal(np.sort(native), np.arange(size))
    monkeypatch.setattr("shardserve.native.enabled", False)
    assert np.array_equal(order(size, seed=size), native)


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_tiny_dataset_is_as_likely(size):
    seen = Counter(tuple(order(size, seed).tolist()) for seed in range(6000))
    counts = [seen[permutation] for permutation in itertools.permutations(range(size))]
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("size", [17, 256, 257, 2**16 + 1])
def test_places_and_neighbours_are_uniform(size):
    pairs = np.array([permute(np.array([0, 1]), size, 0, epoch) for epoch in range(12_000)])
    bins = min(size, 257)
    widths = np.bincount(np.arange(size) * bins // size)
    firsts = np.bincount(pairs[:, 0] * bins // size, minlength=bins)
    assert stats.chisquare(firsts, widths / size * len(pairs)).pvalue > 1e-3
    gaps = (pairs[:, 1] - pairs[:, 0]) % size - 1
    assert (
        stats.chisquare(np.bincount(gaps % min(size - 1, 15 if size == 256 else 256))).pvalue > 1e-3
    )


def test_sorted_classes_are_mixed_from_the_first_batch():
    labels = order(100_000) // 10_000
    table = [np.bincount(batch, minlength=10) for batch in labels.reshape(-1, 500)]
    assert 1e-3 < stats.chi2_contingency(table).pvalue < 1 - 1e-3


def test_a_seeds_second_epoch_is_not_anothers_first():
    assert len({order(50, seed, epoch).tobytes() for seed in range(9) for epoch in range(9)}) == 81


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("short", [[[0, 1, 2], [9]], [[3, 4, 5], [10]], [[6, 7, 8], [-1]]]),
        ("pad", [[[0, 1, 2], [9, -1, -1]], [[3, 4, 5], [10, -1, -1]], [[6, 7, 8], [-1, -1, -1]]]),
        ("drop", [[[0, 1, 2]], [[3, 4, 5]], [[6, 7, 8]]]),
        ("wrap", [[[0, 1, 2], [9, 10, 0]], [[3, 4, 5], [1, 2, 3]], [[6, 7, 8], [4, 5, 6]]]),
    ],
)
def test_the_last_step(dataset_of, last, expected):
    dataset = dataset_of(numbered(11))
    for rank, steps in enumerate(expected):
        stream = dataset.batches(3, shuffle=False, rank=rank, world_size=3, last=last)
        assert len(stream) == len(steps)
        batches = list(stream)
        assert [batch.indices.tolist() for batch in batches] == steps
        for batch in batches:
            assert np.array_equal(batch.mask, batch.indices >= 0)
            assert np.array_equal(batch["id"][batch.mask], batch.indices[batch.mask])
            assert set(batch["id"][~batch.mask]) <= {9, 10}


def test_ranks_deal_out_each_epoch_in_order(dataset_of):
    datasets = {size: dataset_of(numbered(size)) for size in (1, 7, 24, 25)}

    @settings(max_examples=60)
    @given(
        st.sampled_from(list(datasets)),
        st.integers(1, 9),
        st.integers(1, 4),
        st.sampled_from(["short", "pad", "wrap"]),
        st.integers(0, 2),
    )
    def check(size, batch_size, world_size, last, epoch):
        options = {"seed": 4, "epoch": epoch, "epochs": 2, "world_size": world_size, "last": last}
        streams = [datasets[size].batches(batch_size, rank=r, **options) for r in range(world_size)]
        steps = list(zip(*streams, strict=True))
        assert len(steps) == len(streams[0])
        assert all(batch.state == step[0].state for step in steps for batch in step)
        seen = [n for step in steps for batch in step for n in batch["id"][batch.mask].tolist()]
        expected = np.concatenate([order(size, 4, epoch + e) for e in range(40)]).tolist()
        count = len(steps) * batch_size * world_size if last == "wrap" else 2 * size
        assert seen == expected[:count]

    check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1, not 0"),
        ({"batch_size": 2.5}, "not 2.5"),
        ({"rank": 2, "world_size": 2}, "rank must be a whole number from 0 to 1, not 2"),
        ({"epochs": 0}, "epochs"),
        ({"seed": "a"}, "seed"),
        ({"last": "keep"}, "'short', 'pad', 'drop', 'wrap', not 'keep'"),
        ({"shuffle": "yes"}, "shuffle"),
        ({"batch_size": 6, "last": "drop"}, "no steps: one takes 6 records, and the dataset has 5"),
    ],
)
def test_bad_arguments_are_refused_at_once(dataset_of, options, message):
    with pytest.raises(ss.RequestError, match=message):
        dataset_of(numbered(5)).batches(**{"batch_size": 2, **options})


def test_a_distributed_launch_must_name_its_rank(dataset_of, monkeypatch):
    dataset = dataset_of(numbered(4))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ss.RequestError, match="WORLD_SIZE is 2 but no rank"):
        dataset.batches(2)
    assert ids(dataset, rank=0) == [0, 1, 2, 3]
