"""`Loader` in a plain loop."""

import json
import pickle
from itertools import islice

import pytest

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
