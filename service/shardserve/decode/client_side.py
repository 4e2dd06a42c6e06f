"""Decoding in the client, for links on which pixels cost more than the work of making them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from shardserve.execution.executor import executor
from shardserve.execution.memory import BatchMemory, require_within_limit
from shardserve_client import AsyncDataset, Dataset
from shardserve_client.core import wire
from shardserve_client.core.apply import Definitions
from shardserve_client.core.columns import Array, Column, Layout
from shardserve_client.core.plan import Plan, WireView
from shardserve_client.core.source import Description, Frames, Source
from shardserve_client.specs import spec_from_json

from . import Decoders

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
    """A source that asks another for encoded values, and decodes them."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def frames(self, plan: Plan) -> Frames:
        if plan.apply:  # Transforms run on the server, which must decode for them.
            return self.inner.frames(plan)
        specs = {name: spec_from_json(spec) for name, spec in plan.features.items()}
        decoders = Decoders(specs, plan.layouts, plan.seed, plan.view.encode().decode())
        frames = self.inner.frames(replace(plan, decode=False))
        return _DecodedFrames(frames, decoders, plan.layouts) if decoders else frames

    def transforms(self) -> Definitions:
        return self.inner.transforms()

    def count_records(self, view: WireView) -> int:
        return self.inner.count_records(view)

    def count_steps(self, plan: Plan) -> int:
        return self.inner.count_steps(plan)

    def statistics(self, request: bytes) -> Any:
        return self.inner.statistics(request)

    def locate(self, description: Description, index: int) -> str:
        return self.inner.locate(description, index)

    def join(self, other: Source) -> Source:
        return _DecodingSource(self.inner.join(_unwrapped(other)))


@dataclass
class _DecodedFrames:
    """Frames in which decoded columns replace the encoded ones."""

    frames: Frames
    decoders: Decoders
    layouts: Mapping[str, Sequence[Layout]]

    def __iter__(self) -> Iterator[wire.Frame]:
        for frame in self.frames:
            tensors = frame.tensors
            stored = {
                name: [
                    Column._make(tensors.pop(part, None) for part in wire.tensor_names(name, n))
                    for n in range(len(self.layouts[name]))
                ]
                for name in self.decoders
            }
            tensors |= executor.run(partial(self._decode, stored, tensors.pop(wire.PLACES)))
            yield frame

    def _decode(self, stored: dict[str, list[Column]], cursors: Array) -> dict[str, Array]:
        tensors: dict[str, Array] = {}
        require_within_limit(len(cursors) * self.decoders.row_bytes, len(cursors))
        with BatchMemory(len(cursors)):
            for name, output in self.decoders.decode(stored, cursors).items():
                for number, column in enumerate(output.to_columns()):
                    wire.put_column(tensors, wire.tensor_names(name, number), column)
        return tensors

    def abort(self) -> None:
        self.frames.abort()
