"""A catalog for the commands that need no server."""

from shardserve.catalog.catalog import Catalog
from shardserve.convert.direct import with_sources_converted
from shardserve.settings import Settings, load_settings

from . import console, options, spreading, writing


def converted(settings: Settings) -> Settings:
    """With whatever is not TFRecord replaced by a copy in the cache that is."""
    return with_sources_converted(settings, lambda: writing.reporting("Converting"))


def indexed_catalog(
    sources: options.Sources, cluster: "spreading.Cluster | None" = None, force: bool = False
) -> Catalog:
    """With `force`, shards are read through whatever is cached, and nothing is converted."""
    settings = load_settings(**vars(sources))
    catalog = Catalog(settings if force else converted(settings), force)
    if cluster:
        spreading.index(cluster, catalog)
    with catalog:
        console.wait_with_progress(catalog)
    return catalog
