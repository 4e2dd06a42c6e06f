"""A dataset's standing in the catalog."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from shardserve_client.errors import ShardserveError

from .discovery import Found
from .snapshot import Snapshot

Status = Literal["indexing", "ready", "damaged", "failed"]

_PASSING = {"store_unavailable", "cache_error", "cache_full", "unreadable", "changed"}


@dataclass
class Entry:
    """A dataset, from its discovery on."""

    found: Found
    outcome: Snapshot | ShardserveError | None = None
    bytes_done: dict[int, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.found.name

    @cached_property
    def size(self) -> int:
        return sum(shard.size for shard in self.found.shards)

    @property
    def status(self) -> Status:
        if isinstance(outcome := self.outcome, Snapshot):
            return "damaged" if outcome.refusal() else "ready"
        return "failed" if outcome else "indexing"

    @property
    def trouble(self) -> ShardserveError | None:
        return self.outcome.refusal() if isinstance(self.outcome, Snapshot) else self.outcome

    @property
    def may_recover(self) -> bool:
        """Whether it failed for a reason that can pass by itself."""
        return isinstance(self.outcome, ShardserveError) and self.outcome.code in _PASSING

    @property
    def progress(self) -> float:
        return 1.0 if self.outcome else sum(self.bytes_done.copy().values()) / max(self.size, 1)

    def report(self, shard: int, bytes_done: int) -> None:
        self.bytes_done[shard] = max(bytes_done, self.bytes_done.get(shard, 0))
