"""The client for asyncio. It shares the background reader, so the event loop never parses."""

import asyncio
import copy
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from .client import Client
from .core.batch import Batch
from .core.schema import Schema
from .core.stages import UNCOUNTED
from .core.statistics import Statistics
from .dataset import Dataset, is_one_index
from .errors import UnavailableError
from .prefetch import Stage
from .specs import Output, Spec
from .stats import Stats
from .stream import Stream, start_reading

_POLL_SECONDS = 0.25
"""The longest that a thread waits on behalf of a task, which may have been cancelled."""


class _Draft(Dataset):
    """A dataset that makes no request, and assumes what only the server can tell.

    Its streams check arguments and states as the real ones do, but must not be read.
    """

    def __init__(self, dataset: Dataset) -> None:
        vars(self).update(vars(dataset))
        self.has_assumed = self._count is None
        if self._count is None:
            self._count = UNCOUNTED

    def _probe(self, specs: Mapping[str, Spec]) -> dict[str, Output]:
        self.has_assumed = True
        return {}

    def _find_transforms(self, names: set[str]) -> None:
        self.has_assumed = True


class AsyncStream:
    """`Stream`, for `async for`. Cancelling a wait loses no batch.

    Making one asks the server nothing. Await it, or enter it, before asking for its `len`.
    """

    def __init__(self, dataset: Dataset, open_stream: Callable[[Dataset], Stream]) -> None:
        draft = _Draft(dataset)
        self._stream = open_stream(draft)
        self._open = partial(open_stream, dataset) if draft.has_assumed else None
        """What makes the real stream, while `_stream` is a draft's."""
        self._stages: list[Stage] = []
        self._loaded: Mapping[str, Any] | None = None
        self._closed, self._wait_seconds = False, 0.0

    def __await__(self) -> Generator[Any, None, Self]:
        if self._open:
            self._adopt((yield from asyncio.to_thread(self._open).__await__()))
        return self

    @property
    def error_count(self) -> int:
        return self._stream.error_count

    @property
    def stats(self) -> Stats:
        stats = self._stream.stats
        return replace(stats, wait_seconds=stats.wait_seconds + self._wait_seconds)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        await asyncio.sleep(0)  # Other tasks get a turn even when batches are always ready.
        if not self._closed:
            await self
        began = time.perf_counter()
        while (prefetcher := start_reading(self._stream)) and not prefetcher.wait(0):
            await asyncio.to_thread(prefetcher.wait, _POLL_SECONDS)
        self._wait_seconds += time.perf_counter() - began
        if (batch := next(self._stream, None)) is None:
            raise StopAsyncIteration
        return batch

    def __len__(self) -> int:
        if self._open:
            self._adopt(self._open())
        return len(self._stream)

    def __bool__(self) -> bool:
        return True

    async def __aenter__(self) -> Self:
        return await self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def map(self, function: Callable[[Batch], Any], workers: int = 1) -> Self:
        """As `Stream.map`: `function` is an ordinary one, and runs on threads."""
        self._stream.map(function, workers)
        self._stages.append(Stage(function, workers))
        return self

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)
        self._loaded = dict(state)

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._stream.close)

    aclose = close

    def _adopt(self, stream: Stream) -> None:
        """Replace the draft's stream, keeping what was done to it. Another task may be first."""
        if self._open:
            stream.load_state_dict(self._loaded or self.state_dict())
            for stage in self._stages:
                stream.map(*stage)
            if self._closed:
                stream.close()
            self._stream, self._open = stream, None


class AsyncDataset:
    """`Dataset`, whose `ds[i]` is awaited and whose batches come by `async for`.

    Making a view asks the server nothing. Await it to learn its size, or its errors, without
    blocking the event loop as `len` would.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = copy.copy(dataset)
        self._dataset._defers_counting = True

    def __await__(self) -> Generator[Any, None, Self]:
        yield from asyncio.to_thread(len, self._dataset).__await__()
        return self

    @property
    def name(self) -> str:
        return self._dataset.name

    @property
    def fingerprint(self) -> str:
        return self._dataset.fingerprint

    @property
    def schema(self) -> Schema:
        return self._dataset.schema

    @property
    def class_names(self) -> dict[str, list[str]]:
        return self._dataset.class_names

    def __len__(self) -> int:
        return len(self._dataset)

    def __repr__(self) -> str:
        if self._dataset._count is None:
            return f"<AsyncDataset {self.name!r}: a view that has not been counted>"
        return repr(self._dataset).replace("<", "<Async", 1)

    def __getitem__(self, index: Any) -> Any:
        """A record, to be awaited; or a view."""
        if is_one_index(index):
            return asyncio.to_thread(self._dataset.__getitem__, index)
        return AsyncDataset(self._dataset[index])

    __iter__ = None  # Python would otherwise count up through __getitem__ for ever.

    def where(self, expression: str) -> "AsyncDataset":
        return AsyncDataset(self._dataset.where(expression))

    def sample(self, fraction: float, among: str | None = None, seed: int = 0) -> "AsyncDataset":
        return AsyncDataset(self._dataset.sample(fraction, among, seed))

    def split(
        self, fractions: Mapping[str, float], seed: int = 0, by: str | None = None
    ) -> dict[str, "AsyncDataset"]:
        parts = self._dataset.split(fractions, seed, by)
        return {name: AsyncDataset(part) for name, part in parts.items()}

    def skip(self, count: int) -> "AsyncDataset":
        return AsyncDataset(self._dataset.skip(count))

    def take(self, count: int) -> "AsyncDataset":
        return AsyncDataset(self._dataset.take(count))

    def rename(self, names: Mapping[str, str | None]) -> "AsyncDataset":
        return AsyncDataset(self._dataset.rename(names))

    def windows(
        self,
        ranges: Mapping[str, Sequence[int]],
        stride: int = 1,
        edges: Literal["repeat", "zeros", "drop"] = "repeat",
    ) -> "AsyncDataset":
        return AsyncDataset(self._dataset.windows(ranges, stride, edges))

    def chunks(
        self,
        features: str | Sequence[str],
        length: int,
        separator: float | Mapping[str, float] | None = None,
        overlap: int = 0,
    ) -> "AsyncDataset":
        return AsyncDataset(self._dataset.chunks(features, length, separator, overlap))

    def specs(self) -> dict[str, Spec]:
        return self._dataset.specs()

    async def statistics(self, name: str, shape: Any = None) -> Statistics:
        return await asyncio.to_thread(self._dataset.statistics, name, shape)

    def batches(self, *arguments: Any, **options: Any) -> AsyncStream:
        """Takes what `Dataset.batches` takes."""
        return AsyncStream(self._dataset, lambda dataset: dataset.batches(*arguments, **options))


class AsyncClient:
    """`Client`, with the same arguments, whose methods are awaited."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._client = Client(*arguments, **options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def datasets(self) -> list[str]:
        return await asyncio.to_thread(self._client.datasets)

    async def dataset(
        self,
        name: str,
        fingerprint: str | None = None,
        *,
        state: Any = None,
        wait: float | None = None,
    ) -> AsyncDataset:
        began = time.monotonic()
        while True:
            try:
                found = await asyncio.to_thread(
                    self._client.dataset, name, fingerprint, state=state, wait=_POLL_SECONDS
                )
                return AsyncDataset(found)
            except UnavailableError as error:
                late = wait is not None and time.monotonic() - began >= wait
                if error.code != "indexing" or late:
                    raise

    async def close(self) -> None:
        self._client.close()

    aclose = close
