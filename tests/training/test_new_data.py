"""Streams and states on a dataset that has gained shards, read from servers that never knew it."""

import asyncio
import json
import os
import pickle
import shutil
import threading
from itertools import islice

import pytest
from training_support import Relay, plain, resumed

import shardserve
import shardserve_client as ss
from shardserve.catalog import restoring, retired
from support import Server, example, framed, ids, numbered, write_file, write_shard

OLD = {"few": range(10, 60, 10), "many": range(10, 1510, 10)}
STREAMS = {
    "defaults": lambda ds: ds["few"].batches(4),
    "many": lambda ds: ds["many"].batches(64, seed=3),
    "view": lambda ds: ds["many"].where("id > 300").sample(0.5).batches(32, bucket_by="steps"),
    "windows": lambda ds: ds["few"].windows({"steps": (-1, 2)}).batches(8),
    "mix": lambda ds: ss.mix([(ds["few"], 1), (ds["many"].take(40), 2)]).batches(8),
}


def write(root, name, number, **more):
    rows = [{"id": 3 * number + n, "steps": [n, number, 7], **more} for n in range(3)]
    return write_shard(root / name / f"part-{number:05}.tfrecord", rows)


def grow(root):
    """Before, between and after; with a new feature, another shape, and a twin of an old shard."""
    for name, numbers in OLD.items():
        for number in (1, 2, *(n + 5 for n in numbers[::2]), 9000):
            write(root, name, number, new=1.5, steps=[1])
        shutil.copy(root / name / "part-00030.tfrecord", root / name / "part-00003.tfrecord")


def make(root):
    for name, numbers in OLD.items():
        for number in numbers:
            write(root, name, number)
    return root


def paths(root):
    return [f"{name}={root / name}" for name in OLD]


def read(stream):
    return [plain(batch) for batch in stream]


def begun(stream):
    """A state after two batches, as it would be stored, and the batches that follow it."""
    assert len(list(islice(stream, 2))) == 2
    return json.loads(json.dumps(stream.state_dict())), read(stream)


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    old, new = (make(tmp_path_factory.mktemp(name)) for name in ("old", "new"))
    grow(new)
    return old, new


