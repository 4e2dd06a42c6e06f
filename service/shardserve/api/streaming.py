"""A response that builds batches ahead on threads, and no faster than they are read."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from itertools import islice

from fastapi import Response
from starlette.types import Receive, Scope, Send

from shardserve.pipeline.job import Job
from shardserve_client.errors import ShardserveError, UnavailableError
from shardserve_client.schedule import Cursor, Step
from shardserve_client.wire import Piece

from . import metrics
from .body import Body
from .frames import Encoder
from .redaction import redacted_error
from .workshop import Run, Task, Workshop

_RUN_SECONDS = 0.02

MAX_STREAM_BYTES = "shardserve.max_stream_bytes"
"""A key of the scope, for a host that buffers all that is sent, however slowly it is read."""

logger = logging.getLogger("shardserve")


def _build_run(encoder: Encoder, steps: Sequence[Step], previous: Cursor, queued: float) -> Run:
    run, began = Run(previous), time.perf_counter()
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
        with self._workshop.admitting():
            max_bytes = scope.get(MAX_STREAM_BYTES, math.inf)
            sending = asyncio.create_task(self._send(Body(scope, send), send, max_bytes))
            listening = asyncio.create_task(_until_disconnected(receive))
            try:
                await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
            finally:
                listening.cancel()
                if not sending.cancel():
                    sending.result()

    async def _send(self, body: Body, send: Send, max_bytes: float) -> None:
        end, error, steps, size = self._job.start, None, 0, 0
        start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
        try:
            async with aclosing(self._runs()) as runs:
                async for run in runs:
                    if size >= max_bytes:
                        raise _too_long(steps)
                    if run.steps and not steps:
                        await send(start)
                    if not await self._write(body, run.pieces):
                        return
                    end, steps, size = run.end, steps + run.steps, size + run.size
                    if run.error:
                        raise run.error
                    if self._workshop.is_closing:
                        raise UnavailableError("The server is shutting down.", "shutting_down")
        except ShardserveError as caught:
            if not steps:
                raise  # Nothing is sent yet, so it can have its own status.
            error = redacted_error(caught)
            metrics.errors.labels(error.code).inc()
        if not steps:
            await send(start)
        if await self._write(body, self._encoder.last(error, end)):
            await body.end()

    async def _write(self, body: Body, pieces: list[Piece]) -> bool:
        began = time.perf_counter()
        if is_sent := await body.write(pieces, self._workshop.patience):
            metrics.sent_bytes.inc(sum(map(len, pieces)))
        metrics.sending_seconds.inc(time.perf_counter() - began)
        return is_sent

    async def _runs(self) -> AsyncGenerator[Run, None]:
        """Each holds its memory until the next is asked for."""
        shop, steps, previous = self._workshop, self._job.steps(), self._job.start
        tasks: deque[Task] = deque()
        length, size = 1, 0  # Of the next run: its steps, and its bytes once there is a guess.
        try:
            while True:
                while not tasks or (size and len(tasks) < shop.depth and shop.can_spare(size)):
                    if not (taken := await self._take(steps, length)):
                        break
                    work = partial(_build_run, self._encoder, taken, previous, time.perf_counter())
                    tasks.append(shop.submit(work, size))
                    previous = taken[-1].after
                if not tasks:
                    return
                yield (run := await tasks[0].result)
                shop.release(tasks.popleft())
                fullness = max(run.size / shop.run_bytes(), run.seconds / _RUN_SECONDS, 0.25)
                length = max(1, round(run.steps / fullness))
                size = run.size * length // run.steps
        finally:
            for task in reversed(tasks):
                shop.release(task)

    async def _take(self, steps: Iterator[Step], count: int) -> list[Step]:
        if not self._job.plan.pack:
            return list(islice(steps, count))
        return await asyncio.to_thread(list, islice(steps, count))  # Packing reads records.


def _too_long(steps: int) -> UnavailableError:
    return UnavailableError(
        f"This host sends a stream in parts, and this one ends after {steps} batches. Ask again, "
        "with `skip` past them, for the rest.",
        "stream_too_long",
    )


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
