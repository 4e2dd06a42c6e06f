"""The entries of a catalog, and indexing the shards of many of them at once."""

import logging
import resource
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

from shardserve.formats.tally import Tally
from shardserve.settings import Settings
from shardserve.storage.cache import Cache
from shardserve_client.errors import ShardserveError
from shardserve_client.specs import Spec

from . import manifest
from .discovery import Found
from .indexer import Indexer, Interrupted, Shard
from .schema import Contents, join_contents
from .snapshot import Snapshot, take_snapshot
from .trees import WAY_ROUND

Status = Literal["indexing", "ready", "damaged", "failed"]

_TRANSIENT = {
    "store_unavailable",
    "store_refused",
    "cache_error",
    "cache_full",
    "unreadable",
    "changed",
}
_OF_ONE_SHARD = {"inflation_limit", "store_refused", "unreadable", "unsupported_format"}
_DESCRIPTORS_A_THREAD = 16
"""Each thread holds a few, of which a process may have as few as 256."""

logger = logging.getLogger("shardserve")

_Indexed = Future[tuple[Shard, Tally]]


@dataclass
class Entry:
    """A dataset, from its discovery on."""

    found: Found
    outcome: Snapshot | ShardserveError | None = None
    bytes_done: dict[int, int] = field(default_factory=dict)
    contents: Contents | None = field(default=None, compare=False)
    """The shards that could be indexed, even if the whole has failed, unless it is a tree."""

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
        return isinstance(self.outcome, ShardserveError) and self.outcome.code in _TRANSIENT

    @property
    def progress(self) -> float:
        return 1.0 if self.outcome else sum(self.bytes_done.copy().values()) / max(self.size, 1)

    def report(self, shard: int, bytes_done: int) -> None:
        self.bytes_done[shard] = max(bytes_done, self.bytes_done.get(shard, 0))


def index_entries(
    entries: list[Entry],
    settings: Settings,
    cache: Cache,
    cancelled: threading.Event,
    repair: Callable[[Entry, Shard], None],
    force: bool,
    earlier_among: Sequence[Contents] | None = None,
) -> Iterator[tuple[Entry, Snapshot | ShardserveError]]:
    """An outcome for each entry that has none, a family at a time, until cancelled.

    `earlier_among` is for an entry that has only some of its dataset's files: its sibling splits.
    Indexing waits for locks and stores, so it has threads of its own, and not the executor's.
    """

    def submit(entry: Entry) -> Iterator[_Indexed]:
        if known[entry.name] or entry.name in joined:
            return
        fits = entry.size <= settings.cache_size
        for number, file in enumerate(entry.found.shards):
            indexer = Indexer(file, cache, cancelled, partial(entry.report, number), fits)
            yield pool.submit(indexer.run, force)

    def gather(entry: Entry) -> Contents | ShardserveError:
        if contents := known[entry.name]:
            entry.contents = contents
            return contents
        if entry.name in joined:
            gathered = _join(entry.found, [of_leaves[leaf.name] for leaf in entry.found.leaves])
            entry.contents = gathered if isinstance(gathered, Contents) else None
        else:
            gathered = _gather(entry, results, cancelled)
        if isinstance(gathered, Contents) and earlier_among is None:
            manifest.save(entry.found, gathered, cache)
        return gathered

    def take(entry: Entry, own: Contents, family: list[Contents]) -> Snapshot | ShardserveError:
        skips, repair_shard = settings.on_damage == "skip", partial(repair, entry)
        try:
            presets = map(settings.preset, (entry.name, *entry.found.formerly_in))
            preset: dict[str, Spec] = next(filter(None, presets), {})
            return take_snapshot(entry.found, own, family, preset, skips, repair_shard, cache)
        except Exception as error:
            return _as_failure(entry, error)

    known = {e.name: None if force else manifest.load(e.found, cache) for e in entries}
    # A tree that is indexed with its leaves comes after them, and takes what they found.
    trees = {e.name: {leaf.name for leaf in e.found.leaves} for e in entries if e.found.leaves}
    joined = {name for name, leaves in trees.items() if leaves <= known.keys()}
    of_leaves: dict[str, Contents | ShardserveError] = {}
    families: dict[str, list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.name in trees):
        families[entry.found.family].append(entry)
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    threads = min(settings.threads, max(16, descriptors // _DESCRIPTORS_A_THREAD))
    with ThreadPoolExecutor(threads, "shardserve-index") as pool:
        futures = (f for family in families.values() for entry in family for f in submit(entry))
        results = _run_ahead(futures, 8 * threads)
        try:
            for family in families.values():
                gathered = [(entry, gather(entry)) for entry in family]
                of_leaves.update((entry.name, own) for entry, own in gathered if joined)
                siblings = [own for _, own in gathered if isinstance(own, Contents)]
                siblings += earlier_among or ()
                for entry, own in gathered:
                    if entry.outcome is None:
                        outcome = take(entry, own, siblings) if isinstance(own, Contents) else own
                        yield entry, _with_way_round(outcome) if entry.found.leaves else outcome
        except Interrupted:
            pool.shutdown(cancel_futures=True)


def _gather(
    entry: Entry, results: Iterator[_Indexed], cancelled: threading.Event
) -> Contents | ShardserveError:
    contents, failure = Contents(), entry.found.failure
    for _ in entry.found.shards:
        if cancelled.is_set():
            raise Interrupted
        try:
            contents.add(*next(results).result())
        except Interrupted:
            raise
        except Exception as error:
            failure = failure or _as_failure(entry, error)
    entry.contents = contents
    try:
        contents.kind()
    except ShardserveError as error:
        failure = failure or error
    return failure or contents


def _join(tree: Found, leaves: list[Contents | ShardserveError]) -> Contents | ShardserveError:
    failures = (leaf for leaf in (tree.failure, *leaves) if isinstance(leaf, ShardserveError))
    if failure := next(failures, None):
        return failure
    contents = join_contents([leaf for leaf in leaves if isinstance(leaf, Contents)], tree.shards)
    try:
        contents.kind()
    except ShardserveError as error:
        return type(error)(str(error), error.code)
    return contents


def _with_way_round(outcome: Snapshot | ShardserveError) -> Snapshot | ShardserveError:
    if isinstance(outcome, ShardserveError) and outcome.code in _OF_ONE_SHARD:
        skip = " With --on-damage skip, it is left out." * (outcome.code == "unsupported_format")
        return type(outcome)(f"{outcome}{skip} {WAY_ROUND}", outcome.code)
    return outcome


def _as_failure(entry: Entry, error: Exception) -> ShardserveError:
    """Whatever goes wrong, the dataset must fail rather than seem to be indexing for ever."""
    if isinstance(error, ShardserveError):
        return type(error)(str(error), error.code)  # Its traceback would hold cache slots.
    logger.error("Indexing %s failed.", entry.name, exc_info=error)
    return ShardserveError(f"Indexing {entry.name!r} failed: {error!r}.")


def _run_ahead(futures: Iterator[_Indexed], count: int) -> Iterator[_Indexed]:
    """Keep `count` jobs submitted, and no more: each result holds a whole tally."""
    submitted: deque[_Indexed] = deque()
    for future in futures:
        submitted.append(future)
        if len(submitted) >= count:
            yield submitted.popleft()
    yield from submitted
