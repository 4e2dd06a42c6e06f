"""What a server does for its catalog while it runs: reloading, retrying, and holding a lease."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from shardserve.storage.leases import Lease
from shardserve_client.errors import ShardserveError

from .catalog import Catalog

_TICK_SECONDS = 10
_MAX_RETRY_SECONDS = 600
OUTAGE_SECONDS = 2
"""Clients try again by themselves, and a waiting thread is one that other datasets lack."""

logger = logging.getLogger("shardserve")


@contextlib.contextmanager
def maintained(catalog: Catalog) -> Iterator[None]:
    """Starts the catalog and closes it. Entered on the main thread, this also handles SIGHUP."""
    catalog.cache.outage_seconds = catalog.repairs.wait_seconds = OUTAGE_SECONDS
    wakes: SimpleQueue[bool] = SimpleQueue()  # Safe in a signal handler. False means stop.
    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if catalog.settings.reload_seconds is not None and is_main:
            before = signal.signal(signal.SIGHUP, lambda *_: wakes.put(True))
            stack.callback(signal.signal, signal.SIGHUP, before)
        lease = stack.enter_context(contextlib.closing(Lease(catalog.cache.folder)))
        stack.enter_context(catalog)
        stack.callback(wakes.put, False)
        threading.Thread(
            target=_maintain, args=(catalog, lease, wakes), name="shardserve-reload", daemon=True
        ).start()
        yield


def _maintain(catalog: Catalog, lease: Lease, wakes: SimpleQueue[bool]) -> None:
    interval = catalog.settings.reload_seconds
    due, is_asked, leased = _next_reload(interval), False, None
    retry_at, pause = 0.0, 1.0
    while True:
        catalog.expire()
        if leased != (state := (catalog.entries, catalog.retired.snapshots)):
            files = [file for entry in state[0].values() for file in entry.found.shards]
            files += [shard.file for snapshot in state[1] for shard in snapshot.shards]
            with contextlib.suppress(OSError):  # A full disk must not end the reloads.
                lease.hold(file.path for file in files)
                leased = state
        with contextlib.suppress(Empty):
            if not wakes.get(timeout=0.2 if is_asked else _wait(due, pause)):
                return
            is_asked = True
        if time.time() >= due:
            due, is_asked = _next_reload(interval), True
        if not (catalog.is_indexed and wakes.empty()):
            continue
        codes = {e.trouble.code for e in catalog.entries.values() if e.trouble and e.may_recover}
        if is_asked or (codes and time.monotonic() >= retry_at):
            _reload(catalog, only_failed=not is_asked)
            # Asking a store costs little, but filling the cache only to fail again costs much.
            longest = _TICK_SECONDS if "store_unavailable" in codes else _MAX_RETRY_SECONDS
            pause = min(2 * pause, longest) if codes else 1.0
            is_asked, retry_at = False, time.monotonic() + pause


def _next_reload(interval: float | None) -> float:
    """By the clock, so that replicas move on together."""
    return (time.time() // interval + 1) * interval if interval else float("inf")


def _wait(due: float, pause: float) -> float:
    return max(0, min(_TICK_SECONDS, pause, due - time.time()))


def _reload(catalog: Catalog, only_failed: bool) -> None:
    try:
        catalog.reload(only_failed)
    except ShardserveError as error:
        logger.warning("The datasets stay as they were. %s", error)
    except Exception:
        logger.exception("Reloading failed.")
