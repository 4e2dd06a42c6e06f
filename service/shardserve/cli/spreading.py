"""`--ray ADDRESS`. Ray is imported only when the flag is given."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from shardserve.catalog.catalog import Catalog
from shardserve.convert.reading import Reading, Report
from shardserve.convert.sources import expand
from shardserve.inspect.statistics.compute import Digester

from . import console

if TYPE_CHECKING:
    from shardserve.cluster.tasks import Cluster as Cluster

Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Spread the work over this Ray cluster, or auto.")
]


def joined(address: str | None) -> "contextlib.AbstractContextManager[Cluster | None]":
    if address is None:
        return contextlib.nullcontext()
    from shardserve.cluster.tasks import connect

    return connect(address)


def index(cluster: "Cluster", catalog: Catalog) -> None:
    from shardserve.cluster.indexing import index_shards

    with console.progress_bar("Indexing on Ray") as report:
        index_shards(cluster, catalog, report)


def digester(cluster: "Cluster | None") -> Digester | None:
    if cluster is None:
        return None
    from shardserve.cluster.statistics import digest_runs

    return partial(digest_runs, cluster)


def new_reading(
    cluster: "Cluster | None", sources: Sequence[str]
) -> Callable[[Report, bool, int, Path], Reading]:
    if cluster is None:
        return Reading
    from shardserve.cluster.converting import ClusterReading

    cluster.require_visible(expand(sources))
    return partial(ClusterReading, cluster)
