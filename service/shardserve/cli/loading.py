"""A catalog for the commands that need no server."""

from pathlib import Path
from typing import Any

from shardserve.catalog.catalog import Catalog
from shardserve.settings import load_settings

from . import console


def indexed_catalog(config: Path | None, force: bool = False, **flags: Any) -> Catalog:
    with Catalog(load_settings(config, **flags), force) as catalog:
        console.wait_with_progress(catalog)
    return catalog
