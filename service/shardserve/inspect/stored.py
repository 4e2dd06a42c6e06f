"""The stored values of one record."""

from collections.abc import Sequence

from shardserve.catalog.schema import StoredKey
from shardserve.catalog.snapshot import Snapshot
from shardserve.formats import example
from shardserve_client.core.schema import find_feature
from shardserve_client.errors import DataError, NotFoundError, RequestError


def stored_features(record: bytes) -> dict[StoredKey, Sequence[bytes]]:
    return {(entry.key, entry.is_list): entry.parts for entry in example.outline(record).entries}


def read_steps(key: StoredKey, parts: Sequence[bytes]) -> list[example.Values]:
    """A feature that is not a feature list has one step."""
    return example.read_steps(parts) if key[1] else [example.read_feature(parts)]


def bytes_value(snapshot: Snapshot, index: int, name: str, step: int, item: int) -> bytes:
    find_feature(snapshot.schema, name)
    record = snapshot.reader.record(index)
    steps = [example.Values("bytes", [record])]
    if key := snapshot.keys.get(name):
        try:
            parts = stored_features(record).get(key)
            steps = [] if parts is None else read_steps(key, parts)
        except example.MalformedError:
            place = snapshot.reader.place(index)
            raise DataError(f"{place}: {name!r} is not a valid Feature.", "bad_feature") from None
    if step >= len(steps) or item >= len(steps[step].items):
        raise NotFoundError(
            f"In record {index}, {name!r} has no item {item} at step {step}.", "unknown_value"
        )
    if steps[step].type != "bytes":
        raise RequestError(
            f"{name!r} is {steps[step].type}, not bytes: ask for the record with whole=true."
        )
    return bytes(steps[step].items[item])
