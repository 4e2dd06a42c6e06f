"""Decoding in the worker, for links on which pixels cost more than the work of making them."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

from shardserve_client import AsyncDataset, Dataset
from shardserve_client.core import wire
from shardserve_client.core.columns import Layout
from shardserve_client.core.source import Description, Frames, Plan, Source
from shardserve_client.specs import spec_from_json

from . import Decoder

AnyDataset = TypeVar("AnyDataset", Dataset, AsyncDataset)


def decode_locally(dataset: AnyDataset) -> AnyDataset:
    """The same dataset, giving the same batches, but fetching encoded bytes and decoding here."""
    if isinstance(dataset, AsyncDataset):
        return AsyncDataset(decode_locally(dataset._dataset))
    twin = copy.copy(dataset)
    twin._source = _DecodingSource(_unwrapped(dataset._source))
    return twin


def _unwrapped(source: Source) -> Source:
    return source.inner if isinstance(source, _DecodingSource) else source


class _DecodingSource:
    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def frames(self, plan: Plan) -> Frames:
        specs = {name: spec_from_json(spec) for name, spec in plan["features"].items()}
        layouts = {
            name: [Layout(**c) for c in columns] for name, columns in plan["layouts"].items()
        }
        decoder = Decoder(specs, layouts, plan.get("seed", 0))
        frames = self.inner.frames({**plan, "decode": False})
        return _DecodedFrames(frames, decoder) if decoder.has_work else frames

    def count(self, question: dict[str, Any]) -> int:
        return self.inner.count(question)

    def locate(self, description: Description, index: int) -> str:
        return self.inner.locate(description, index)

    def join(self, other: Source) -> Source:
        return _DecodingSource(self.inner.join(_unwrapped(other)))


class _DecodedFrames:
    def __init__(self, frames: Frames, decoder: Decoder) -> None:
        self._frames = frames
        self._decoder = decoder

    def __iter__(self) -> Iterator[wire.Frame]:
        for frame in self._frames:
            self._decoder.apply(frame)
            yield frame

    def abort(self) -> None:
        self._frames.abort()
