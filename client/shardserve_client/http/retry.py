"""Retries, with exponential backoff, until a deadline."""

import logging
import random
import time
from collections import Counter
from collections.abc import Sequence

import httpx

from ..core.wire import FrameError
from ..errors import ShardserveError, UnavailableError
from .endpoint import BusyError, Endpoint

FAULTS = (httpx.RequestError, FrameError, ShardserveError)

_TRANSIENT = (httpx.RequestError, FrameError, BusyError)
_OF_ONE_SERVER = {"snapshot_gone", "unknown_dataset", "changed", "damaged"}
_OF_ITS_STORAGE = {"store_refused", "no_bucket", "unreadable", "cache_too_small"}

logger = logging.getLogger("shardserve_client")
_jitter = random.SystemRandom()  # Leaves the caller's seeded generator alone.


class Retrier:
    """A retry policy: it gives up once every server has failed for `seconds` without progress."""

    def __init__(self, endpoints: Sequence[Endpoint], seconds: float) -> None:
        self.faults: dict[str, Exception] = {}
        """The servers whose last try failed."""
        self._urls = list(dict.fromkeys(endpoint.url for endpoint in endpoints))
        self._seconds = seconds
        self._failures: Counter[str] = Counter()
        self._uncounted = 0
        self._deadline: float | None = None

    def progressed(self, url: str) -> None:
        if self.faults:
            self.faults.pop(url, None)
            self._failures[url], self._deadline = 0, None

    def take_count(self) -> int:
        """The failures since this was last called."""
        count, self._uncounted = self._uncounted, 0
        return count

    def pause_after(self, url: str, error: Exception) -> float:
        """The seconds for which to leave that server alone. Raises if there is no more to try."""
        if not is_about_the_server(error):
            raise error
        code = getattr(error, "code", None)
        if code == "computing":  # The server held the request for a while, and is at work.
            self.progressed(url)
            return 0.02
        if code == "stream_too_long":  # One part has come whole, and the next can be asked for.
            self.progressed(url)
            self._uncounted += 1
            return 0
        self.faults[url] = error
        self._failures[url] += 1
        self._uncounted += 1
        now, failures = time.monotonic(), self._failures[url]
        pause = min(0.05 * 2 ** min(failures, 6), 2.0) if isinstance(error, _TRANSIENT) else 4.0
        pause = max(pause * _jitter.uniform(0.5, 1), getattr(error, "retry_after", 0))
        if len(self.faults) == len(self._urls):
            if not any(isinstance(fault, _TRANSIENT) for fault in self.faults.values()):
                raise error
            is_indexing = any(getattr(e, "code", None) == "indexing" for e in self.faults.values())
            if self._deadline is None or is_indexing:
                self._deadline = now + self._seconds
            if now >= self._deadline:
                raise UnavailableError(self._summary()) from error
            pause = min(pause, self._deadline - now)
        if failures == (4 if isinstance(error, _TRANSIENT) else 1):
            logger.warning("Still trying %s: %s", url, _reason(error))
        return pause

    def _summary(self) -> str:
        after = f"after {self._seconds:g} seconds"
        if len(self._urls) == 1:
            return f"Gave up on {self._urls[0]} {after}: {_reason(self.faults[self._urls[0]])}"
        each = "; ".join(f"{url}: {_reason(self.faults[url])}" for url in self._urls)
        return f"Gave up on all {len(self._urls)} replicas {after}. {each}"


def is_about_the_server(error: Exception) -> bool:
    """Whether another try, or another replica, might do better."""
    if not isinstance(error, ShardserveError) or isinstance(error, BusyError):
        return True
    is_its_own = error.code in _OF_ONE_SERVER or error.code in _OF_ITS_STORAGE
    return is_its_own or error.status in (401, 403) or error.status >= 500


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__
