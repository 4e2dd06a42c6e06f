import os
import socket

import pytest
from hypothesis import HealthCheck, settings

import shardserve
from cloud_support import confine_clouds
from shardserve import native
from support import write_shard

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test sees the developer's settings or writes to their cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("SHARDSERVE_", "SLURM_", "OMPI_", "PMI_")) or name in (
                "WORLD_SIZE",
                "RANK",
            ):
                patch.delenv(name)
        patch.setenv("SHARDSERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def closed_address(tmp_path_factory):
    """A loopback port that refuses connections. Every cloud's default endpoint leads to it."""
    with socket.socket() as held, pytest.MonkeyPatch.context() as patch:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        confine_clouds(patch, address, tmp_path_factory.mktemp("clouds") / "absent")
        yield address


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(params=["native", "protobuf"])
def parser(request, monkeypatch):
    """Runs a test once on each path."""
    assert native.enabled, "the C extension must be built for the tests"
    monkeypatch.setattr(native, "enabled", request.param == "native")
    return request.param


@pytest.fixture
def dataset_of(tmp_path_factory):
    """Writes records to a shard called data.tfrecord, and opens it with no server."""

    def make(records, **options):
        folder = tmp_path_factory.mktemp("dataset")
        return shardserve.open(write_shard(folder / "data.tfrecord", records), **options)

    return make
