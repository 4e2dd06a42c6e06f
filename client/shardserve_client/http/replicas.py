"""One stream read from several replicas at once.

The steps are cut into runs, and a thread for each replica asks for the next run that needs a
reader. A run whose reader fails goes to another, from the exact step. A run that is overdue gets
a second reader, and whoever finishes first wins: that needs no judgement of what is slow, and
cannot starve a stream whose replicas are all slow. The loser rests, for longer each time.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..core.source import Plan
from ..core.state import bookmark_after, bookmark_of, resume_plan
from ..core.wire import Frame
from .connection import Connection
from .exchange import Exchange
from .retry import FAULTS, Retrier, is_about_the_server

_RUN_BYTES = 16 << 20
_RUN_SECONDS = 0.5
_MAX_RUN_STEPS = 256
_GRACE_SECONDS = 0.25
_POLL_SECONDS = 0.05
_MAX_REST_SECONDS = 16.0


@dataclass(eq=False)
class _Replica:
    connection: Connection
    exchange: Exchange | None = None
    claimed_at: float = 0
    retry_at: float = 0
    rest_until: float = 0
    losses: int = 0
    step_seconds: float | None = None

    @property
    def url(self) -> str:
        return self.connection.address.url


@dataclass(eq=False)
class _Run:
    """Steps up to `stop`, of which those before `next` have arrived."""

    next: int
    stop: int
    frames: deque[Frame] = field(default_factory=deque)
    readers: list[_Replica] = field(default_factory=list)
    is_done: bool = False
    error: BaseException | None = None


class SpreadFrames:
    def __init__(
        self,
        connections: Sequence[Connection],
        plan: Plan,
        retry_seconds: float,
        takes_pins: bool = True,
    ) -> None:
        self._plan, self._takes_pins = plan, takes_pins
        self._every: int = plan.get("every", 1)
        self._replicas = [_Replica(connection) for connection in connections]
        self._retrier = Retrier([replica.url for replica in self._replicas], retry_seconds)
        self._runs: deque[_Run] = deque()
        self._run_steps = 2
        self._planned = self._given = 0
        self._limit: float = plan.get("steps") or math.inf
        self._last_given: Frame | None = None
        self._error: BaseException | None = None
        self._closed = False
        self._lock = threading.RLock()
        self._arrived, self._wanted = (
            threading.Condition(self._lock),
            threading.Condition(self._lock),
        )

    def __iter__(self) -> Iterator[Frame]:
        threads = [
            threading.Thread(None, self._serve, "shardserve-replica", (replica,), daemon=True)
            for replica in self._replicas
        ]
        for thread in threads:
            thread.start()
        try:
            yield from iter(self._next, None)
        finally:
            self.abort()
            deadline = time.monotonic() + 1
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def abort(self) -> None:
        with self._lock:
            self._closed = True
            for replica in self._replicas:
                if replica.exchange:
                    replica.exchange.abort()
            self._arrived.notify_all()
            self._wanted.notify_all()

    def _next(self) -> Frame | None:
        with self._lock:
            while not self._closed and self._given < self._limit:
                run = self._runs[0] if self._runs else None
                if run and run.frames:
                    frame = run.frames.popleft()
                    self._given, self._last_given = self._given + 1, Frame(frame.metadata)
                    return frame
                if run and run.is_done:
                    if run.error:
                        raise run.error
                    self._runs.popleft()
                    self._wanted.notify_all()
                elif self._error:
                    raise self._error
                else:
                    self._arrived.wait()
            return None

    def _serve(self, replica: _Replica) -> None:
        while True:
            with self._lock:
                while not (self._closed or self._error) and not (run := self._choose(replica)):
                    self._wanted.wait(_POLL_SECONDS)
                if self._closed or self._error:
                    return
                assert run
                exchange = Exchange(replica.connection, self._plan_for(run), self._takes_pins)
                replica.exchange, replica.claimed_at = exchange, time.monotonic()
                run.readers.append(replica)
                first = run.next
                self._wanted.notify_all()
            self._read(replica, run, exchange, first)

    def _choose(self, replica: _Replica) -> _Run | None:
        now = time.monotonic()
        ready = [r for r in self._replicas if r.retry_at <= now]
        # A slow replica rests only while there is a healthy one.
        if any(r.rest_until <= now and r.url not in self._retrier.faults for r in ready):
            ready = [r for r in ready if r.rest_until <= now]
        idle = [r for r in ready if not r.exchange]
        if replica is not min(idle, key=lambda r: r.claimed_at, default=None):
            return None
        known = [r.step_seconds for r in self._replicas if r.step_seconds]
        pace = replica.step_seconds or min(known, default=_GRACE_SECONDS / 2)
        for run in self._runs:
            waited = now - run.readers[-1].claimed_at if run.readers else math.inf
            if not run.is_done and waited > _GRACE_SECONDS + 3 * pace * self._run_steps:
                return run
        if len(self._runs) > len(self._replicas) or self._planned >= self._limit:
            return None
        start, self._planned = self._planned, int(min(self._planned + self._run_steps, self._limit))
        self._runs.append(_Run(start, self._planned))
        return self._runs[-1]

    def _plan_for(self, run: _Run) -> Plan | None:
        """Counted from the last step given, so that the server has little to pass over."""
        last = self._last_given
        base = bookmark_after(last, self._every) if last else bookmark_of(self._plan)
        skip = base.skip + (run.next - self._given) * self._every
        plan = resume_plan(self._plan, base._replace(skip=skip))
        return plan and {**plan, "steps": run.stop - run.next}

    def _read(self, replica: _Replica, run: _Run, exchange: Exchange, first: int) -> None:
        number, size, error = first, 0, None
        try:
            for frame in exchange:
                size = frame.size
                with self._lock:
                    self._retrier.progressed(replica.url)
                    if number == run.next:
                        frame.retries = self._retrier.take_count()
                        run.frames.append(frame)
                        run.next += 1
                        self._arrived.notify()
                number += 1
        except BaseException as caught:
            error = caught
        with self._lock:
            if exchange.is_aborted:
                pass
            elif isinstance(error, FAULTS) and is_about_the_server(error):
                self._fail(replica, error)
            else:
                self._finish(replica, run, error)
                if number > first and not error:
                    self._pace(replica, number - first, size)
            run.readers.remove(replica)
            replica.exchange = None
            self._arrived.notify()
            self._wanted.notify_all()

    def _fail(self, replica: _Replica, error: Exception) -> None:
        try:
            replica.retry_at = time.monotonic() + self._retrier.pause_after(replica.url, error)
        except FAULTS as final:
            self._error = final

    def _finish(self, winner: _Replica, run: _Run, error: BaseException | None) -> None:
        self._retrier.progressed(winner.url)
        run.is_done, run.error, winner.losses = True, error, 0
        if not error and run.next < run.stop:
            self._limit = min(self._limit, run.next)
        for reader in run.readers:
            if reader is not winner and reader.exchange:
                reader.exchange.abort()
                if reader.claimed_at < winner.claimed_at:
                    rest = min(2.0 ** min(reader.losses, 10), _MAX_REST_SECONDS)
                    reader.rest_until, reader.losses = time.monotonic() + rest, reader.losses + 1

    def _pace(self, replica: _Replica, steps: int, step_bytes: int) -> None:
        """Longer runs cost fewer requests; shorter ones, less memory and less waiting."""
        replica.step_seconds = max(time.monotonic() - replica.claimed_at, 1e-6) / steps
        most = min(_RUN_BYTES / max(step_bytes, 1), _RUN_SECONDS / replica.step_seconds)
        self._run_steps = max(1, int(min(most, 2 * self._run_steps, _MAX_RUN_STEPS)))
