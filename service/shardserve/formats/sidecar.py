"""Sidecars: the hints that any gives of its shards' features, and Shardserve's own format."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardserve_client.core.schema import Schema
from shardserve_client.errors import RequestError
from shardserve_client.specs import Spec, spec_from_json, spec_to_json

MAX_SIDECAR_BYTES = 64 << 20

PARSE_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)
"""What comes of walking a file that is not the JSON that it should be."""
NAME = "shardserve.json"
VERSION = 1


class SidecarError(Exception):
    """A sidecar cannot be understood. The stored values are served all the same."""


@dataclass
class Hints:
    """What a sidecar says of the features beside it."""

    specs: dict[str, Spec] = field(default_factory=dict)
    """By output name. Each replaces the inferred specs of the features that it reads."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    hidden: set[str | None] = field(default_factory=set)
    """Features that only describe others, and so are left out of the default specs."""


def read_sidecar(path: Path) -> bytes:
    if not path.is_file() or path.stat().st_size > MAX_SIDECAR_BYTES:
        raise ValueError(f"it is not a file of at most {MAX_SIDECAR_BYTES:,} bytes")
    return path.read_bytes()


def path_of_own(shard: Path) -> Path:
    """A lone file has a sidecar to itself, as its folder may hold anything."""
    return shard.with_name(f"{shard.name}.{NAME}")


def serialize(
    specs: Mapping[str, Spec], class_names: Mapping[str, Sequence[str]], splits: Iterable[str] = ()
) -> bytes:
    document = {
        "version": VERSION,
        "specs": {name: spec_to_json(spec) for name, spec in specs.items()},
        "class_names": {name: list(names) for name, names in class_names.items()},
        "splits": [{"name": name} for name in splits],
    }
    return json.dumps(document, indent=2).encode() + b"\n"


def read_hints(shard: Path, schema: Schema) -> Hints | None:
    path = next((p for p in (path_of_own(shard), shard.with_name(NAME)) if p.is_file()), None)
    if path is None:
        return None
    try:
        document = json.loads(read_sidecar(path))
        if (version := document["version"]) != VERSION:
            raise SidecarError(f"{path.name} is of version {version!r}; only {VERSION} is known.")
        specs = {name: spec_from_json(spec) for name, spec in document["specs"].items()}
        class_names = {
            name: [str(label) for label in labels]
            for name, labels in document["class_names"].items()
        }
    except RequestError as error:
        raise SidecarError(f"{path.name} has a bad spec: {error}") from None
    except PARSE_ERRORS as error:
        raise SidecarError(f"{path.name} cannot be read ({error!r:.200}).") from None
    # A sparse feature may be in none of one split's records.
    held = {name: spec for name, spec in specs.items() if (spec.key or name) in schema}
    return Hints(specs=held, class_names=class_names)
