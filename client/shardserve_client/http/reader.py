"""The resuming reader: one plan's frames, in order, from any number of replicas.

The steps are cut into runs, and each replica asks for the next run that nobody is reading. A
run whose request fails is asked for again, from the exact step. An overdue run is hedged with a
second request, and the first to finish wins: that needs no judgement of what is slow, and cannot
starve a stream whose servers are all slow. The loser backs off, for longer each time.

A lone replica takes all the steps as one run, on the caller's thread. Several have a thread
each.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..core import wire
from ..core.columns import reuse_freed_memory
from ..core.plan import Plan, ResumePoint
from ..stats import ReceivedFrame
from .channel import Channel
from .endpoint import Endpoint
from .retry import FAULTS, Retrier, is_about_the_server

_RUN_BYTES = 16 << 20
_RUN_SECONDS = 0.5
_MAX_RUN_STEPS = 256
_GRACE_SECONDS = 0.25
_POLL_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 16.0


@dataclass(eq=False)
class _Run:
    """The steps up to `stop`, of which those before `next` have arrived."""

    next: int
    stop: float
    frames: deque[ReceivedFrame] = field(default_factory=deque)
    replicas: list["_Replica"] = field(default_factory=list)
    is_done: bool = False
    error: Exception | None = None


@dataclass(eq=False)
class _Replica:
    """A channel to a server, with a record of how its runs have gone."""

    channel: Channel
    is_busy: bool = False
    claimed_at: float = 0
    retry_at: float = 0
    backoff_until: float = 0
    losses: int = 0
    step_seconds: float | None = None


class Reader:
    """A plan's frames, from the servers at `endpoints`. It is iterated once."""

    def __init__(
        self, endpoints: Sequence[Endpoint], plan: Plan, retry_seconds: float, takes_pins: bool
    ) -> None:
        reuse_freed_memory()
        self._plan = plan
        self._replicas = [_Replica(Channel(e, takes_pins)) for e in endpoints]
        self._retrier = Retrier(endpoints, retry_seconds)
        self._runs: deque[_Run] = deque()
        self._run_steps = 2 if len(endpoints) > 1 else math.inf
        self._limit = plan.steps or math.inf
        self._planned: float = 0
        self._delivered = 0
        self._last_metadata: dict[str, str] | None = None
        self._error: Exception | None = None
        self._closed = False
        self._lock = threading.RLock()
        self._arrived = threading.Condition(self._lock)
        self._wanted = threading.Condition(self._lock)

    def __iter__(self) -> Iterator[wire.Frame]:
        threads = []
        try:
            if len(self._replicas) == 1:  # Nothing is shared, so a frame needs no lock or queue.
                for run, number, frame in self._read(self._replicas[0]):
                    self._accept(self._replicas[0], run, number, frame)
                    yield self._deliver(run)
            else:
                for replica in self._replicas:
                    name, arguments = "shardserve-reader", (replica,)
                    thread = threading.Thread(None, self._read_ahead, name, arguments, daemon=True)
                    thread.start()
                    threads.append(thread)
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
                replica.channel.abort()
            self._arrived.notify_all()
            self._wanted.notify_all()

    def _next(self) -> wire.Frame | None:
        """The next frame, once it has arrived. An error comes after the frames before it."""
        with self._lock:
            while not self._closed and self._delivered < self._limit:
                run = self._runs[0] if self._runs else None
                if run and run.frames:
                    return self._deliver(run)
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

    def _accept(self, by: _Replica, run: _Run, number: int, frame: ReceivedFrame) -> None:
        self._retrier.progressed(by.channel.endpoint.url)
        if number == run.next:  # Otherwise a hedged request has already brought it.
            frame.retries = self._retrier.take_count()
            run.frames.append(frame)
            run.next += 1

    def _deliver(self, run: _Run) -> wire.Frame:
        frame = run.frames.popleft()
        self._delivered, self._last_metadata = self._delivered + 1, frame.metadata
        return frame

    def _read_ahead(self, replica: _Replica) -> None:
        for run, number, frame in self._read(replica):
            with self._lock:
                self._accept(replica, run, number, frame)
                self._arrived.notify()

    def _read(self, replica: _Replica) -> Iterator[tuple[_Run, int, ReceivedFrame]]:
        """Each frame that a replica brings, with its run and the number of its step."""
        while claim := self._claim(replica):
            run, first, plan = claim
            steps, size, error = 0, 0, None
            try:
                for frame in replica.channel.frames(plan):
                    yield run, first + steps, frame
                    steps, size = steps + 1, frame.plain_size
            except Exception as caught:
                error = caught
            with self._lock:
                run.replicas.remove(replica)
                replica.is_busy = False
                if replica.channel.is_aborted:
                    pass
                elif isinstance(error, FAULTS) and is_about_the_server(error):
                    self._fail(replica, error)
                else:
                    self._finish(replica, run, error)
                    if steps and not error:
                        self._pace(replica, steps, size)
                self._arrived.notify()
                self._wanted.notify_all()

    def _claim(self, replica: _Replica) -> tuple[_Run, int, Plan] | None:
        """Wait for a run to read, and give its first missing step and a plan from there on."""
        with self._lock:
            while not (self._closed or self._error):
                if self._planned >= self._limit and all(run.is_done for run in self._runs):
                    break
                if run := self._choose(replica):
                    replica.is_busy, replica.channel.is_aborted = True, False
                    replica.claimed_at = time.monotonic()
                    run.replicas.append(replica)
                    self._wanted.notify_all()
                    return run, run.next, self._plan_for(run)
                pause = replica.retry_at - time.monotonic()
                self._wanted.wait(pause if pause > 0 else _POLL_SECONDS)
            return None

    def _choose(self, replica: _Replica) -> _Run | None:
        now, faults = time.monotonic(), self._retrier.faults
        ready = [c for c in self._replicas if c.retry_at <= now]
        # A slow replica backs off only while there is a healthy one.
        if any(c.backoff_until <= now and c.channel.endpoint.url not in faults for c in ready):
            ready = [c for c in ready if c.backoff_until <= now]
        idle = [c for c in ready if not c.is_busy]
        if replica is not min(idle, key=lambda c: c.claimed_at, default=None):
            return None
        known = [c.step_seconds for c in self._replicas if c.step_seconds]
        pace = replica.step_seconds or min(known, default=_GRACE_SECONDS / 2)
        overdue = now - _GRACE_SECONDS - 3 * pace * self._run_steps
        for run in self._runs:
            if not run.is_done and all(c.claimed_at < overdue for c in run.replicas):
                return run
        if len(self._runs) > len(self._replicas) or self._planned >= self._limit:
            return None
        start, self._planned = int(self._planned), min(self._planned + self._run_steps, self._limit)
        self._runs.append(_Run(start, self._planned))
        return self._runs[-1]

    def _plan_for(self, run: _Run) -> Plan:
        """A plan that begins after the last step delivered, so the server has little to skip."""
        plan, last = self._plan, self._last_metadata
        base = ResumePoint.after(last, plan.every) if last else plan.start
        start = base._replace(skip=base.skip + (run.next - self._delivered) * plan.every)
        steps = None if run.stop == math.inf else int(run.stop) - run.next
        return replace(plan, start=start, steps=steps)

    def _fail(self, replica: _Replica, error: Exception) -> None:
        try:
            pause = self._retrier.pause_after(replica.channel.endpoint.url, error)
            replica.retry_at = time.monotonic() + pause
        except FAULTS as final:
            self._error = final

    def _finish(self, winner: _Replica, run: _Run, error: Exception | None) -> None:
        self._retrier.progressed(winner.channel.endpoint.url)
        run.is_done, run.error, winner.losses = True, error, 0
        if not error and run.next < run.stop:
            self._limit = min(self._limit, run.next)
        for loser in run.replicas:
            loser.channel.abort()
            if loser.claimed_at < winner.claimed_at:
                backoff = min(2.0 ** min(loser.losses, 10), _MAX_BACKOFF_SECONDS)
                loser.backoff_until, loser.losses = time.monotonic() + backoff, loser.losses + 1

    def _pace(self, replica: _Replica, steps: int, step_bytes: int) -> None:
        """Size the next runs. Longer ones cost fewer requests; shorter, less memory and waiting."""
        replica.step_seconds = max(time.monotonic() - replica.claimed_at, 1e-6) / steps
        most = min(_RUN_BYTES / max(step_bytes, 1), _RUN_SECONDS / replica.step_seconds)
        self._run_steps = max(1, int(min(most, 2 * self._run_steps, _MAX_RUN_STEPS)))
