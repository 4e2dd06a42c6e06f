"""The stages of a mix, against the mix without them."""

import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows_support import read_elastically

import shardserve_client as ss

WEIGHTS = st.sampled_from([[1, 1], [0, 1], [1, 0], [0.1, 0.9], [7, 3]])
SIZES = st.tuples(st.integers(150, 400), st.integers(1, 3))
IDS = {"features": ["id"]}


def drawn(batch):
    pairs = zip(batch.sources.tolist(), batch.indices.tolist(), strict=True)
    return [pair for pair, is_real in zip(pairs, batch.mask, strict=True) if is_real]


def whole(view, epochs=3):
    return [row for batch in view.batches(500, epochs=epochs, **IDS) for row in drawn(batch)]


@settings(max_examples=20)
@given(
    first=WEIGHTS,
    stages=st.dictionaries(st.integers(0, 3900) | st.just(1024), WEIGHTS, min_size=1, max_size=3),
    sizes=st.tuples(SIZES, SIZES),
)
def test_stages_change_only_what_follows_and_sources_go_on(local, first, stages, sizes):
    sources = [local[0].take(300), local[1].take(70)]

    def mixed(stages):
        return ss.mix(zip(sources, first, strict=True), length=1300, stages=stages)

    rows, last = whole(mixed(stages)), max(stages)
    without = whole(mixed({row: stages[row] for row in stages if row != last}))
    assert rows[:last] == without[:last]
    share = stages[last][1] / sum(stages[last])
    assert abs(sum(source for source, _ in rows[last:]) - share * (3900 - last)) <= 1
    for number, source in enumerate(sources):
        own = [index for which, index in rows if which == number]
        alone = ss.mix(zip(sources, np.eye(2)[number], strict=True), length=3900)
        assert own == [index for _, index in whole(alone, 1)][: len(own)]
        assert len(set(own[: len(source)])) == len(own[: len(source)])
    assert read_elastically(mixed(stages), drawn, *sizes, steps=3, epochs=3, **IDS) == rows


def state_after(view, steps, batch_size=100, **options):
    with view.batches(batch_size, epochs=None, **{**IDS, **options}) as stream:
        return [next(stream) for _ in range(steps)][-1].state


def test_a_state_loads_under_stages_that_agree_up_to_its_position(both):
    def mixed(stages):
        sources = [(both[0], 0.8), (both[1], 0.2)]
        return ss.mix(sources, length=500, stages=stages).where("id >= 0")

    state = state_after(mixed({200: [1, 1], 900: [1, 0]}), 7)
    for stages in ({200: [1, 1]}, {200: [1, 1], 700: [0, 1]}):
        stream = mixed(stages).batches(50, epochs=3, **IDS)
        stream.load_state_dict(state)
        assert [row for batch in stream for row in drawn(batch)] == whole(mixed(stages))[700:]
    for stages in (None, {200: [1, 2]}, {200: [1, 1], 699: [0, 1]}):
        with pytest.raises(ss.MismatchError, match="stages so far"):
            mixed(stages).batches(50, epochs=3, **IDS).load_state_dict(state)
    assert state_after(mixed({}), 1) == state_after(mixed(None), 1)
    mixed({100: [0, 1]}).batches(9, **IDS).load_state_dict(state_after(mixed(None), 1))


def test_a_stage_cannot_be_added_to_rows_that_have_been_rearranged(dataset_of):
    ds = dataset_of([{"id": i, "ids": [1] * (i % 9 + 1)} for i in range(50)])

    def mixed(row):
        return ss.mix([(ds, 1), (ds, 1)], length=40_000, stages=row and {row: [1, 0]})

    for options, end in (({"bucket_by": "ids"}, 640), ({"pack": 16}, 16_384)):
        options["features"] = ["ids"]
        state = state_after(mixed(None), 1, 10, **options)
        mixed(end).batches(10, **options).load_state_dict(state)
        with pytest.raises(ss.MismatchError):
            mixed(end - 1).batches(10, **options).load_state_dict(state)
    with pytest.raises(ss.MismatchError):  # A slice is shuffled as a whole.
        mixed(90).take(100).batches(9, **IDS).load_state_dict(
            state_after(mixed(None).take(100), 1, 9)
        )


def test_an_uncounted_mix_checks_its_stages_once_it_is_counted(training_server, remote):
    state = state_after(ss.mix([(remote[0], 1), (remote[1], 1)], length=100), 3)

    async def resume(row):
        async with ss.AsyncClient(training_server.url) as client:
            sources = [(await client.dataset(name), 1) for name in ("rows", "other")]
            stream = ss.mix(sources, length=100, stages={row: [0, 1]}).batches(9, epochs=4, **IDS)
            stream.load_state_dict(state)
            async with stream:
                return await anext(stream)

    assert asyncio.run(resume(300)).sources.all()
    with pytest.raises(ss.MismatchError):
        asyncio.run(resume(299))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({5: [1]}, "row 5 needs a list of 2 weights"),
        ({5: 1}, "row 5 needs a list of 2 weights"),
        ({5: [0, 0]}, "above zero"),
        ({-1: [1, 1]}, "stage's row"),
        ([[1, 1]], "must be a dict"),
        ({5: [1, 1]}, "Source 1 of the mix has no records"),
    ],
)
def test_bad_stages(local, stages, message):
    with pytest.raises(ss.RequestError, match=message):
        ss.mix([(local[0], 1), (local[1].take(0), 0)], stages=stages)


def test_a_state_with_stages_has_a_version_that_older_clients_refuse(local):
    sources = [(local[0].take(9), 1), (local[0].skip(9), 1)]
    plain, staged = (ss.mix(sources, **more).batches(4) for more in ({}, {"stages": {8: [0, 1]}}))
    states = [next(stream).state for stream in (plain, staged)]
    assert [state["version"] for state in states] == [1, 2]
    plain.load_state_dict(states[1])
    staged.load_state_dict(states[0])
    assert [plain.state_dict(), staged.state_dict()] == states
    with pytest.raises(ss.MismatchError, match="its version is 3"):
        staged.load_state_dict({**states[1], "version": 3})
