"""A dataset as a Ray Data source of Arrow blocks."""

from typing import Any

from shardserve_client import Dataset
from shardserve_client.errors import RequestError
from shardserve_client.specs import Features


def read_dataset(dataset: Dataset, features: Features = None, **options: Any) -> Any:
    """A `ray.data.Dataset` of a served or opened dataset, or of any view of one.

    Its columns are those of the server's Arrow streams. `features` is as for `batches`, and
    `options` go to `ray.data.read_datasource`.
    """
    import ray.data  # With pandas, it takes seconds, which `--ray` need not wait.

    from .source import Source

    if not isinstance(dataset, Dataset):
        raise RequestError(
            f"Give a dataset from Client.dataset or shardserve.open, not {dataset!r:.80}."
        )
    return ray.data.read_datasource(Source(dataset, features), **options)
