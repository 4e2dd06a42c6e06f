"""What the tests of windows, chunks and stages share."""

import itertools

import pytest

from shardserve.pipeline.views import item_index


@pytest.fixture
def small_pieces(monkeypatch):
    """Has records of a few hundred bytes read in pieces, and so beside ones that are read whole."""
    monkeypatch.setattr(item_index, "LARGE_RECORD_BYTES", 300)
    monkeypatch.setattr("shardserve.pipeline.views.pieces.PIECE_VALUES", 5)
    monkeypatch.setattr("shardserve.pipeline.views.pieces.PIECE_BYTES", 7)


def read_elastically(view, rows_of, before, after, steps, **options):
    """The rows of all ranks, in step order: so many steps at one size, then the rest at another.

    Each size is a batch size and a world size.
    """
    rows, state = [], None
    for (batch_size, world_size), limit in ((before, steps), (after, None)):
        streams = [
            view.batches(batch_size, rank=rank, world_size=world_size, last="pad", **options)
            for rank in range(world_size)
        ]
        for stream in streams if state else ():
            stream.load_state_dict(state)
        for batches in itertools.islice(zip(*streams, strict=True), limit):
            rows += [row for batch in batches for row in rows_of(batch)]
        state = streams[0].state_dict()
    return rows


def forget_indexes(monkeypatch):
    """As a restart would."""
    from shardserve.execution.memo import Memo
    from shardserve.pipeline.views import rows

    monkeypatch.setattr(item_index, "_loaded", Memo(1 << 30))
    monkeypatch.setattr(rows, "_extents", Memo(1 << 30))
