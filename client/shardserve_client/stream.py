"""An iterator of batches that can be saved and resumed."""

import os
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from .arguments import whole_number
from .batch import Batch, BatchBuilder
from .errors import MismatchError, RequestError
from .prefetch import Prefetcher
from .schedule import Cursor, Schedule
from .source import Plan, Source
from .wire import Frame

STATE_VERSION = 1


class Stream:
    """One pass over `Dataset.batches`. Reading starts, in the background, at the first `next`."""

    def __init__(
        self,
        source: Source,
        plan: Plan,
        schedule: Schedule,
        builder: BatchBuilder,
        fingerprint: str,
        prefetch_bytes: int,
    ) -> None:
        self._source = source
        self._plan = plan
        self._schedule = schedule
        self._builder = builder
        self._prefetch_bytes = prefetch_bytes
        self._identity = {
            "version": STATE_VERSION,
            "fingerprint": fingerprint,
            "shuffle": plan["shuffle"],
            "seed": plan["seed"],
        }
        self._cursor = Cursor(plan["epoch"], 0)
        self._prefetcher: Prefetcher | None = None
        self._closed = False
        self.error_count = 0
        """Rows handed out so far that `on_error="mask"` has masked."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        prefetcher = self._start()
        batch = prefetcher.take() if prefetcher else None
        if batch is None:
            raise StopIteration
        self._cursor = Cursor(batch.state["epoch"], batch.state["position"])
        self.error_count += len(batch.errors)
        return batch

    def __len__(self) -> int:
        """The steps of the whole stream, wherever it now stands."""
        if self._plan["epochs"] is None:
            raise TypeError("An endless stream has no length.")
        return self._schedule.count(self._plan["epochs"])

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that resumes after the last batch handed out. It is the same on every rank."""
        return _state(self._identity, self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved place. The batch size and world size need not be what they were."""
        cursor = self._check(state)
        self._stop()
        self._cursor = cursor

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _check(self, state: Mapping[str, Any]) -> Cursor:
        if not isinstance(state, Mapping) or not state.keys() >= self.state_dict().keys():
            raise RequestError(f"This is not a stream's state: {state!r:.200}.")
        differences = [
            f"its {name} is {state[name]!r}, not {value!r}"
            for name, value in self._identity.items()
            if state[name] != value
        ]
        if differences:
            what = "other data" if state["fingerprint"] != self._identity["fingerprint"] else None
            raise MismatchError(
                f"The state is from {what or 'another order'}: {'; '.join(differences)}.",
                "state_mismatch",
            )
        schedule = self._schedule
        cursor = Cursor(
            whole_number("The state's epoch", state["epoch"]),
            whole_number("The state's position", state["position"], 0, schedule.records - 1),
        )
        first, end = self._plan["epoch"], schedule.end_epoch
        # A wrapped last step ends a little way into the epochs that follow.
        overrun = schedule.stride - 1 if schedule.last == "wrap" else 0
        beyond = end is not None and (cursor.epoch - end) * schedule.records + cursor[1] > overrun
        if cursor.epoch < first or beyond:
            span = f"{first} onwards" if end is None else f"{first} to {end - 1}"
            raise MismatchError(
                f"The state is in epoch {cursor.epoch}, but this stream covers epochs {span}.",
                "state_mismatch",
            )
        return cursor

    def _start(self) -> Prefetcher | None:
        """The running prefetcher, or None if there is nothing to read."""
        if self._prefetcher and self._prefetcher.pid == os.getpid():
            return self._prefetcher
        if self._closed or not next(self._schedule.steps(self._cursor), None):
            return None
        frames = self._source.frames(resume_plan(self._plan, self._cursor))
        # The thread must not refer to the stream, so that dropping the stream stops it.
        build = partial(_build, self._builder, self._identity)
        self._prefetcher = Prefetcher(frames, build, self._prefetch_bytes)
        self._finalizer = weakref.finalize(self, self._prefetcher.close)
        return self._prefetcher

    def _stop(self) -> None:
        if self._prefetcher:
            self._prefetcher = None
            self._finalizer()


def resume_plan(plan: Plan, cursor: Cursor) -> Plan:
    """The same plan from a later place, ending where it did."""
    epochs = plan["epochs"]
    left = None if epochs is None else plan["epoch"] + epochs - cursor.epoch
    return {**plan, **cursor._asdict(), "epochs": left}


def cursor_after(frame: Frame) -> Cursor:
    return Cursor(int(frame.metadata["next_epoch"]), int(frame.metadata["next_position"]))


def _state(identity: dict[str, Any], cursor: Cursor) -> dict[str, Any]:
    return {**identity, "epoch": cursor.epoch, "position": cursor.position}


def _build(builder: BatchBuilder, identity: dict[str, Any], frame: Frame) -> Batch:
    batch = builder.build(frame)
    batch.state = _state(identity, cursor_after(frame))
    return batch
