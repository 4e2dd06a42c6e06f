"""Pins on a dataset whose name a late file has taken."""

import pytest

import shardserve
import shardserve_client as ss
from support import Server, ids, numbered, write_shard


def write_set(folder, first, stem="part"):
    for number in range(2):
        write_shard(folder / f"{stem}-{number:05}-of-00002", numbered(3, first + 3 * number))


@pytest.mark.slow
def test_a_loose_file_beside_a_set_strands_no_state(tmp_path):
    root = tmp_path / "d"
    for folder, first in (("flat", 0), ("tree/day=1", 10), ("tree/day=2", 20), ("flat/sub", 30)):
        write_set(root / folder, first)
    write_set(root / "splits", 40, "train")
    write_shard(root / "splits" / "loose.tfrecord", numbered(1, 50))
    names = ("d.flat", "d.tree", "d.tree.day=2", "d.flat.sub", "d.splits.train")
    opened = {name: shardserve.open(root, name=name) for name in names}
    states = {name: ds.batches(2).state_dict() for name, ds in opened.items()}
    expected = {name: ids(opened[name]) for name in names[:3]}

    for folder in ("flat", "tree/day=2"):
        write_shard(root / folder / "late.tfrecord", numbered(1, 100))
    write_set(root / "tree/day=3", 110)
    with Server(root) as server, ss.Client(server.url) as client:
        for name, records in expected.items():
            assert ids(client.dataset(name)) == [100]
            assert ids(client.dataset(name, state=states[name])) == records
        for name, other in (("d.flat", "d.flat.sub"), ("d.splits", "d.splits.train")):
            with pytest.raises(ss.MismatchError, match="has other data than was pinned"):
                client.dataset(name, state=states[other])

    assert ids(shardserve.open(root, name="d.flat.part", state=states["d.flat"])) == [*range(6)]
    with pytest.raises(ss.MismatchError):  # It indexes only what it opens, and waits for no other.
        shardserve.open(root, name="d.flat", state=states["d.flat"])
