import threading
import time
from functools import partial, reduce
from itertools import islice

import numpy as np
import pytest
from training_support import ROWS, our_threads, plain, resumed

import shardserve_client as ss
from support import wait_until


def doubled(batch):
    time.sleep(0.001 * (batch.indices[0] % 4))  # So that calls finish out of turn.
    return {"id": batch["id"] * 2}


def test_map_keeps_the_order_the_mask_and_the_place(rows):
    def open_stream():
        return rows.batches(50, ["id"], last="pad")

    expected = [({"id": (b["id"] * 4).tolist()}, *plain(b)[1:]) for b in open_stream()]
    original = open_stream()
    mapped = original.map(doubled, workers=4).map(doubled)
    assert [plain(batch) for batch in islice(mapped, 6)] == expected[:6]
    assert original.state_dict() == mapped.state_dict() == expected[5][-1]
    rest = resumed(open_stream().map(doubled).map(doubled, 3), mapped.state_dict())
    assert [plain(batch) for batch in rest] == expected[6:]


def test_workers_run_at_once_and_not_far_ahead(local):
    meeting, calls = threading.Barrier(3, timeout=30), []

    def meet(batch):
        calls.append(batch)
        return len(calls) <= 3 and meeting.wait(), batch["id"]

    with local[0].batches(1, shuffle=False).map(meet, workers=3) as stream:
        assert next(stream)[1] == [0]
        assert stream.state_dict()["position"] == 1
    wait_until(lambda: not [name for name in our_threads() if "map" in name])
    assert len(calls) <= 6


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: next(iter([])), RuntimeError),
        (lambda: None, ss.RequestError),
    ],
)
def test_a_failure_comes_in_its_turn_and_skips_nothing(local, function, kind):
    stream = local[0].batches(1, shuffle=False).map(lambda b: function() if b["id"] == 3 else b, 4)
    assert [batch["id"][0] for batch in islice(stream, 3)] == [0, 1, 2]
    for _ in range(2):
        with pytest.raises(kind):
            next(stream)
    assert stream.state_dict()["position"] == 3


def test_zip_and_reduce(rows):
    pairs = zip(rows.batches(64, ["id"], seed=3), rows.batches(64, ["label"], seed=3), strict=True)
    assert all((one["id"] % 5 == other["label"]).all() for one, other in pairs)
    stream = rows.batches(64, ["id"], last="pad")
    assert reduce(lambda total, b: total + b["id"][b.mask].sum(), stream, 0) == sum(range(ROWS))


def draws(stream, seed=0):
    """The first draw of each real row, by its epoch and id."""
    drawn = stream.map(lambda b: {**b, "draw": [rng.random() for rng in b.rngs(seed)]}, 2)
    return [
        ((batch.epoch, np.ravel(batch["id"][row])[0]), batch["draw"][row])
        for batch in drawn
        for row in np.flatnonzero(batch.mask)
    ]


def test_row_generators_depend_on_the_record_and_epoch_alone(local):
    records = local[0].take(21)
    whole = dict(draws(records.batches(8, ["id"], seed=-1, epochs=2)))
    assert len({*whole.values()}) == 42
    options = {"seed": -1, "epochs": 2, "world_size": 2, "last": "pad"}
    ranks = [draws(records.batches(5, ["id"], rank=rank, **options)) for rank in (0, 1)]
    assert dict(ranks[0] + ranks[1]) == whole
    others = draws(records.batches(8, ["id"], seed=-1), 1) + draws(records.batches(8, ["id"]))
    assert not {*whole.values()} & {draw for _, draw in others}


def test_row_generators_differ_for_repeated_records_and_packed_rows(local):
    mixed = ss.mix([(local[0].take(2), 1), (local[1].take(2), 1)], length=21)
    for dataset, options in [(mixed, {}), (local[1], {"pack": 80})]:
        open_stream = partial(dataset.batches, 4, ["id", "tokens"], last="pad", **options)
        unbroken = draws(open_stream())
        assert len({draw for _, draw in unbroken}) == len(unbroken) > 8
        assert draws(resumed(open_stream(), next(open_stream()).state)) == unbroken[4:]
