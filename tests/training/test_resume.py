import sys
from collections import Counter
from itertools import islice

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from training_support import ROWS, Relay, plain, real_ids, resumed

import shardserve_client as ss
from shardserve.pipeline import bucketing, packing

FEATURES = ["id", "tokens"]
VIEWS = {
    "take": lambda rows, other, n: rows.take(n),
    "where": lambda rows, other, n: rows.where(f"label != 1 and id < {n}"),
    "sample": lambda rows, other, n: rows.take(2 * n).sample(0.5, among="label < 3"),
    "split": lambda rows, other, n: rows.take(n + 1).split({"a": 0.7, "b": 0.3})["a"],
    "list": lambda rows, other, n: rows[[i * 7 % 50 for i in range(n)]],
    "mix": lambda rows, other, n: ss.mix([(rows, 0.7), (other.take(9), 0.3)], length=n),
}
ORDERS = st.tuples(
    st.sampled_from([{"shuffle": False}, {}, {"shuffle": "blocks", "block_size": 3}]),
    st.sampled_from([{}, {"bucket_by": "tokens"}, {"pack": 64}]),
).map(lambda pair: {**pair[0], **pair[1]})
SIZES = st.tuples(st.integers(1, 7), st.integers(1, 3))


@pytest.fixture
def small_windows(monkeypatch):
    """So that small data crosses many windows' edges."""
    monkeypatch.setattr(bucketing, "WINDOW_STEPS", 3)
    monkeypatch.setattr("shardserve_client.core.windowing.MAX_PACKING_SPAN", 20)
    monkeypatch.setattr(packing, "_windows", packing.Memo(1 << 20))
    monkeypatch.setattr("shardserve.pipeline.job._packed_steps", packing.Memo(1 << 20))


def open_ranks(view, size, **options):
    return [
        view.batches(size[0], FEATURES, rank=r, world_size=size[1], **options)
        for r in range(size[1])
    ]


@settings(max_examples=80)
@given(
    view=st.sampled_from(list(VIEWS)),
    count=st.integers(1, 90),
    size=SIZES,
    last=st.sampled_from(["short", "pad", "drop", "wrap"]),
    order=ORDERS,
    stops=st.lists(st.integers(0, 9), max_size=4),
)
def test_any_chain_of_resumes_gives_the_unbroken_run(
    local, small_windows, view, count, size, last, order, stops
):
    dataset, options = VIEWS[view](*local, count), {"last": last, "epoch": 1, "epochs": 2, **order}
    try:
        streams = open_ranks(dataset, size, **options)
        unbroken = [[plain(batch) for batch in stream] for stream in streams]
    except ss.RequestError as error:
        assume(error.code != "no_steps")
        raise
    states = [[batch[-1] for batch in rank] for rank in unbroken]
    assert all(len(rank) == len(streams[0]) and rank == states[0] for rank in states)

    rank, batches = count % size[1], []
    state = open_ranks(dataset, size, **options)[0].state_dict()
    for stop in [*stops, None]:
        with resumed(open_ranks(dataset, size, **options)[rank], state) as stream:
            batches += map(plain, islice(stream, stop))
            state = stream.state_dict()
    assert batches == unbroken[rank]


@settings(max_examples=80)
@given(
    view=st.sampled_from(list(VIEWS)),
    count=st.integers(2, 150),
    last=st.sampled_from(["short", "pad", "wrap"]),
    order=ORDERS,
    legs=st.lists(st.tuples(SIZES, st.integers(1, 6)), min_size=1, max_size=4),
    final=SIZES,
)
@pytest.mark.slow
def test_each_record_is_seen_once_whatever_the_sizes_become(
    local, small_windows, view, count, last, order, legs, final
):
    dataset, state, seen = VIEWS[view](*local, count), None, []
    for size, steps in [*legs, (final, None)]:
        streams = open_ranks(dataset, size, last=last, epochs=2, **order)
        for stream in streams if state else ():
            resumed(stream, state)
        for step in islice(zip(*streams, strict=True), steps):
            seen += [number for batch in step for number in real_ids(batch)]
        if (state := streams[0].state_dict())["epoch"] >= 2:
            break
    plain_order = {name: order[name] for name in order.keys() - {"pack", "bucket_by"}}
    epochs = dataset.batches(len(dataset), ["id"], epochs=2, **plain_order)
    for number, batch in enumerate(epochs):
        found = seen[number * len(dataset) : (number + 1) * len(dataset)]
        assert Counter(found) == Counter(real_ids(batch))
    assert last == "wrap" or len(seen) == 2 * len(dataset)


