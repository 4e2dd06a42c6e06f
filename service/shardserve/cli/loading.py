"""A catalog for the commands that need no server."""

from pathlib import Path
from typing import Any

from shardserve.catalog.catalog import Catalog
from shardserve.convert.direct import with_sources_converted
from shardserve.settings import Settings, load_settings

from . import console, spreading, writing


def converted(settings: Settings) -> Settings:
    """With whatever is not TFRecord replaced by a copy in the cache that is."""
    return with_sources_converted(settings, lambda: writing.reporting("Converting"))


def indexed_catalog(config: Path | None, force: bool = False, **flags: Any) -> Catalog:
    return indexed_on(None, config, force, **flags)


def indexed_on(
    cluster: "spreading.Cluster | None", config: Path | None, force: bool = False, **flags: Any
) -> Catalog:
    settings = load_settings(config, **flags)
    catalog = Catalog(settings if force else converted(settings), force)
    if cluster:
        spreading.index(cluster, catalog)
    with catalog:
        console.wait_with_progress(catalog)
    return catalog
