"""A response that builds batches ahead on threads, and no faster than they are read."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import islice

from fastapi import Response
from starlette.types import Receive, Scope, Send

from shardserve.pipeline.job import Job
from shardserve.settings import Settings
from shardserve_client.columns import reuse_freed_memory
from shardserve_client.errors import ShardserveError, UnavailableError
from shardserve_client.schedule import Cursor, Step
from shardserve_client.wire import Piece

from . import metrics
from .frames import Encoder
from .protocol import Body

# Each trip to a thread and to the socket has a fixed cost, so small batches share one.
_RUN_BYTES = 2 << 20
_RUN_SECONDS = 0.02
_SHORT_PATIENCE = 2.0

logger = logging.getLogger("shardserve")


class Workshop:
    """The threads and the memory that all streams share."""

    def __init__(self, settings: Settings) -> None:
        reuse_freed_memory()
        self.pool = ThreadPoolExecutor(settings.threads, "shardserve-build")
        self.depth = settings.threads + 1
        self.free_bytes = int(settings.stream_memory)
        self.open_streams = 0
        self.is_closing = False
        self._settings = settings

    def require_room(self) -> None:
        if self.open_streams >= self._settings.max_streams:
            raise UnavailableError(
                f"The server has its limit of {self.open_streams:,} streams open.",
                "too_many_streams",
            )

    def patience(self) -> float:
        """How long a reader may pause. Paused readers give up their memory when it runs out."""
        seconds = self._settings.stall_seconds
        return min(seconds, _SHORT_PATIENCE) if self.free_bytes < 0 else seconds


@dataclass
class _Run:
    """Consecutive batches, encoded; up to the first that failed, if one did."""

    end: Cursor
    pieces: list[Piece] = field(default_factory=list)
    steps: int = 0
    size: int = 0
    seconds: float = 0
    error: ShardserveError | None = None


def _build_run(encoder: Encoder, steps: Sequence[Step], previous: Cursor, queued: float) -> _Run:
    run, began = _Run(previous), time.perf_counter()
    try:
        for step in steps:
            run.pieces += encoder.batch(step, run.end)
            run.end, run.steps = step.after, run.steps + 1
    except ShardserveError as error:
        run.error = error
    except Exception as error:
        logger.exception("Building a batch failed.")
        run.error = ShardserveError(f"The server failed to build a batch: {error!r}.")
    run.size, run.seconds = sum(map(len, run.pieces)), time.perf_counter() - began
    metrics.report_building(began - queued, run.seconds)
    return run


class BatchResponse(Response):
    def __init__(self, job: Job, encoder: Encoder, workshop: Workshop) -> None:
        self._job = job
        self._encoder = encoder
        self._workshop = workshop
        self.background = None
        self.status_code = 200
        self.raw_headers = [
            (b"content-type", encoder.media_type.encode()),
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._workshop.require_room()
        self._workshop.open_streams += 1
        metrics.open_streams.inc()
        sending = asyncio.create_task(self._send(Body(scope, send), send))
        listening = asyncio.create_task(_until_disconnected(receive))
        try:
            await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._workshop.open_streams -= 1
            metrics.open_streams.dec()
            listening.cancel()
            if not sending.cancel():
                sending.result()

    async def _send(self, body: Body, send: Send) -> None:
        async with aclosing(self._runs()) as runs:
            run = await anext(runs, None) or _Run(self._job.start)
            if run.error and not run.steps:
                raise run.error  # Nothing is sent yet, so it can have its own status.
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while True:
                if not await self._write(body, run.pieces):
                    return
                if self._workshop.is_closing and not run.error:
                    run.error = UnavailableError("The server is shutting down.", "shutting_down")
                try:
                    if run.error or not (following := await anext(runs, None)):
                        break
                except ShardserveError as error:
                    run.error = error
                    break
                run = following
        if run.error:
            metrics.errors.labels(run.error.code).inc()
        if await self._write(body, self._encoder.last(run.error, run.end)):
            await body.end()

    async def _write(self, body: Body, pieces: list[Piece]) -> bool:
        began = time.perf_counter()
        if is_sent := await body.write(pieces, self._workshop.patience):
            metrics.sent_bytes.inc(sum(map(len, pieces)))
        metrics.sending_seconds.inc(time.perf_counter() - began)
        return is_sent

    async def _runs(self) -> AsyncGenerator[_Run, None]:
        """One run may always be in hand, so that no stream starves; more, while memory lasts."""
        shop, loop = self._workshop, asyncio.get_running_loop()
        steps, previous = self._job.steps(), self._job.start
        pending: deque[tuple[asyncio.Future[_Run], int]] = deque()
        length, size = 1, 0  # Of the next run: its steps, and its bytes once there is a guess.
        try:
            while True:
                while not pending or (len(pending) < shop.depth and 0 < size <= shop.free_bytes):
                    if not (taken := await self._take(steps, length)):
                        break
                    work = loop.run_in_executor(
                        shop.pool, _build_run, self._encoder, taken, previous, time.perf_counter()
                    )
                    pending.append((work, size))
                    shop.free_bytes -= size
                    previous = taken[-1].after
                if not pending:
                    return
                work, guessed = pending[0]
                run = await work
                pending[0] = work, run.size
                shop.free_bytes += guessed - run.size
                yield run
                shop.free_bytes += pending.popleft()[1]
                fullness = max(run.size / _RUN_BYTES, run.seconds / _RUN_SECONDS, 0.25)
                length = max(1, round(run.steps / fullness)) if shop.free_bytes > 0 else 1
                size = run.size * length // run.steps
        finally:
            for work, reserved in pending:
                work.cancel()
                shop.free_bytes += reserved

    async def _take(self, steps: Iterator[Step], count: int) -> list[Step]:
        if not self._job.plan.pack:
            return list(islice(steps, count))
        return await asyncio.to_thread(list, islice(steps, count))  # Packing reads records.


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
