import pytest
from training_support import write_datasets

import shardserve
import shardserve_client as ss
from support import Server


@pytest.fixture(scope="session")
def training_paths(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("training"))


@pytest.fixture(scope="session")
def training_server(training_paths):
    with Server(*training_paths) as server:
        yield server


@pytest.fixture(scope="session")
def remote(training_server):
    with ss.Client(training_server.url) as client:
        yield client.dataset("rows"), client.dataset("other")


@pytest.fixture(scope="session")
def local(training_paths):
    return tuple(map(shardserve.open, training_paths))


@pytest.fixture(params=["remote", "local"])
def both(request):
    """The two datasets, once through a server and once without."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def rows(both):
    return both[0]
