import pytest
from inspect_data import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """A page that may see requests fail, but may not throw."""
    errors = []
    with browser.new_context(base_url=server.url) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        yield page
    assert errors == []
