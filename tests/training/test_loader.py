"""`Loader` in a plain loop."""

import json
import pickle
import warnings
from itertools import islice

import numpy as np
import pytest
from training_support import Relay, our_threads

import shardserve_client as ss

pytestmark = pytest.mark.slow


@pytest.fixture
def data(local):
    return local[0].take(101)


def make(dataset, features=None, batch_size=8, **options):
    from shardserve_client.torch import Loader

    return Loader(dataset, batch_size, features or ["id"], **options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def expected(dataset, epoch, batch_size=8, **options):
    return ids(dataset.batches(batch_size, ["id"], epoch=epoch, **options))


@pytest.mark.parametrize("last", ["short", "pad", "drop", "wrap"])
def test_epochs_advance_though_no_pass_is_exhausted(rows, last):
    data = rows.take(101)
    loader = make(data, last=last, epoch=4)
    for epoch in range(4, 7):
        assert loader.epoch == epoch
        assert ids(islice(loader, len(loader))) == expected(data, epoch, last=last)
    assert loader.state_dict() == data.batches(8, epoch=7).state_dict()


@pytest.mark.parametrize("last", ["short", "drop", "wrap"])
@pytest.mark.parametrize("options", [{}, {"bucket_by": "tokens"}, {"device": "cpu"}])
def test_every_state_resumes_the_unbroken_run(data, last, options):
    loader, steps = make(data, batch_size=30, last=last, **options), []
    for _ in range(2):
        for batch in loader:
            assert batch.state == loader.state_dict()
            steps.append((batch["id"].tolist(), json.dumps(batch.state)))
    for step, (_, state) in enumerate(steps):
        loader = make(data, batch_size=30, last=last, **options)
        loader.load_state_dict(json.loads(state))
        rest = [batch for _ in range(loader.epoch, 2) for batch in ids(loader)]
        assert rest == [batch for batch, _ in steps[step + 1 :]]


def restored(data, loader):
    other = make(data)
    other.load_state_dict(loader.state_dict())
    return other


@pytest.mark.filterwarnings("error", "default::ResourceWarning")
@pytest.mark.parametrize("done", [0, 3, 12, 13])
def test_a_look_changes_nothing(data, done):
    whole = expected(data, 0) + expected(data, 1)
    rest, loader = whole[done : 26 if done == 13 else 13], make(data)
    if done:
        loader.load_state_dict(list(data.batches(8))[done - 1].state)
    before = loader.state_dict()
    assert ids([next(iter(loader))]) == rest[:1]
    assert loader.state_dict() == before
    kept = iter(loader)
    next(kept)
    given = []
    for batch in loader:
        next(iter(loader))
        assert loader.state_dict() == batch.state
        given.append(batch)
    kept.close()
    assert ids(given) == rest
    assert loader.state_dict() == given[-1].state


def test_repeated_looks_warn(data):
    loader = make(data)
    with pytest.warns(UserWarning, match="same batch every time"):
        assert len({str(ids([next(iter(loader))])) for _ in range(6)}) == 1


def test_a_pass_left_early_keeps_its_place_as_a_resume_does(data):
    loader = make(data)
    assert ids(islice(loader, 3)) == expected(data, 0)[:3]
    next(iter(loader))
    resumed = restored(data, loader)
    assert loader.epoch == resumed.epoch == 0
    with pytest.warns(UserWarning, match="left unfinished.*set_epoch") as caught:
        assert ids(loader) == ids(resumed) == expected(data, 0)[3:]
    assert [warning.filename for warning in caught] == [__file__]
    assert ids(islice(loader, 3)) == expected(data, 1)[:3]
    loader.set_epoch(2)
    assert ids(restored(data, loader)) == ids(loader) == expected(data, 2)


@pytest.mark.filterwarnings("error", "default::ResourceWarning")
@pytest.mark.parametrize(("done", "peeked"), [(0, 2), (0, 99), (3, 2)])
def test_set_epoch_undoes_what_one_rank_read(data, done, peeked):
    loader = make(data, rank=0, world_size=2)
    if done:
        loader.load_state_dict(list(data.batches(16))[done - 1].state)
    list(islice(loader, peeked))
    loader.set_epoch(0)
    assert ids(loader) == expected(data, 0, rank=0, world_size=2)[done:]


@pytest.mark.parametrize("options", [{}, {"last": "drop"}, {"bucket_by": "tokens"}])
def test_later_epochs_share_a_request(training_server, data, options):
    with Relay(training_server) as relay, ss.Client(relay.url) as client:
        loader = make(client.dataset("rows").take(101), **options, prefetch_bytes=0)
        for epoch in range(5):
            loader.set_epoch(epoch)
            assert ids(loader) == expected(data, epoch, **options)
        assert len(relay.requests) == 2
        loader.set_epoch(1)
        assert ids(loader) == expected(data, 1, **options)


def test_a_stream_that_ran_ahead_follows_the_loader(data, monkeypatch):
    before, loader = our_threads().count("shardserve-prefetch"), make(data)
    assert [ids(loader) for _ in range(2)] == [expected(data, 0), expected(data, 1)]
    assert ids(pickle.loads(pickle.dumps(loader))) == expected(data, 2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for epoch in (2, 3):
        assert ids(loader) == expected(data, epoch, rank=1, world_size=2)
    del loader
    assert our_threads().count("shardserve-prefetch") <= before


def test_wrapping_a_loader_names_the_cause(data):
    from torch.utils.data import DataLoader

    with pytest.raises(TypeError, match="Iterate over it directly"):
        next(iter(DataLoader(make(data))))
    with pytest.raises(AttributeError, match="skip_first_batches"):
        _ = make(data).dataset


def test_set_epoch_keeps_a_loaded_state(data):
    loader, passes = make(data), []
    loader.load_state_dict(list(data.batches(8, epoch=1))[2].state)
    for epoch in (0, 1, 2, 0, 0):
        loader.set_epoch(epoch)
        passes.append(ids(loader))
    assert passes == [[], expected(data, 1)[3:], *(expected(data, e) for e in (2, 0, 0))]


def test_a_failed_pass_goes_on_from_where_it_failed(data):
    wanted, faults = expected(data, 0), [OSError("once")]

    def transform(batch):
        if batch["id"].tolist() == wanted[4] and faults:
            raise faults.pop()
        return batch

    loader, given = make(data, transform=transform, workers=3), []
    with pytest.raises(OSError, match="once"):
        for batch in loader:
            given.append(batch)
    assert ids(given) == wanted[:4]
    assert ids(loader) == wanted[4:]


def test_the_rank_is_found_when_a_pass_starts(data, monkeypatch):
    loader = pickle.loads(pickle.dumps(make(data)))
    assert len(loader) == 13
    monkeypatch.setenv("SLURM_PROCID", "2")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    batches = list(loader)
    assert len(loader) == 4
    assert ids(batches) == expected(data, 0, rank=2, world_size=4)
    assert ids(make(data, rank=0, world_size=1)) == expected(data, 0, rank=0)
    with pytest.raises(ss.RequestError, match="pass world_size="):
        make(data, rank=2)


def test_ragged_features_are_jagged_tensors(data):
    import torch

    features = ["tokens", "user", "note"]
    batch, plain = next(iter(make(data, features))), next(data.batches(8, features))
    tokens = batch["tokens"]
    assert tokens.layout == torch.jagged
    assert tokens[0].tolist() == plain["tokens"][0].tolist()
    assert tokens.to_padded_tensor(0).tolist() == plain["tokens"].to_dense().tolist()
    assert batch["user"].tolist() == plain["user"].tolist()
    assert batch["note"].tolist() == plain["note"].tolist()


def test_rows_that_are_all_empty(data):
    def empty(batch):
        return {"boxes": ss.Ragged(np.zeros((0, 4), np.float32), [0] * 9)}

    boxes = next(iter(make(data, transform=empty)))["boxes"]
    assert [row.shape for row in boxes.unbind()] == [(0, 4)] * 8
    assert boxes[0].shape == (0, 4)


def test_extras_survive_a_rebuilt_batch(data):
    extras = ["mask", "indices", "lengths", "epoch", "state"]
    loader = make(data, {"tokens": ss.Padded()}, extras=extras, last="pad")
    *_, batch = loader
    rebuilt = type(batch)(batch.items())
    assert rebuilt["mask"].tolist() == [True] * 5 + [False] * 3
    assert (rebuilt["epoch"], rebuilt["state"]) == (0, loader.state_dict())
    moved = rebuilt.to("meta")
    assert moved["indices"].is_meta and moved["lengths"]["tokens"].is_meta
    with pytest.raises(AttributeError, match=r"Read batch\['mask'\]"):
        _ = moved.mask
    assert list(next(iter(make(data, extras=[])))) == ["id"]


def test_batches_arrive_on_the_device(data):
    import torch

    loader = make(data, ["x", "tokens"], device="meta", pin_memory=not torch.cuda.is_available())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = list(loader)
    assert any("no effect" in str(w.message) for w in caught) != torch.cuda.is_available()
    assert len(batches) == 13 and loader.epoch == 1
    for batch in batches:
        assert batch["x"].is_meta and batch["tokens"].is_meta and batch["mask"].is_meta
        assert batch["mask"] is batch.mask


def test_batches_reach_a_gpu_intact(data):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("There is no GPU.")
    features = ["x", "tokens"]
    pinned = make(data, features, pin_memory=True)
    moved = make(data, features, pin_memory=True, device="cuda")
    for host, device in zip(pinned, moved, strict=True):
        assert host["x"].is_pinned() and device["x"].is_cuda
        assert torch.equal(device["x"].cpu(), host["x"])
        assert torch.equal(device["tokens"].values().cpu(), host["tokens"].values())


def test_a_dropped_pass_stops_reading(data):
    before = our_threads()
    for _ in make(data, batch_size=1, prefetch_bytes=0):
        assert "shardserve-prefetch" in our_threads()
        break
    assert our_threads().count("shardserve-prefetch") <= before.count("shardserve-prefetch")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 3}, "each pass over it is the next epoch"),
        ({"extras": ["masks"]}, "Each extra must be"),
        ({"features": {"mask": ss.Fixed(key="id")}}, "A feature is called 'mask'"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"transform": 3}, "function of a batch"),
        ({"last": "all"}, "last must be"),
    ],
)
def test_bad_options_are_refused_at_once(data, options, message):
    with pytest.raises(ss.RequestError, match=message):
        make(data, **options)


def test_a_state_of_another_order_is_refused_and_the_place_kept(data):
    loader = make(data, epoch=2)
    with pytest.raises(ss.MismatchError, match="seed"):
        loader.load_state_dict(make(data, seed=1).state_dict())
    assert ids(loader) == expected(data, 2)