@pytest.mark.parametrize("order", [{}, {"bucket_by": "tokens"}, {"pack": 64}])
def test_a_server_gives_what_open_gives_and_a_state_moves_between_them(remote, local, order):
    one, other = (
        VIEWS["mix"](*pair, 300).batches(7, epochs=2, **order) for pair in (remote, local)
    )
    expected = [plain(batch) for batch in other]
    assert len(one) == len(expected)
    assert [plain(batch) for batch in resumed(one, expected[10][-1])] == expected[11:]


def test_a_resume_does_not_fetch_what_it_skips(training_server):
    with Relay(training_server) as relay, ss.Client(relay.url) as client:
        batches = list(client.dataset("rows").batches(10))
        whole, relay.bytes = relay.bytes, 0
        rest = resumed(client.dataset("rows").batches(10), batches[90].state)
        assert [plain(batch) for batch in rest] == [plain(batch) for batch in batches[91:]]
        assert relay.bytes < whole / 8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a, b: b.batches(4), "other data: its fingerprint"),
        (lambda a, b: a.where("id > 0").batches(4), "other data: its view is None, not .*id > 0"),
        (lambda a, b: ss.mix([(a, 1)]).batches(4), "its view is None, not 'mix"),
        (lambda a, b: a.batches(4, seed=1), "another order: its seed is 0, not 1"),
        (lambda a, b: a.batches(4, shuffle="blocks"), "its shuffle is True, not 'blocks'"),
        (lambda a, b: a.batches(4, bucket_by="tokens"), "its bucket_by is None, not 'tokens'"),
        (lambda a, b: a.batches(4, pack={"tokens": 64}), "its pack is None, not 'tokens in .* 64"),
    ],
)
def test_a_state_from_elsewhere_says_what_differs(local, make, message):
    with pytest.raises(ss.MismatchError, match=message):
        make(*local).load_state_dict(local[0].batches(4).state_dict())
    with pytest.raises(ss.MismatchError):
        local[0].batches(4).load_state_dict(make(*local).state_dict())


def test_a_state_stays_small_and_survives_a_rename(local):
    view = local[0][list(range(ROWS))]
    state = next(view.batches(4)).state
    assert len(str(state)) < 500
    assert resumed(view.rename({"id": "n"}).batches(4), state).state_dict() == state
    with pytest.raises(ss.MismatchError):
        local[0][[*range(ROWS - 1), 0]].batches(4).load_state_dict(state)


@pytest.mark.parametrize("order", [{}, {"pack": 64}])
def test_a_finished_wrapped_state_gives_nothing_at_a_smaller_size(local, order):
    def stream(size, epochs):
        return local[0].take(5).batches(size, FEATURES, epochs=epochs, last="wrap", **order)

    (batch,) = stream(64, 2)
    assert list(resumed(stream(1, 2), batch.state)) == []
    assert next(resumed(stream(1, 99), batch.state)).epoch == batch.state["epoch"]
    later = list(stream(64, 99))[-1].state
    with pytest.raises(ss.MismatchError, match="covers epochs 0 to 1"):
        stream(1, 2).load_state_dict(later)


def test_ctrl_c_on_any_line_of_next_skips_no_batch(local):
    def interrupt(frame, event, _):
        nonlocal lines
        if event == "line" and not (lines := lines - 1):
            raise KeyboardInterrupt
        return interrupt if frame.f_code is ss.Stream.__next__.__code__ else None

    stream, seen, tracer = local[0].take(30).batches(1, ["id"], False), [], sys.gettrace()
    for line in range(1, 16):
        lines = line
        sys.settrace(interrupt)
        try:
            seen += real_ids(next(stream))
        except KeyboardInterrupt:
            assert stream.state_dict()["position"] == len(seen)
        finally:
            sys.settrace(tracer)
    assert 0 < len(seen) < 15
    assert seen + [number for batch in stream for number in real_ids(batch)] == list(range(30))
