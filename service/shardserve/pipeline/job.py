"""A plan bound to a snapshot. Each batch is a pure function of the two and of its step."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from shardserve.catalog.snapshot import Snapshot
from shardserve_client import wire
from shardserve_client.arguments import whole_number
from shardserve_client.columns import Layout
from shardserve_client.errors import RequestError
from shardserve_client.schedule import Cursor, Schedule, Step
from shardserve_client.specs import Spec, bind, choose_specs, spec_from_json

from .decode import Decoder
from .order import permute
from .plan import Plan


class Job:
    """Checks all that it can when made. `build` may be called from many threads, in any order."""

    def __init__(self, snapshot: Snapshot, plan: Plan) -> None:
        if not plan.allow_damage and (refusal := snapshot.refusal()):
            raise refusal
        self.snapshot = snapshot
        self.plan = plan
        self.start = Cursor(plan.epoch, plan.position)
        end = None if plan.epochs is None else plan.epoch + plan.epochs
        self._schedule = Schedule(
            snapshot.records, plan.batch_size, plan.world_size, plan.last, end
        )
        whole_number("position", plan.position, 0, snapshot.records - 1)
        whole_number(f"With world_size={plan.world_size}, rank", plan.rank, 0, plan.world_size - 1)

        self.specs = _specs(plan, snapshot)
        layouts = {name: self._layouts(name, spec) for name, spec in self.specs.items()}
        self._names = [
            wire.tensor_names(name, number)
            for name, columns in layouts.items()
            for number in range(len(columns))
        ]
        flat = [layout for columns in layouts.values() for layout in columns]
        self._columns = snapshot.columns(flat, plan.compact)
        self._decoder = Decoder(self.specs, layouts, plan.seed)

    def steps(self) -> Iterator[Step]:
        return islice(self._schedule.steps(self.start), self.plan.steps)

    def build(self, step: Step) -> wire.Frame:
        places, rows = self._places(step)
        records = self._records(places)
        tensors = {wire.INDICES: records}
        for names, column in zip(self._names, self._columns.read(records), strict=True):
            wire.put_column(tensors, names, column)
        metadata = {
            "epoch": str(step.start.epoch),
            "position": str(step.start.position),
            "next_epoch": str(step.after.epoch),
            "next_position": str(step.after.position),
            "rows": str(rows),
        }
        frame = wire.Frame(metadata, tensors)
        if self._decoder.has_work:
            tensors[wire.PLACES] = places
            if self.plan.decode:
                self._decoder.apply(frame)
        return frame

    def _layouts(self, name: str, spec: Spec) -> tuple[Layout, ...]:
        if expected := self.plan.layouts.get(name):
            return tuple(column.layout() for column in expected)
        return bind(name, spec, self.snapshot.schema).layouts

    def _places(self, step: Step) -> tuple[NDArray[np.int64], int]:
        """Each row's epoch and position, `[rows, 2]`, and how many rows are not padding."""
        share = self._schedule.share(step, self.plan.rank)
        first = step.start.position + (share.offset if share.size else 0)
        positions = np.arange(first, first + max(share.size, 1))
        if share.padding:
            positions = np.resize(positions, share.size + share.padding)
        places = np.empty((len(positions), 2), np.int64)
        places[:, 0], places[:, 1] = step.start.epoch, positions
        if first + share.size > self.snapshot.records:
            places[:, 0] += positions // self.snapshot.records
            places[:, 1] %= self.snapshot.records
        return places, share.size

    def _records(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        epochs, records = places[:, 0], places[:, 1].copy()
        first, last = int(epochs[0]), int(epochs[-1])
        for epoch in range(first, last + 1) if self.plan.shuffle else ():
            rows = slice(None) if first == last else epochs == epoch
            records[rows] = permute(records[rows], self.snapshot.records, self.plan.seed, epoch)
        return records


def _specs(plan: Plan, snapshot: Snapshot) -> dict[str, Spec]:
    features = plan.features
    if isinstance(features, dict):
        given = {name: spec_from_json(spec) for name, spec in features.items()}
        specs = choose_specs(given, snapshot.schema, snapshot.preset)
    else:
        specs = choose_specs(features, snapshot.schema, snapshot.preset)
    for name in plan.layouts.keys() - specs.keys():
        raise RequestError(f"layouts has {name!r}, which features does not.")
    return specs
