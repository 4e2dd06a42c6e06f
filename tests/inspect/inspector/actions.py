"""What a reader does on the page."""

from pathlib import Path
from urllib.parse import urlencode

from playwright.sync_api import expect


def visit(page, dataset, **view):
    page.goto(f"/#{urlencode({'dataset': dataset, **view})}")


def control(within, name, role="button"):
    return within.get_by_role(role, name=name, exact=True).first


def click(within, name, role="button"):
    control(within, name, role).click()


def field(page, name):
    """The drawer's row for a feature."""
    return page.locator("dialog tr").filter(has=page.locator("th").get_by_text(name, exact=True))


def settle(page):
    expect(page.locator("h1")).to_be_visible()
    expect(page.locator("[aria-busy]")).to_have_count(0)


def download(page, link):
    """The file's name and content."""
    with page.expect_download() as started:
        link.click()
    return started.value.suggested_filename, Path(started.value.path()).read_bytes()
