import json
import os
import subprocess
import sys
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from training_support import plain

import shardserve_client as ss

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

FEATURES = {"id": None, "x": None, "user": None, "tokens": ss.Padded()}


def make(dataset, workers=0, loading=(), **options):
    from torch.utils.data import DataLoader

    from shardserve_client.torch import TorchDataset

    data = TorchDataset(dataset, 64, options.pop("features", FEATURES), **options)
    return data, DataLoader(data, batch_size=None, num_workers=workers, **dict(loading))


def expected(dataset, **options):
    return [plain(batch) for batch in dataset.batches(64, FEATURES, **options)]


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("options", [{"last": "pad", "epochs": 2}, {"bucket_by": "tokens"}])
def test_any_number_of_workers_gives_the_same_batches(rows, workers, options):
    data, loader = make(rows, workers, **options)
    batches = expected(rows, **options)
    assert [plain(batch) for batch in loader] == batches
    assert len(loader) == len(batches)
    data.load_state_dict(batches[4][-1])
    next(iter(loader))  # A look does not spend the state, but a whole pass does.
    assert [plain(batch) for batch in loader] == batches[5:]
    assert [plain(batch) for batch in loader] == batches


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_epochs_and_states_reach_persistent_workers(rows, method):
    view = ss.mix([(rows.where("label > 0"), 1), (rows.take(9), 1)], length=500)
    data, loader = make(view, 2, {"persistent_workers": True, "multiprocessing_context": method})
    for epoch in range(2):
        data.set_epoch(epoch)
        assert [plain(batch) for batch in loader] == expected(view, epoch=epoch)
    state = list(islice(loader, 3))[-1].state
    with pytest.raises(ss.RequestError, match=r"Save batch\.state"):
        data.state_dict()
    data.load_state_dict(state)
    passes = []
    for epoch in range(3):
        data.set_epoch(epoch)
        passes.append([plain(batch) for batch in loader])
    assert passes == [[], expected(view, epoch=1)[3:], expected(view, epoch=2)]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("stop", [1, 5, 15])
def test_torchdata_saves_and_resumes_by_itself(local, workers, stop):
    from torchdata.stateful_dataloader import StatefulDataLoader

    one, other = (
        StatefulDataLoader(make(local[0], bucket_by="tokens")[0], None, num_workers=workers)
        for _ in range(2)
    )
    one.dataset.set_epoch(2)
    batches = [plain(batch) for batch in islice(one, stop)]
    other.load_state_dict(one.state_dict())
    assert batches + list(map(plain, other)) == expected(local[0], epoch=2, bucket_by="tokens")


def test_replicas_and_packing_through_workers(training_server, local):
    urls = [training_server.url, training_server.url.replace("127.0.0.1", "localhost")]
    _, loader = make(ss.Client(urls).dataset("rows"), 3, features=["tokens"], pack=50)
    stream = local[0].batches(64, ["tokens"], pack=50)
    for given, wanted in zip(loader, stream, strict=True):
        assert given.segment_ids["tokens"].tolist() == wanted.segment_ids["tokens"].tolist()
        assert given.indices.values.tolist() == wanted.indices.values.tolist()


def test_a_state_at_the_end_of_a_wrapped_pass_begins_the_next(local):
    data, loader = make(local[0], last="wrap")
    state = list(loader)[-1].state
    assert state == data.state_dict()
    data.load_state_dict(state)
    data.set_epoch(state["epoch"])
    assert plain(next(iter(loader))) == expected(local[0], epoch=1)[0]


def test_tensors_share_the_memory_of_the_arrays(local):
    import torch

    arrays = []

    def transform(batch):
        arrays.append(batch["x"])
        return {**batch, "flipped": batch["x"][:, ::-1]}

    _, loader = make(local[0], features=None, transform=transform)
    batch = next(iter(loader))
    assert np.shares_memory(batch["x"].numpy(), arrays[0])
    assert torch.equal(batch["flipped"], batch["x"].flip(1))
    moved = batch.to("meta")
    assert moved.mask.is_meta and moved["tokens"].offsets.is_meta and moved.state == batch.state


def test_ranks_come_from_the_launcher(local, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ss.RequestError, match="no rank was given"):
        make(local[0])
    monkeypatch.setenv("RANK", "2")
    for options in ({}, {"rank": "auto"}):
        batches = [plain(batch) for batch in make(local[0], **options)[1]]
        assert batches == expected(local[0], rank=2, world_size=3)
    for options in ({"rank": 0}, {"world_size": 2}, {"rank": 2, "world_size": 2}):
        with pytest.raises(ss.RequestError, match="rank"):
            make(local[0], **options)


def test_a_killed_ddp_job_resumes_to_the_same_weights(training_server, tmp_path):
    def run(name, last_step):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        command = [sys.executable, Path(__file__).with_name("ddp_job.py"), training_server.url]
        loopback = "lo" if sys.platform == "linux" else "lo0"
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
        ranks = [
            subprocess.Popen(
                [*command, folder, rank, str(last_step)], stdout=subprocess.PIPE, env=environment
            )
            for rank in "01"
        ]
        try:
            return [json.loads(rank.communicate(timeout=200)[0] or "null") for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()

    unbroken = run("unbroken", 0)
    assert run("broken", 21) == [None, None]
    resumed = run("broken", 0)
    assert [rank["steps"] for rank in unbroken + resumed] == [48, 48, 27, 27]
    assert all(rank["weights"] == unbroken[0]["weights"] for rank in unbroken + resumed)
    assert resumed[0]["counts"] == [1] * 961


@pytest.mark.parametrize("last", ["short", "drop", "wrap"])
def test_a_shuffled_epoch_that_is_read_twice_is_warned_of(local, last):
    data, loader = make(local[0], last=last)
    unshuffled = make(local[0], last=last, shuffle=False)[1]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for epoch in range(2):
            data.set_epoch(epoch)
            next(iter(loader))
            assert len(list(islice(loader, len(loader)))) == len(list(unshuffled))
    with pytest.warns(UserWarning, match="has given epoch 1 twice"):
        list(islice(loader, len(loader)))


def test_a_rebuilt_batch_can_be_moved(local):
    from accelerate.utils import send_to_device
    from lightning.pytorch.plugins import HalfPrecision

    batch = HalfPrecision("bf16-true").convert_input(next(iter(make(local[0])[1])))
    assert send_to_device(batch, "meta")["x"].is_meta
    assert not hasattr(batch, "mask")


@pytest.mark.parametrize("dtype", ["int64", "uint16", "float32", "bool"])
def test_a_ragged_tensor_gives_rows_and_padding_as_a_ragged_does(local, dtype):
    inner = ss.Ragged(np.arange(12).reshape(6, 2).astype(dtype), [0, 2, 2, 3, 6])
    nested = ss.Ragged(inner, [0, 1, 1, 4])
    data, _ = make(local[0], transform=lambda batch: {"inner": inner, "nested": nested})
    batch = next(iter(data))
    assert [row.tolist() for row in batch["inner"].unbind()] == inner.tolist()
    assert [
        [x.tolist() for x in row.unbind()] for row in batch["nested"].unbind()
    ] == nested.tolist()
    assert batch["inner"].to_dense(1, 5).tolist() == inner.to_dense(1, 5).tolist()
    assert batch["nested"].to_dense().tolist() == nested.to_dense().tolist()
    with pytest.raises(ss.RequestError, match="length"):
        batch["inner"].to_dense(length=2)
    if dtype != "float32":
        with pytest.raises(ss.RequestError, match="cannot be held"):
            batch["inner"].to_dense(0.5)
