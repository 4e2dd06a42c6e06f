"""An iterator of batches that can be saved and resumed.

The functions after the class are all that an adapter may use beyond its public methods.
"""

import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Self

from .core.arguments import whole_number
from .core.batch import Batch, BatchBuilder
from .core.plan import Plan, ResumePoint
from .core.source import Source
from .core.state import from_state, identity_of, require_within, resumed_with, to_state
from .core.wire import Frame
from .errors import RequestError
from .prefetch import Prefetcher, Stage
from .stats import Meter, Stats


class Stream:
    """One pass over `Dataset.batches`. Reading starts, in the background, at the first `next`."""

    def __init__(
        self, source: Source, plan: Plan, builder: BatchBuilder, prefetch_bytes: int
    ) -> None:
        self._source = source
        self._plan = plan
        self._builder = builder
        self._prefetch_bytes = prefetch_bytes
        self._identity = identity_of(plan)
        self._point = plan.start
        self._stages: list[Stage] = []
        self._prefetcher: Prefetcher | None = None
        self._finalizer: Callable[[], object]
        self._length: int | None = None
        self._closed = False
        self._meter = Meter()
        self.error_count = 0
        """Rows handed out so far that `on_error="mask"` has masked."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        began, before = perf_counter(), (self._point, self.error_count)
        try:
            prefetcher = start_reading(self)
            if taken := prefetcher.take() if prefetcher else None:
                batch, point, errors = taken
                self._meter.batches += 1
                self._meter.wait_seconds += perf_counter() - began
                self._point, self.error_count = point, self.error_count + errors
                return batch
        except BaseException:  # Ctrl-C too. The place is kept, so another `next` goes on from it.
            self._point, self.error_count = before
            self._stop()
            raise
        raise StopIteration

    def __len__(self) -> int:
        """The steps of the whole stream, wherever it now stands."""
        if (epochs := self._plan.epochs) is None:
            raise TypeError("An endless stream has no length.")
        if not self._plan.pack:
            return self._plan.schedule.count(epochs)
        if self._length is None:
            self._length = self._source.count_steps(self._plan)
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
        return to_state(self._identity, self._point)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved place. The batch size and world size need not be what they were."""
        plan, identity = resumed_with(state, self._plan)
        point = from_state(state, plan)
        require_within(point, plan)
        self._stop()
        self._plan, self._identity, self._point = plan, identity, point

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _stop(self) -> None:
        if self._prefetcher:
            self._prefetcher = None
            self._finalizer()


def plan_of(stream: Stream) -> Plan:
    """The plan of the whole stream, wherever it now stands."""
    return stream._plan


def builder_of(stream: Stream) -> BatchBuilder:
    return stream._builder


def resume_point(stream: Stream) -> ResumePoint:
    """The point after the last batch handed out."""
    return stream._point


def steps_left(stream: Stream) -> int:
    rest = replace(stream._plan, start=stream._point)
    return 0 if rest.is_empty else stream._source.count_steps(rest)


def replan(stream: Stream, point: ResumePoint | None = None, **changes: Any) -> None:
    """Have the stream go on from `point`, if given, with those fields of its plan changed."""
    stream._stop()
    stream._plan, stream._point = replace(stream._plan, **changes), point or stream._point


def start_reading(stream: Stream) -> Prefetcher | None:
    """The stream's running prefetcher, or None if there is nothing to read."""
    if stream._prefetcher and stream._prefetcher.pid == os.getpid():
        return stream._prefetcher
    if stream._closed or (rest := replace(stream._plan, start=stream._point)).is_empty:
        return None
    frames = stream._source.frames(rest)
    # The thread must not refer to the stream, so that dropping the stream stops it.
    build = partial(_build, stream._builder, stream._identity, rest.every)
    prefetcher = Prefetcher(frames, build, stream._stages, stream._prefetch_bytes, stream._meter)
    stream._finalizer = weakref.finalize(stream, prefetcher.close)
    stream._prefetcher = prefetcher
    return prefetcher


def _build(
    builder: BatchBuilder, identity: dict[str, Any], every: int, frame: Frame
) -> tuple[Batch, ResumePoint]:
    batch, point = builder.build(frame), ResumePoint.after(frame.metadata, every)
    batch.state = to_state(identity, point)
    return batch, point
