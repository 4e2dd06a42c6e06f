"""Restoring an earlier snapshot from those of a dataset's shards that it was made of."""

import contextlib
import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from shardserve_client.core.display import counted
from shardserve_client.core.saved import NONE_FOUND
from shardserve_client.errors import MismatchError, ShardserveError

from .discovery import Found
from .indexer import Interrupted, Shard
from .roster import Roster, Shortfall, guesses_allowed
from .snapshot import fingerprint_of, marks_of

_MAX_QUEUED = 16
_MAX_REFUSALS = 256
_START_AFRESH = "or open the dataset as it now is, and begin a new epoch without the state"
_PIN_PARTITIONS = (
    " A pin needs every partition, even those that a filter leaves out. For a job that outlives "
    'the deletion of old ones, mix only those that it reads: see "A daily job" in the manual.'
)

logger = logging.getLogger("shardserve")


class Wanted(NamedTuple):
    """A snapshot that a request is pinned to, and that is not being served."""

    name: str
    fingerprint: str
    roster: Roster | None
    within: tuple[str, ...] = ()
    """The datasets that may have its shards, if new files may have renamed it."""


class Restorer:
    """A queue of snapshots to restore, one at a time, and the latest reasons why some cannot be."""

    def __init__(self, restore: Callable[[Wanted], ShardserveError | None]) -> None:
        self._restore = restore
        self._lock = threading.Lock()
        self._queue: dict[Wanted, None] = {}
        self._refusals: OrderedDict[Wanted, ShardserveError] = OrderedDict()
        self._thread: threading.Thread | None = None

    def ask(self, wanted: Wanted) -> ShardserveError | None:
        """Why it cannot be restored, if that is known. Otherwise it is queued, if there is room."""
        with self._lock:
            if refusal := self._refusals.get(wanted):
                if not isinstance(refusal, MismatchError):  # Another try may do better.
                    del self._refusals[wanted]
                return refusal
            is_idle = not self._queue
            if len(self._queue) < _MAX_QUEUED:
                self._queue[wanted] = None
            if is_idle:
                self._thread = threading.Thread(None, self._work, "shardserve-restore", daemon=True)
                self._thread.start()
        return None

    def forget(self) -> None:
        """Drop the refusals, and any that is being worked out, as the shards have changed."""
        with self._lock:
            self._refusals = OrderedDict()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                wanted, refusals = next(iter(self._queue)), self._refusals
            try:
                refusal = self._restore(wanted)
            except Exception as error:  # Or requests would wait for ever.
                logger.exception("Restoring %s failed.", wanted.name)
                refusal = ShardserveError(f"Restoring {wanted.name!r} failed: {error!r}.")
            with self._lock:
                if refusal:
                    refusals[wanted] = refusal
                if len(refusals) > _MAX_REFUSALS:
                    refusals.popitem(last=False)
                del self._queue[wanted]
                if not self._queue:
                    return


def earlier_files(
    wanted: Wanted,
    found: Found,
    shards: Sequence[Shard],
    trouble: ShardserveError | None,
    cancelled: threading.Event,
) -> Found:
    """The dataset with only the files of the wanted snapshot. `trouble` is that of the whole."""
    filled = [shard for shard in shards if shard.summary.records]
    ages = sorted(range(len(filled)), key=lambda place: _age(filled[place]))

    def is_right(places: list[int]) -> bool:
        if cancelled.is_set():
            raise Interrupted
        return fingerprint_of(found, [filled[place] for place in places]) == wanted.fingerprint

    marks = marks_of(filled, bool(found.leaves)) if wanted.roster else []
    places: list[int] | Shortfall | None
    if wanted.roster:
        places = wanted.roster.find(marks, ages, is_right)
    else:
        places = next(filter(is_right, _guesses(wanted.fingerprint, filled, ages)), None)
    if isinstance(places, list):
        return replace(found, shards=[filled[place].file for place in places], warnings=[])
    also = f" As it now is, it cannot be read: {trouble}" if trouble else ""
    advice = ""
    if places and wanted.roster and not wanted.roster.overlaps(marks):
        advice = f" {NONE_FOUND}"
    elif places and places.gone and found.leaves:
        advice = _PIN_PARTITIONS
    raise MismatchError(_explain(wanted, places) + advice + also)


def _guesses(fingerprint: str, filled: Sequence[Shard], ages: list[int]) -> Iterator[list[int]]:
    """Without a roster: that the new shards come last; or are the newest; or are one run."""
    total, running = len(filled), hashlib.sha256()
    for count, shard in enumerate(filled, 1):
        running.update(shard.summary.digest.encode())
        if running.hexdigest().startswith(fingerprint):  # But a tree's has its keys too.
            yield list(range(count))
    counts, keys = range(total - 1, 0, -1), [shard.file.partition for shard in filled]
    for guesses in (
        (list(range(count)) for count in counts if keys[count] != keys[count - 1]),
        (sorted(ages[:count]) for count in counts),
        (
            [*range(at), *range(at + total - count, total)]
            for count in counts
            for at in range(count)
        ),
    ):
        yield from islice(guesses, guesses_allowed(total))


def _age(shard: Shard) -> tuple[bool, int]:
    """Orders shards by how likely they are to be old. Only a local file tells its time."""
    written = 0
    if path := shard.file.source.local_path:
        with contextlib.suppress(OSError):
            written = path.stat().st_mtime_ns
    return bool(shard.summary.damage_count), written


def _explain(wanted: Wanted, shortfall: Shortfall | None) -> str:
    is_named = not wanted.within or wanted.name in wanted.within
    change = "has other data than was pinned" if is_named else "is no longer a dataset's name"
    start = f"{wanted.name!r} {change}"
    if not wanted.roster or not shortfall:
        return (
            f"{start}, and the fingerprint {wanted.fingerprint} alone does not tell which shards "
            f"that was. Serve it with just the shards that it had then, {_START_AFRESH}."
        )
    pinned, gone = counted(wanted.roster.count, "shard"), shortfall.gone
    if not gone:
        return (
            f"{start}: its {pinned} cannot be picked out. Some have changed or moved in the order, "
            f"or too many new ones lie among them. Serve it with just those, {_START_AFRESH}."
        )
    verb = "is gone or has" if gone == 1 else "are gone or have"
    return (
        f"{start}: {'' if shortfall.is_exact else 'at least '}{gone:,} of the {pinned} {verb} "
        f"changed. Put {'it' if gone == 1 else 'them'} back and reload or restart the server, "
        f"{_START_AFRESH}. (A server that has yet to reload lacks the newest shards too.)"
    )
