"""A request's work, run on the executor for as long as somebody waits for it."""

import asyncio
import hashlib
import re
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from shardserve.execution.executor import Task, executor
from shardserve_client.errors import UnavailableError

T = TypeVar("T")

MAX_GRACE_SECONDS = 60.0
_MIN_GRACE_SECONDS = 5.0


class Computing(UnavailableError):
    """The work goes on, and the same request will find it further on."""

    code = "computing"


@dataclass
class _Polled:
    """A task that outlives the requests that ask for it, by a grace period."""

    task: Task[Any]
    began: float
    deadline: float = 0
    requests: int = 0


_polled: dict[Hashable, _Polled] = {}


def preferred_wait(request: Request) -> float | None:
    """The seconds in RFC 7240's `Prefer: wait=N`."""
    found = re.search(r"\bwait=([0-9]{1,6}(\.[0-9]+)?)", request.headers.get("Prefer", ""))
    return float(found[1]) if found else None


async def run(
    request: Request,
    work: Callable[[], T],
    wait: float | None = None,
    key: Hashable = None,
    grace: float = _MIN_GRACE_SECONDS,
) -> T:
    """The result of the work, which is cancelled if the client disconnects.

    After `wait` seconds this raises Computing, and the work goes on while requests with the same
    `key` keep coming; by default, the very same request. Between two of them it allows `grace`
    seconds, or twice the time since the first began to arrive, up to a minute.
    """
    if wait is None:
        key = object()
    elif key is None:
        asked = request.state.grant.token_digest, request.url.path, request.url.query
        key = request.app, *asked, hashlib.sha256(await request.body()).digest()
    # The next request's body will take as long to arrive as this one's did.
    began = getattr(request.state, "began", time.monotonic())
    polled = _polled[key] = _polled.get(key) or _Polled(executor.submit(work), began)
    polled.requests += 1
    listening = asyncio.ensure_future(until_disconnected(request.receive))
    try:
        await until_done(polled.task.future, listening, timeout=wait)
        if polled.task.future.done():
            polled.deadline = 0
            result: T = polled.task.future.result()
            return result
        if listening.done():
            raise ClientDisconnect
        if not polled.deadline:  # A result that waits for the next request must hold no memory.
            polled.task.future.add_done_callback(lambda _: executor.release(polled.task))
        now = time.monotonic()
        polled.deadline = now + min(max(grace, 2 * (now - polled.began)), MAX_GRACE_SECONDS)
        raise Computing("The response is still being computed; ask again.")
    finally:
        listening.cancel()
        polled.requests -= 1
        _expire(key, polled)


def _expire(key: Hashable, polled: _Polled) -> None:
    if polled.requests or _polled.get(key) is not polled:
        return
    if (left := polled.deadline - time.monotonic()) > 0:
        asyncio.get_running_loop().call_later(left, _expire_unless_renewed, key, polled.deadline)
    else:
        executor.release(_polled.pop(key).task)


def _expire_unless_renewed(key: Hashable, deadline: float) -> None:
    if (polled := _polled.get(key)) and polled.deadline == deadline:
        _expire(key, polled)


async def until_done(
    future: Future[Any], *others: asyncio.Future[Any], timeout: float | None = None
) -> None:
    """Wait for an executor's future, or for any of the others, and raise none of their errors."""
    loop = asyncio.get_running_loop()
    done = loop.create_future()

    def finish() -> None:
        if not done.done():
            done.set_result(None)

    future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(finish))
    if others:
        await asyncio.wait([done, *others], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    else:
        await done


async def until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