@pytest.fixture(scope="module")
def saved(roots):
    datasets = {name: shardserve.open(roots[0] / name) for name in OLD}
    return {name: begun(open_stream(datasets)) for name, open_stream in STREAMS.items()}


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def server(request, roots, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    with Server(*paths(roots[1]), "--cache-dir", cache, "--workers", request.param) as server:
        yield server


class Opened(dict):
    """Datasets by name, each opened when it is asked for."""

    def __init__(self, open_dataset):
        self.open = open_dataset

    def __missing__(self, name):
        return self.open(name)


@pytest.mark.parametrize("name", STREAMS)
def test_a_state_resumes_on_a_new_replica(server, saved, name):
    state, rest = saved[name]
    with ss.Client(server.url) as client:
        with pytest.raises(ss.MismatchError, match=r"that of \d+ shards, and .*state=saved"):
            STREAMS[name](Opened(client.dataset)).load_state_dict(state)
        datasets = Opened(lambda name: client.dataset(name, state=state))
        assert read(resumed(STREAMS[name](datasets), state)) == rest


def test_the_schema_and_the_statistics_are_those_of_the_old_shards(server, roots, saved):
    client, old = ss.Client(server.url), shardserve.open(roots[0] / "many")
    pinned = client.dataset("many", state=saved["many"][0])
    assert (dict(pinned.schema), pinned.specs()) == (dict(old.schema), old.specs())
    assert pinned.statistics("id").mean == old.statistics("id").mean
    assert "new" in client.dataset("many", state=None).schema


def test_the_async_client(server, saved):
    async def rest_of(state):
        async with ss.AsyncClient(server.url) as client:
            stream = (await client.dataset("few", state=state)).batches(4)
            return [plain(batch) async for batch in resumed(stream, state)]

    assert asyncio.run(rest_of(saved["defaults"][0])) == saved["defaults"][1]


def test_a_checkpoint_may_hold_the_states_of_several_datasets(server, saved):
    few, many = saved["defaults"][0], saved["many"][0]
    checkpoint = {"model": [1.5], "loops": {"fit": {"loaders": [few, {"stream": many}]}}}
    client = ss.Client(server.url)
    assert client.dataset("few", state=checkpoint).fingerprint == few["fingerprint"]
    with pytest.raises(ss.RequestError, match="several snapshots"):  # It has the shards of both.
        client.dataset("many", state=checkpoint)
    assert len(client.dataset("many", many["fingerprint"], state=checkpoint)) == 450


def test_a_mix_of_two_snapshots_of_one_dataset(server, saved):
    client = ss.Client(server.url)
    parts = [client.dataset("few", state=saved["defaults"][0]), client.dataset("few")]
    state = ss.mix([(part, 1) for part in parts]).batches(4, ["id"]).state_dict()
    with pytest.raises(ss.RequestError, match="Choose one with fingerprint="):
        client.dataset("few", state=state)
    assert len(client.dataset("few", parts[0].fingerprint, state=state)) == 15
    with pytest.raises(ss.MismatchError, match="mix of other datasets"):
        client.dataset("many", state=state)


def test_what_is_not_a_state_is_refused(server, saved):
    client, state = ss.Client(server.url), saved["defaults"][0]
    for wrong in ("last.ckpt", {}, {"epoch": 1}):
        with pytest.raises(ss.RequestError, match="not a stream's state"):
            client.dataset("few", state=wrong)
    for wrong in ({"roster": "1.9.x"}, {"roster": 5}, {"datasets": [1]}):
        with pytest.raises(ss.RequestError, match="garbled"):
            client.dataset("few", state={**state, "fingerprint": "0" * 32, **wrong})
    with pytest.raises(ss.MismatchError, match="cannot be picked out"):
        client.dataset("few", state={**state, "fingerprint": "0" * 32})


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_open_datasets_and_streams_outlive_a_restart(tmp_path, saved, workers):
    root = make(tmp_path / "data")
    with Server(*paths(root)) as server:
        datasets = Opened(ss.Client(server.url, retry_seconds=120).dataset)
        streams = {name: STREAMS[name](datasets) for name in ("view", "mix")}
        many = datasets["many"]
        running = many.batches(64, epochs=None, prefetch_bytes=0)
        expected = read(islice(many.batches(64, epochs=None), 3000, 3003))
        next(running)
    grow(root)
    flags = ("--cache-dir", tmp_path / "empty", "--workers", workers)
    with Server(*paths(root), *flags, port=server.port, ready=False), running:
        assert read(islice(running, 2999, 3002)) == expected
        for name, stream in streams.items():
            assert begun(stream) == saved[name]


def test_only_a_request_that_needs_its_roster_has_it(tmp_path):
    for number in (2, 4, 6):
        write(tmp_path, "few", number)
    ds = shardserve.open(tmp_path / "few")
    for number in (1, 3, 5):
        write(tmp_path, "few", number)
    for number in (2, 4, 6):  # Their times do not tell.
        write(tmp_path, "few", number)
    copy = pickle.loads(pickle.dumps(ds))
    assert ids(copy) == ids(ds) == [6, 7, 8, 12, 13, 14, 18, 19, 20]
    with Server(tmp_path / "few") as server, Relay(server) as relay:
        with pytest.raises(ss.MismatchError, match=r"alone does not tell.*shards that it had"):
            ss.Client(server.url).dataset("few", ds.fingerprint)
        pinned = ss.Client(relay.url).dataset("few", state=ds.batches(1).state_dict())
        assert ids(pinned) == ids(ds)
        assert len(relay.requests) == 1 and b"roster" not in relay.requests[0]


@pytest.mark.parametrize(
    "content",
    [
        framed(numbered(3))[:-5],
        framed(numbered(3))[:20],
        framed([b"not an Example"]),
        b"PAR1" + bytes(100) + b"PAR1",
        b"",
    ],
    ids=["half copied", "no whole record", "another kind", "another format", "empty"],
)
def test_a_bad_new_shard_does_no_harm(tmp_path, content):
    for number in (1, 3):
        write(tmp_path, "few", number)
    state, rest = begun(shardserve.open(tmp_path / "few").batches(2))
    write_file(tmp_path / "few" / "part-00002.tfrecord", content)
    assert read(resumed(shardserve.open(tmp_path / "few", state=state).batches(2), state)) == rest


@pytest.mark.slow
def test_a_stream_fails_over_to_a_replica_with_a_bad_new_shard(tmp_path):
    root, names = tmp_path / "data", ("cut", "kind")
    for name in names:
        write(root, name, 1)
    with Server(root) as server:
        datasets = [ss.Client(server.url).dataset(f"data.{name}") for name in names]
    write_file(root / "cut" / "part-00000.tfrecord", framed(numbered(3))[:20])
    write_shard(root / "kind" / "part-00000.tfrecord", [example({}) + b"\xff"])
    with Server(root, "--workers", 2, port=server.port) as server:
        listed = server.http.get("/v1/datasets").json()["datasets"]
        assert [dataset["status"] for dataset in listed] == ["damaged", "failed"]
        for ds in datasets:
            assert ids(ds) == [3, 4, 5]
            again = ss.Client(server.url).dataset(ds.name, state=ds.batches(1).state_dict())
            assert ids(again) == [3, 4, 5]


def test_the_error_counts_the_shards_that_are_gone(tmp_path, saved):
    grow(make(tmp_path))
    for name in OLD:
        (tmp_path / name / "part-00010.tfrecord").unlink()
    write(tmp_path, "few", 40, other=1)
    for name, count in [
        ("few", "2 of the 5 shards are"),
        ("many", "at least 1 of the 150 shards is"),
    ]:
        with pytest.raises(ss.MismatchError, match=f": {count} gone .* back and reload") as raised:
            shardserve.open(tmp_path / name, state=saved["mix"][0])
        assert raised.value.code == "snapshot_gone"


@pytest.mark.parametrize(
    ("new", "are_newest"),
    [((9000, 9001), False), ((1, 2), False), ((55, 56), False), ((1, 55, 9000), True)],
)
def test_a_released_state_is_served_by_its_fingerprint(tmp_path, saved, new, are_newest):
    state, rest = saved["many"]
    released = {name: value for name, value in state.items() if name != "roster"}
    make(tmp_path)
    for number in new:
        os.utime(write(tmp_path, "many", number), (0, 2e9 if are_newest else 1e9))
    ds = shardserve.open(tmp_path / "many", state=released)
    assert read(resumed(STREAMS["many"]({"many": ds}), released)) == rest


@pytest.mark.slow
def test_a_token_restores_only_within_its_scope(roots, saved, tmp_path):
    config = write_file(tmp_path / "c.toml", b'[[tokens]]\ntoken = "only-few"\ndatasets = ["few"]')
    with Server(*paths(roots[1]), "--config", config) as server:
        client = ss.Client(server.url, "only-few")
        assert len(client.dataset("few", state=saved["mix"][0])) == 15
        with pytest.raises(ss.NotFoundError):
            client.dataset("many", state=saved["many"][0])
        with pytest.raises(ss.MismatchError, match="of the 150 shards are gone"):
            client.dataset("few", state=saved["many"][0])


def test_only_so_many_restored_snapshots_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(retired, "_MAX_KEPT", 2)
    fingerprints = []
    for number in range(5):
        write(tmp_path, "few", number)
        fingerprints.append((ds := shardserve.open(tmp_path / "few")).fingerprint)
    assert [ds._source.snapshot(one).records for one in fingerprints * 2] == [3, 6, 9, 12, 15] * 2
    assert len(ds._source._opened[0]._catalog.retired.snapshots) == 2


def test_the_error_is_about_this_datasets_state_among_several(tmp_path, saved):
    for number in (7, 8, 9):
        last = write(tmp_path, "val", number)
    checkpoint = [saved["many"][0], shardserve.open(tmp_path / "val").batches(1).state_dict()]
    last.unlink()
    with pytest.raises(ss.MismatchError, match=": 1 of the 3 shards is gone"):
        shardserve.open(tmp_path / "val", state=checkpoint)
    with pytest.raises(ss.MismatchError, match="check too that the state is of this dataset"):
        shardserve.open(tmp_path / "val", state=checkpoint[0])


def write_set(folder, stem, first):
    for number in range(2):
        write_shard(folder / f"{stem}-{number:05}-of-00002", numbered(3, first + 3 * number))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_pin_outlives_files_that_rename_its_dataset(tmp_path, workers):
    root = tmp_path / "d"
    write_set(root / "flat", "c-20260101", 0)
    for day in (1, 3):
        write_set(root / "tree" / f"day={day}", "part", 10 * day)
    write_set(root / "two", "new", 50)
    write_set(root / "two", "old", 60)
    with Server(root) as server:
        client = ss.Client(server.url)
        datasets = [client.dataset(name) for name in ("d.flat", "d.tree", "d.two.new")]
        before = [begun(ds.batches(2)) for ds in datasets]
    write_set(root / "flat", "c-20260102", 100)
    write_set(root / "tree" / "day=2", "part", 110)
    write_set(root / "tree" / "day=3", "late", 120)
    for shard in (root / "two").glob("old-*"):
        shard.unlink()
    tokens = b"".join(
        b'[[tokens]]\ntoken = "%b"\ndatasets = ["%b"]\n' % pair
        for pair in [(b"everything", b"*"), (b"only-late", b"d.tree.late")]
    )
    config = write_file(tmp_path / "c.toml", tokens)
    with Server(root, "--workers", workers, port=server.port) as server:
        assert not {ds.name for ds in datasets} & {*client.datasets()}
        for ds, (state, rest) in zip(datasets, before, strict=True):
            assert read(resumed(ds.batches(2), state)) == rest
            assert read(resumed(client.dataset(ds.name, state=state).batches(2), state)) == rest
        with pytest.raises(ss.NotFoundError):
            client.dataset("other", state=state)
    with Server(root, "--config", config) as server:
        state = before[1][0]
        assert len(ss.Client(server.url, "everything").dataset("d.tree", state=state)) == 12
        with pytest.raises(ss.MismatchError, match="4 of the 4 shards are gone"):
            ss.Client(server.url, "only-late").dataset("d.tree", state=state)
        with pytest.raises(ss.NotFoundError):
            ss.Client(server.url, "only-late").dataset("d.flat", state=before[0][0])


def test_closing_a_catalog_ends_its_searches(roots, monkeypatch):
    catalog = shardserve.open(roots[1] / "many")._source._opened[0]._catalog
    began, guesses = threading.Event(), []

    def fingerprint_of(found, shards):
        guesses.append(shards)
        began.set()
        catalog._cancelled.wait(60)

    monkeypatch.setattr(restoring, "fingerprint_of", fingerprint_of)
    for digit in "012":
        catalog.restore(catalog.pinned("many", digit * 32, None))
    assert began.wait(60)
    catalog.close()
    assert len(guesses) == 1
