"""A stream of batches as a response, built no faster than it is read."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence

from fastapi import Response
from starlette.types import Receive, Scope, Send

from shardserve.catalog.shutdown import shutting_down
from shardserve.execution.executor import executor
from shardserve.pipeline.job import Job
from shardserve.pipeline.runs import Run, Runs
from shardserve.settings import Settings
from shardserve_client.core.columns import reuse_freed_memory
from shardserve_client.core.schedule import Cursor, Step
from shardserve_client.core.wire import Piece
from shardserve_client.errors import ShardserveError, UnavailableError

from . import allocator, metrics
from .body import Body, Disconnected
from .encoders.frames import Encoder
from .redaction import redacted_error
from .tasks import until_disconnected, until_done

MAX_STREAM_BYTES = "shardserve.max_stream_bytes"
"""A key of the scope, for a host that buffers all that is sent, however slowly it is read."""

_MIN_TURN_SECONDS = 0.05
_TRIM_SECONDS = 5.0

logger = logging.getLogger("shardserve")


class OpenStreams:
    """The count of an app's streams. For the event loop's thread only."""

    def __init__(self, settings: Settings) -> None:
        reuse_freed_memory()
        allocator.limit_arenas(settings.threads + 1)
        self.settings = settings
        self.is_closing = False
        self._count = 0
        self._trimming: asyncio.TimerHandle | None = None

    def require_room(self) -> None:
        if self._count >= self.settings.max_streams:
            raise UnavailableError(
                f"The server has its limit of {self._count:,} streams open.", "too_many_streams"
            )

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """A context for the whole of a stream."""
        self.require_room()
        self._count += 1
        metrics.open_streams.inc()
        try:
            yield
        finally:
            self._count -= 1
            metrics.open_streams.dec()
            if not self._trimming:
                self._trimming = asyncio.get_running_loop().call_later(_TRIM_SECONDS, self._trim)

    def run_bytes(self) -> int:
        """The largest run to aim for, so that the streams can all hold theirs."""
        return max(1, self.settings.stream_memory // max(16, 2 * self._count))

    def _trim(self) -> None:
        self._trimming = None
        executor.submit(allocator.trim)


class BatchResponse(Response):
    """A job's batches, in an encoder's format."""

    def __init__(self, job: Job, encoder: Encoder, streams: OpenStreams) -> None:
        self._job = job
        self._encoder = encoder
        self._streams = streams
        self.background = None
        self.status_code = 200
        self.raw_headers = [
            *((name.encode(), value.encode()) for name, value in encoder.headers.items()),
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        runs = Runs(self._job, self._encode, _report, scope.get(MAX_STREAM_BYTES, math.inf))
        with self._streams.opening(), contextlib.closing(runs), contextlib.suppress(Disconnected):
            sending = asyncio.create_task(self._send(runs, scope, send))
            listening = asyncio.create_task(until_disconnected(receive))
            try:
                await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
            finally:
                listening.cancel()
                if not sending.cancel():
                    sending.result()

    def _encode(self, steps: Sequence[Step], previous: Cursor) -> tuple[list[Piece], int, int]:
        pieces, count = self._encoder.batches(steps, previous)
        return pieces, count, sum(map(len, pieces))

    async def _send(self, runs: Runs[Piece], scope: Scope, send: Send) -> None:
        body = Body(scope, send, self._streams.settings.stall_seconds)
        end, error, steps = self._job.start, None, 0
        start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
        try:
            while run := await _first(runs):
                if run.steps and not steps:
                    await send(start)
                await _write(body, runs, run)
                end, steps = run.end, steps + run.steps
                if run.error:
                    raise _as_ours(run.error)
                if self._streams.is_closing:
                    raise shutting_down()
                runs.advance(self._streams.run_bytes())
            if runs.is_cut_short:
                raise _too_long(steps)
        except ShardserveError as caught:
            if not steps:
                raise  # Nothing is sent yet, so it can have its own status.
            error = redacted_error(caught)
            metrics.errors.labels(error.code).inc()
        runs.close()
        if not steps:
            await send(start)
        await body.write(self._encoder.last(error, end))
        await body.end()


async def _first(runs: Runs[Piece]) -> Run[Piece] | None:
    if not (future := runs.pending()):
        await asyncio.sleep(0)  # Or a quick reader could keep the event loop to itself.
    while future:
        await until_done(future)
        future = runs.pending()
    return runs.first()


async def _write(body: Body, runs: Runs[Piece], run: Run[Piece]) -> None:
    """Send a run. While others wait for memory, a slow reader keeps it only for a turn."""
    began = time.perf_counter()
    # Long enough that building the run again is a small part of the cost of sending it.
    turn = max(_MIN_TURN_SECONDS, 4 * run.seconds)
    turn_end, pieces = began + turn, run.pieces

    def share_memory() -> None:
        if executor.is_short_of_memory and time.perf_counter() > turn_end:
            body.suspend()
            runs.give_back()

    while not await body.write(pieces, share_memory):
        again = await _first(runs)
        turn_end, pieces = time.perf_counter() + turn, again.pieces if again else []
    metrics.sent_bytes.inc(run.size)
    metrics.sending_seconds.inc(time.perf_counter() - began)


def _report(run: Run[Piece]) -> None:
    metrics.report_building(run.queued_seconds, run.seconds)


def _as_ours(error: Exception) -> ShardserveError:
    if isinstance(error, ShardserveError):
        return error
    logger.error("Building a batch failed.", exc_info=error)
    return ShardserveError(f"The server failed to build a batch: {error!r}.")


def _too_long(steps: int) -> UnavailableError:
    return UnavailableError(
        f"This host sends a stream in parts, and this one ends after {steps} batches. Ask again, "
        "with `skip` past them, for the rest.",
        "stream_too_long",
    )
