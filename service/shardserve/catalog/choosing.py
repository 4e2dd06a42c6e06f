"""Which of a path's datasets is meant, where only one can be read."""

from shardserve_client.errors import RequestError

from .catalog import Catalog


def choose_dataset(catalog: Catalog, name: str | None, argument: str) -> str:
    """`name` is a full name or its last part. `argument` is how the user would give it."""
    matches = [found for found in catalog.entries if name is None or found.endswith(f".{name}")]
    if name is not None and (name in catalog.entries or not matches):
        return catalog.entry(name).name
    if len(matches) > 1:
        raise RequestError(
            f"The path holds several datasets: {', '.join(matches)}. Choose one with {argument}, "
            "or join them all as NAME=PATH."
        )
    return matches[0]
