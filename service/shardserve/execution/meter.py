"""What building batches has cost each thread, kept for whoever reports it."""

import threading
from collections import Counter


class _Meter(threading.local):
    """The counts of one thread since it last reported them."""

    def __init__(self) -> None:
        self.records = 0
        self.read_seconds = 0.0
        self.decode_seconds = 0.0
        self.cache_hits: Counter[bool] = Counter()
        """Look-ups in the decode cache, by whether they hit."""

    def reset(self) -> None:
        self.__init__()  # type: ignore[misc]


meter = _Meter()
