"""Trying again, with growing pauses, until a deadline."""

import logging
import random
import threading
import time

import httpx

from .connection import Busy
from .errors import UnavailableError
from .wire import FrameError

TRANSIENT = (httpx.TransportError, FrameError, Busy)

logger = logging.getLogger("shardserve_client")
_jitter = random.SystemRandom()  # Leaves the caller's seeded generator alone.


class Retrier:
    """Gives up once failures have lasted `seconds` with no progress between them."""

    def __init__(self, url: str, seconds: float, stop: threading.Event | None = None) -> None:
        self._url = url
        self._seconds = seconds
        self._stop = stop or threading.Event()
        self._failures = 0
        self._deadline = 0.0

    def progressed(self) -> None:
        self._failures = 0

    def pause_after(self, error: Exception) -> None:
        now = time.monotonic()
        if not self._failures or (isinstance(error, Busy) and error.code == "indexing"):
            self._deadline = now + self._seconds
        reason = str(error) or type(error).__name__
        if now >= self._deadline:
            raise UnavailableError(
                f"Gave up on {self._url} after {self._seconds:g} seconds: {reason}"
            ) from error
        self._failures += 1
        if self._failures == 4:
            logger.warning("Still trying %s: %s", self._url, reason)
        pause = min(0.05 * 2 ** min(self._failures, 6), 2.0) * _jitter.uniform(0.5, 1)
        pause = max(pause, getattr(error, "retry_after", 0))
        self._stop.wait(min(pause, self._deadline - now))
