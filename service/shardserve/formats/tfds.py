"""The sidecars of a TFDS folder."""

from pathlib import Path

from shardserve_client.schema import Schema

from .hints import Hints


def read_hints(shard: Path, schema: Schema) -> Hints | None:
    return None
