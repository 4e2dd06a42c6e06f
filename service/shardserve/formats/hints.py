"""What a sidecar says of the features beside it."""

from dataclasses import dataclass, field

from shardserve_client.specs import Spec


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
