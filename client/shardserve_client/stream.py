"""An iterator of batches that can be saved and resumed."""

import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any, Self

from .core.arguments import whole_number
from .core.batch import Batch, BatchBuilder
from .core.schedule import Schedule
from .core.source import Plan, Source
from .core.state import (
    Bookmark,
    bookmark_after,
    bookmark_of,
    from_state,
    identity_of,
    require_within,
    resume_plan,
    resumed_with,
    to_state,
)
from .core.wire import Frame
from .errors import RequestError
from .mapping import Stage
from .prefetch import Prefetcher
from .stats import Meter, Stats


class Stream:
    """One pass over `Dataset.batches`. Reading starts, in the background, at the first `next`."""

    def __init__(
        self,
        source: Source,
        plan: Plan,
        schedule: Schedule,
        builder: BatchBuilder,
        prefetch_bytes: int,
    ) -> None:
        self._source = source
        self._plan = plan
        self._schedule = schedule
        self._builder = builder
        self._prefetch_bytes = prefetch_bytes
        self._identity = identity_of(plan)
        self._bookmark = bookmark_of(plan)
        self._every = 1
        self._stages: list[Stage] = []
        self._prefetcher: Prefetcher | None = None
        self._length: int | None = None
        self._closed = False
        self._meter = Meter()
        self.error_count = 0
        """Rows handed out so far that `on_error="mask"` has masked."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        began, before = perf_counter(), (self._bookmark, self.error_count)
        try:
            prefetcher = self._start()
            if taken := prefetcher.take() if prefetcher else None:
                batch, bookmark, errors = taken
                self._meter.batches += 1
                self._meter.wait_seconds += perf_counter() - began
                self._bookmark, self.error_count = bookmark, self.error_count + errors
                return batch
        except BaseException:  # Ctrl-C too. The place is kept, so another `next` goes on from it.
            self._bookmark, self.error_count = before
            self._stop()
            raise
        raise StopIteration

    def __len__(self) -> int:
        """The steps of the whole stream, wherever it now stands."""
        if (epochs := self._plan["epochs"]) is None:
            raise TypeError("An endless stream has no length.")
        if "pack" not in self._plan:
            return self._schedule.count(epochs)
        if self._length is None:
            self._length = self._source.count(self._plan)
        return self._length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def stats(self) -> Stats:
        return self._meter.read()

    def map(self, function: Callable[[Batch], Any], workers: int = 1) -> Self:
        """From now on give `function(batch)`, computed ahead on so many threads, in order.

        A dict that it returns becomes a Batch with the mask, indices and state of the original.
        This changes the stream and returns it, so there is only one place to save.
        """
        if not callable(function):
            raise RequestError(f"map takes a function of a batch, not {function!r:.80}.")
        stage = Stage(function, whole_number("workers", workers, 1, 1024))
        self._stop()
        self._stages.append(stage)
        return self

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that resumes after the last batch handed out. It is the same on every rank."""
        return to_state(self._identity, self._bookmark)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved place. The batch size and world size need not be what they were."""
        plan, identity = resumed_with(state, self._plan)
        bookmark = from_state(state, identity_of(plan), self._schedule.records)
        require_within(bookmark, plan, self._schedule)
        self._move(bookmark, self._every)
        self._plan, self._identity = plan, identity

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _read_state(self, state: Mapping[str, Any]) -> Bookmark:
        return from_state(state, self._identity, self._schedule.records)

    def _move(self, bookmark: Bookmark, every: int = 1) -> None:
        """Go on from `bookmark`, with one step in `every`."""
        self._stop()
        self._bookmark, self._every = bookmark, every

    def _start(self) -> Prefetcher | None:
        """The running prefetcher, or None if there is nothing to read."""
        if self._prefetcher and self._prefetcher.pid == os.getpid():
            return self._prefetcher
        if self._closed or not (plan := resume_plan(self._plan, self._bookmark)):
            return None
        frames = self._source.frames({**plan, "every": self._every})
        # The thread must not refer to the stream, so that dropping the stream stops it.
        build = partial(_build, self._builder, self._identity, self._every)
        prefetcher = Prefetcher(frames, build, self._stages, self._prefetch_bytes, self._meter)
        self._finalizer = weakref.finalize(self, prefetcher.close)
        self._prefetcher = prefetcher
        return prefetcher

    def _stop(self) -> None:
        if self._prefetcher:
            self._prefetcher = None
            self._finalizer()


def _build(
    builder: BatchBuilder, identity: dict[str, Any], every: int, frame: Frame
) -> tuple[Batch, Bookmark]:
    batch, bookmark = builder.build(frame), bookmark_after(frame, every)
    batch.state = to_state(identity, bookmark)
    return batch, bookmark
