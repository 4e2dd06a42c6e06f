import threading
import time
from functools import reduce
from itertools import islice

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
