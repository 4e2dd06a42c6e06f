"""The resuming reader: one plan's frames, in order, from any number of replicas.

The steps are cut into runs, and each replica asks for the next run that nobody is reading. A
run whose request fails is asked for again, from the exact step. An overdue run is hedged with a
second request, and the first to finish wins: that needs no judgement of what is slow, and cannot
starve a stream whose servers are all slow. The loser backs off, for longer each time.

A lone replica takes all the steps as one run, on the caller's thread. Several have a thread
for each lane. A replica has one lane, unless it says that each request begins with a wait, as for
an object store. It then has a few, so that it builds one run while it waits for the next.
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
_MAX_LANES = 24
"""In all, unless there are more replicas. Each holds a run in memory, and wakes for every other."""


@dataclass(eq=False)
class _Run:
    """The steps up to `stop`, of which those before `next` have arrived."""

    next: int
    stop: float
    frames: deque[ReceivedFrame] = field(default_factory=deque)
    lanes: list["_Lane"] = field(default_factory=list)
    is_done: bool = False
    error: Exception | None = None


@dataclass(eq=False)
class _Replica:
    """A server, with a record of how its runs have gone."""

    endpoint: Endpoint
    lanes: list["_Lane"] = field(default_factory=list)
    failed_at: float = 0
    lost_at: float = 0
    retry_at: float = 0
    backoff_until: float = 0
    losses: int = 0
    step_seconds: float | None = None


@dataclass(eq=False)
class _Lane:
    """A channel to a replica, which reads one run at a time."""

    replica: _Replica
    channel: Channel
    is_busy: bool = False
    claimed_at: float = 0

    @property
    def turn(self) -> tuple[int, float]:
        """Of the idle lanes, the least takes the next run."""
        return sum(lane.is_busy for lane in self.replica.lanes), self.claimed_at


class Reader:
    """A plan's frames, from the servers at `endpoints`. It is iterated once."""

    def __init__(
        self, endpoints: Sequence[Endpoint], plan: Plan, retry_seconds: float, takes_pins: bool
    ) -> None:
        reuse_freed_memory()
        self._plan, self._takes_pins = plan, takes_pins
        self._replicas = list(map(_Replica, endpoints))
        self._lanes_each = _MAX_LANES // len(endpoints)
        self._threads: list[threading.Thread] = []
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
        try:
            if len(self._replicas) == 1:  # Nothing is shared, so a frame needs no lock or queue.
                lane = self._add_lane(self._replicas[0])
                for run, number, frame in self._read(lane):
                    self._accept(lane, run, number, frame)
                    yield self._deliver(run)
            else:
                for lane in list(map(self._add_lane, self._replicas)):
                    self._start(lane)
            yield from iter(self._next, None)
        finally:
            self.abort()
            deadline = time.monotonic() + 1
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def abort(self) -> None:
        with self._lock:
            self._closed = True
            for lane in self._lanes:
                lane.channel.abort()
            self._arrived.notify_all()
            self._wanted.notify_all()

    @property
    def _lanes(self) -> list[_Lane]:
        return [lane for replica in self._replicas for lane in replica.lanes]

    def _add_lane(self, replica: _Replica) -> _Lane:
        lane = _Lane(replica, Channel(replica.endpoint, self._takes_pins))
        with self._lock:
            replica.lanes.append(lane)
        return lane

    def _start(self, lane: _Lane) -> None:
        thread = threading.Thread(None, self._read_ahead, "shardserve-reader", (lane,), daemon=True)
        thread.start()
        self._threads.append(thread)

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

    def _accept(self, by: _Lane, run: _Run, number: int, frame: ReceivedFrame) -> None:
        self._retrier.progressed(by.channel.endpoint.url)
        if number == run.next:  # Otherwise a hedged request has already brought it.
            frame.retries = self._retrier.take_count()
            run.frames.append(frame)
            run.next += 1

    def _deliver(self, run: _Run) -> wire.Frame:
        frame = run.frames.popleft()
        self._delivered, self._last_metadata = self._delivered + 1, frame.metadata
        return frame

    def _read_ahead(self, lane: _Lane) -> None:
        for run, number, frame in self._read(lane):
            with self._lock:
                self._accept(lane, run, number, frame)
                self._arrived.notify()
                self._widen(lane.replica, lane.channel.overlap)

    def _widen(self, replica: _Replica, wanted: int) -> None:
        while not self._closed and len(replica.lanes) < min(wanted, self._lanes_each):
            try:
                self._start(self._add_lane(replica))
            except RuntimeError:  # Out of threads. The lane would hold its turn for ever.
                replica.lanes.pop()
                self._lanes_each = 1

    def _read(self, lane: _Lane) -> Iterator[tuple[_Run, int, ReceivedFrame]]:
        """Each frame that a lane brings, with its run and the number of its step."""
        while claim := self._claim(lane):
            run, first, plan = claim
            steps, size, error = 0, 0, None
            try:
                for frame in lane.channel.frames(plan):
                    yield run, first + steps, frame
                    steps, size = steps + 1, frame.plain_size
            except Exception as caught:
                error = caught
            with self._lock:
                run.lanes.remove(lane)
                lane.is_busy = False
                if lane.channel.is_aborted:
                    pass
                elif isinstance(error, FAULTS) and is_about_the_server(error):
                    self._fail(lane, error)
                else:
                    self._finish(lane, run, error)
                    if steps and not error:
                        self._pace(lane, steps, size)
                self._arrived.notify()
                self._wanted.notify_all()

    def _claim(self, lane: _Lane) -> tuple[_Run, int, Plan] | None:
        """Wait for a run to read, and give its first missing step and a plan from there on."""
        with self._lock:
            while not (self._closed or self._error):
                if self._planned >= self._limit and all(run.is_done for run in self._runs):
                    break
                if run := self._choose(lane):
                    lane.is_busy, lane.channel.is_aborted = True, False
                    lane.claimed_at = time.monotonic()
                    run.lanes.append(lane)
                    self._wanted.notify_all()
                    return run, run.next, self._plan_for(run)
                pause = lane.replica.retry_at - time.monotonic()
                self._wanted.wait(pause if pause > 0 else _POLL_SECONDS)
            return None

    def _choose(self, lane: _Lane) -> _Run | None:
        now, faults = time.monotonic(), self._retrier.faults
        ready = [c for c in self._replicas if c.retry_at <= now]
        # A slow replica backs off only while there is a healthy one.
        if any(c.backoff_until <= now and c.endpoint.url not in faults for c in ready):
            ready = [c for c in ready if c.backoff_until <= now]
        # One lane is enough to find whether a replica has recovered.
        usable = (c.lanes[:1] if c.losses or c.endpoint.url in faults else c.lanes for c in ready)
        idle = [one for lanes in usable for one in lanes if not one.is_busy]
        if lane is not min(idle, key=lambda one: one.turn, default=None):
            return None
        known = [c.step_seconds for c in self._replicas if c.step_seconds]
        pace = lane.replica.step_seconds or min(known, default=_GRACE_SECONDS / 2)
        overdue = now - _GRACE_SECONDS - 3 * pace * self._run_steps
        for run in self._runs:
            is_late = (c.claimed_at < overdue and c.replica is not lane.replica for c in run.lanes)
            if not run.is_done and all(is_late):
                return run
        if len(self._runs) > len(self._lanes) or self._planned >= self._limit:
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

    def _fail(self, lane: _Lane, error: Exception) -> None:
        replica, url = lane.replica, lane.replica.endpoint.url
        if lane.claimed_at < replica.failed_at and url in self._retrier.faults:
            return  # Another lane has met the same fault.
        try:
            pause = self._retrier.pause_after(url, error)
            replica.failed_at = time.monotonic()
            replica.retry_at = replica.failed_at + pause
        except FAULTS as final:
            self._error = final

    def _finish(self, winner: _Lane, run: _Run, error: Exception | None) -> None:
        self._retrier.progressed(winner.channel.endpoint.url)
        run.is_done, run.error, winner.replica.losses = True, error, 0
        if not error and run.next < run.stop:
            self._limit = min(self._limit, run.next)
        for loser in run.lanes:
            loser.channel.abort()
            if (slow := loser.replica).lost_at <= loser.claimed_at < winner.claimed_at:
                backoff = min(2.0 ** min(slow.losses, 10), _MAX_BACKOFF_SECONDS)
                slow.lost_at = time.monotonic()
                slow.backoff_until, slow.losses = slow.lost_at + backoff, slow.losses + 1

    def _pace(self, lane: _Lane, steps: int, step_bytes: int) -> None:
        """Size the next runs. Longer ones cost fewer requests; shorter, less memory and waiting."""
        replica = lane.replica
        replica.step_seconds = max(time.monotonic() - lane.claimed_at, 1e-6) / steps
        most = min(_RUN_BYTES / max(step_bytes, 1), _RUN_SECONDS / replica.step_seconds)
        self._run_steps = max(1, int(min(most, 2 * self._run_steps, _MAX_RUN_STEPS)))
