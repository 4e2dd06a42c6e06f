"""What a sidecar says of the features beside it."""

from dataclasses import dataclass, field
from pathlib import Path

from shardserve_client.specs import Spec

MAX_SIDECAR_BYTES = 64 << 20

MISREADINGS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)
"""What comes of walking a file that is not the JSON that it should be."""


class SidecarError(Exception):
    """A sidecar cannot be understood. The stored values are served all the same."""


@dataclass
class Hints:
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
