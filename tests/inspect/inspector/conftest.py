import pytest
from playwright.sync_api import expect

import shardserve_client as ss
from support import Server

from .data import TOKEN, write_datasets

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    arguments = write_datasets(tmp_path_factory.mktemp("inspector"))
    with Server(*arguments, env={"SHARDSERVE_TOKEN": TOKEN}) as server:
        server.http.headers["Authorization"] = f"Bearer {TOKEN}"
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def client(server):
    with ss.Client(server.url, TOKEN) as client:
        yield client


@pytest.fixture
def page(page):
    """A page that is signed in."""
    page.request.post("/session", headers={"Authorization": f"Bearer {TOKEN}"})
    return page
