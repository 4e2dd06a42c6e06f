"""Indexing on a cluster: nodes read the shards, and their indexes land in this machine's cache."""

from collections.abc import Callable

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.files import ShardFile
from shardserve.catalog.published import build_index, has_index, install_index
from shardserve_client.errors import DataError

from .tasks import Cluster


def index_shards(cluster: Cluster, catalog: Catalog, on_progress: Callable[[float], None]) -> None:
    """Each index is kept as it arrives, so a run that is stopped loses little."""
    datasets = [entry.found for entry in catalog.entries.values() if not entry.found.leaves]
    files = [file for found in datasets for file in found.shards]
    wanted = [file for file in files if _needs_reading(catalog, file)]
    paths = filter(None, (file.source.local_path for file in wanted))
    one_of_each_folder = {path.parent: path for path in paths}
    cluster.require_visible(list(one_of_each_folder.values()))
    done, total = 0, max(1, sum(file.size for file in wanted))
    for file, index in zip(wanted, cluster.map(_build, wanted), strict=True):
        if index is not None:
            install_index(catalog.cache, file, index)
        on_progress((done := done + file.size) / total)


def _needs_reading(catalog: Catalog, file: ShardFile) -> bool:
    return not file.published and not has_index(catalog.cache, file)


def _build(file: ShardFile) -> bytes | None:
    try:
        return build_index(file)
    except DataError:  # The catalog then tries it here, and fails only its dataset.
        return None
