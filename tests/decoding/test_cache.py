"""Which images a full decode cache keeps, as a server's metrics show."""

import re

import pytest
from pictures import encode, picture

import shardserve_client as ss
from support import Server, write_shard

SIZES = {"old": 60, "new": 12, "train": 60, "small": 8, "large": 50}
SPECS = [ss.Image(32), ss.Image(fit="random_crop", padding=2)]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root, seeds = tmp_path_factory.mktemp("cache"), iter(range(1000))
    for name, size in SIZES.items():
        images = [encode(picture(32, 32, seed=next(seeds))) for _ in range(size)]
        write_shard(root / f"{name}.tfrecord", [{"x": image} for image in images])
    return sorted(root.iterdir())


@pytest.fixture
def hits_in_epoch(paths):
    """On a new server, whose cache holds 20 of the images."""
    with Server(*paths, "--decode-cache", 20 * 3700) as server, ss.Client(server.url) as client:
        epochs = iter(range(1000))

        def total():
            metrics = server.http.get("/metrics").text
            return float(re.search(r"^shardserve_cache_hits_total (.*)", metrics, re.MULTILINE)[1])

        def run(name, spec):
            before = total()
            list(client.dataset(name).batches(4, {"x": spec}, epoch=next(epochs)))
            return total() - before

        yield run


def test_the_cache_passes_to_the_dataset_in_use(hits_in_epoch):
    for spec in SPECS:
        assert [hits_in_epoch("old", spec) for _ in range(3)][-1] == 20
        assert [hits_in_epoch("new", spec) for _ in range(4)][-1] == SIZES["new"]


@pytest.mark.parametrize("validation", ["small", "large"])
def test_training_and_validation_do_not_evict_each_other(hits_in_epoch, validation):
    rounds = [[hits_in_epoch(name, SPECS[0]) for name in ("train", validation)] for _ in range(5)]
    assert rounds[2:] == [[20, 0]] * 3
