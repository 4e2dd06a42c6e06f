"""The client for asyncio. It shares the background reader, so the event loop never parses."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any, Self

from .batch import Batch
from .client import Client
from .dataset import Dataset
from .errors import UnavailableError
from .schema import Schema
from .specs import Spec
from .stream import Stream

_PATIENCE = 0.25
"""The longest that a thread waits on behalf of a task, which may have been cancelled."""


class AsyncStream:
    """`Stream`, for `async for`. Cancelling a wait loses no batch."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        await asyncio.sleep(0)  # Other tasks get a turn even when batches are always ready.
        while (prefetcher := self._stream._start()) and not prefetcher.wait(0):
            await asyncio.to_thread(prefetcher.wait, _PATIENCE)
        if (batch := next(self._stream, None)) is None:
            raise StopAsyncIteration
        return batch

    def __len__(self) -> int:
        return len(self._stream)

    def __bool__(self) -> bool:
        return True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)

    async def close(self) -> None:
        await asyncio.to_thread(self._stream.close)

    aclose = close


class AsyncDataset:
    """`Dataset`, whose `ds[i]` is awaited and whose batches come by `async for`."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    @property
    def name(self) -> str:
        return self._dataset.name

    @property
    def fingerprint(self) -> str:
        return self._dataset.fingerprint

    @property
    def schema(self) -> Schema:
        return self._dataset.schema

    def __len__(self) -> int:
        return len(self._dataset)

    def __repr__(self) -> str:
        return repr(self._dataset).replace("<", "<Async", 1)

    async def __getitem__(self, index: int) -> dict[str, Any]:
        return await asyncio.to_thread(self._dataset.__getitem__, index)

    __iter__ = None  # Python would otherwise count up through __getitem__ for ever.

    def specs(self) -> dict[str, Spec]:
        return self._dataset.specs()

    def batches(self, *arguments: Any, **options: Any) -> AsyncStream:
        """Takes what `Dataset.batches` takes."""
        return AsyncStream(self._dataset.batches(*arguments, **options))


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
        self, name: str, fingerprint: str | None = None, *, wait: float | None = None
    ) -> AsyncDataset:
        began = time.monotonic()
        while True:
            try:
                found = await asyncio.to_thread(
                    self._client.dataset, name, fingerprint, wait=_PATIENCE
                )
                return AsyncDataset(found)
            except UnavailableError as error:
                late = wait is not None and time.monotonic() - began >= wait
                if error.code != "indexing" or late:
                    raise

    async def close(self) -> None:
        self._client.close()

    aclose = close
