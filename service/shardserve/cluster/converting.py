"""Converting on a cluster. Nodes read and encode files; this process writes them, in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from shardserve.convert.encoder import Encoder, UnstorableError
from shardserve.convert.reading import Reading, Report, Unreadable

from .tasks import Cluster, fetch

Item = TypeVar("Item")
Result = TypeVar("Result")

_FILES_A_TASK = 32


@dataclass
class _NodeReading(Reading):
    """A node's reading, which keeps its messages for the caller to print in order."""

    messages: list[tuple[str | None, str]] = field(default_factory=list)

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.messages.append((None, message))

    def fault(self, place: object, problem: str) -> None:
        super().fault(place, problem)
        self.messages.append((str(place), problem))


class ClusterReading(Reading):
    """A reading whose work runs on Ray. It is pickled as a blank `_NodeReading`."""

    def __init__(
        self, cluster: Cluster, report: Report, skips_faults: bool, threads: int, out: Path
    ) -> None:
        super().__init__(report, skips_faults, threads, out)
        self._cluster = cluster

    def __reduce__(self) -> tuple[Any, ...]:
        encoder = Encoder()
        encoder.given_specs = self.encoder.given_specs
        return _NodeReading, (Report(), self.skips_faults, 1, self.out, encoder)

    def each(
        self, work: Callable[[Item], Iterator[Result]], items: Sequence[Item]
    ) -> Iterator[Result]:
        streams = self._cluster.map_streams(partial(_read_through, work, self), items)
        for item, (*results, last) in zip(items, streams, strict=True):
            outcome = fetch(last)
            try:
                self.encoder.absorb(outcome.encoder)
            except UnstorableError:  # Its types clash with earlier files', as only we can see.
                yield from work(item)
                continue
            for place, text in outcome.messages:
                self.note(text) if place is None else self.fault(place, text)
            yield from map(fetch, results)
            self.report.done += outcome.report.done

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        size = max(1, min(_FILES_A_TASK, len(items) // (4 * self._cluster.width)))
        groups = [items[start : start + size] for start in range(0, len(items), size)]
        streams = self._cluster.map_streams(partial(_load_all, work), groups)
        for item, loaded in zip(items, map(fetch, chain.from_iterable(streams)), strict=True):
            # A file is left out only if it fails here too: a node may lack its mount.
            yield work(item) if isinstance(loaded, Unreadable) else loaded


def _read_through(
    work: Callable[[Item], Iterator[Any]], reading: Reading, item: Item
) -> Iterator[Any]:
    yield from work(item)
    yield reading


def _load_all(work: Callable[[Item], Any], items: Sequence[Item]) -> Iterator[Any]:
    for item in items:
        try:
            yield work(item)
        except Exception:
            yield Unreadable()
