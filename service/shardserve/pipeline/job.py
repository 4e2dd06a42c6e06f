"""A plan bound to its data. Each batch is a pure function of the two and of its step."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve.decode import Decoder
from shardserve.execution.executor import executor
from shardserve.execution.memo import Memo
from shardserve.execution.memory import BatchMemory, claim
from shardserve.execution.meter import meter
from shardserve_client.core import wire
from shardserve_client.core.arguments import whole_number
from shardserve_client.core.batch import DATASETS, SOURCES, BatchBuilder
from shardserve_client.core.columns import Layout, offsets_of
from shardserve_client.core.packing import ROW_SIZES, PackedBuilder
from shardserve_client.core.schedule import MAX_EVERY, Cursor, Schedule, Step
from shardserve_client.core.views import joint_fingerprint
from shardserve_client.errors import RequestError
from shardserve_client.specs import Spec, bind, choose_specs, spec_from_json

from .bucketing import Buckets
from .lengths import Lengths
from .lookahead import with_lookahead
from .packing import Packer
from .plan import Plan
from .shuffle import Shuffle
from .views.resolve import Lookup, resolve
from .views.selection import Numbers
from .views.tables import Table

_MAX_PACKED = 1 << 20
_MAX_COUNTED = 1 << 34

_packed_steps: Memo[Numbers] = Memo(4 << 20)
"""Counts of steps and ends of skips, which both take packing all that lies before them."""


class Job:
    """Checks all that it can when made. `build` may be called from many threads, in any order."""

    def __init__(self, data: Snapshot | Lookup, plan: Plan) -> None:
        self.plan = plan
        self._shuffle = Shuffle(plan.shuffle, plan.seed, plan.block_size)
        resolved = resolve(plan.view, partial(_find, data, plan))
        self._view = view = with_lookahead(resolved, self._shuffle)
        table = view.table
        self.snapshots, self.schema = table.snapshots, table.schema
        self.fingerprint = joint_fingerprint([snapshot.fingerprint for snapshot in self.snapshots])
        self.start = Cursor(plan.epoch, plan.position)
        end = None if plan.epochs is None else plan.epoch + plan.epochs
        self._schedule = Schedule(view.count, plan.batch_size, plan.world_size, plan.last, end)
        whole_number("position", plan.position, 0, view.count - 1)
        whole_number(f"With world_size={plan.world_size}, rank", plan.rank, 0, plan.world_size - 1)

        self.specs = _specs(plan, table)
        layouts = {name: self._layouts(name, spec) for name, spec in self.specs.items()}
        self._names = [
            wire.tensor_names(name, number)
            for name, columns in layouts.items()
            for number in range(len(columns))
        ]
        flat = [layout for columns in layouts.values() for layout in columns]
        self._read = table.reader(flat, plan.compact)
        self._decoder = Decoder(self.specs, layouts, plan.seed)

        self._buckets = self._packer = None
        if plan.bucket_by is not None:
            named = layouts.get(plan.bucket_by)
            key = (named and named[0].key) or plan.bucket_by
            lengths = Lengths(view, self._shuffle, [key], unit=plan.bucket_unit)
            self._buckets = Buckets(lengths, self._schedule.stride, self.start, plan.window)
        if plan.skip and end is None:
            whole_number("The epoch after skip", self._schedule.skip(self.start, plan.skip).epoch)
        if plan.pack:
            whole_number("With pack, a step's rows", self._schedule.stride, 1, _MAX_PACKED)
            whole_number("With pack, skip", plan.skip, 0, _MAX_PACKED)
            self._packer = Packer(
                view, self._shuffle, self._schedule, plan.pack, self.specs, layouts
            )
            self._packer.check(self.start)

    def steps(self, after: Step | None = None) -> Iterator[Step]:
        """The steps from the plan's start, or after one of them, whatever its `steps` says.

        With `pack`, taking a step may read records.
        """
        plan = self.plan
        start, skip = (after.after, plan.every - 1) if after else (self.start, plan.skip)
        if not self._packer:
            steps = self._schedule.steps(self._schedule.skip(start, skip))
            return islice(steps, 0, None, plan.every)
        if skip > MAX_EVERY:
            start, skip = Cursor(*self._once("skip", self._skip_packed)), 0
        return islice(self._packer.steps(start), skip, None, plan.every)

    def count_steps(self) -> int:
        plan = self.plan
        if plan.epochs is None:
            raise RequestError("An endless stream has no length.")
        if not self._packer:
            total = self._schedule.count(plan.epochs, plan.position)
            return min(max(0, -((plan.skip - total) // plan.every)), plan.steps or total)
        whole_number(
            "To count packed steps, epochs", plan.epochs, 1, _MAX_COUNTED // self._view.count
        )
        return self._once("count", lambda: [sum(1 for _ in islice(self.steps(), plan.steps))])[0]

    def build(self, step: Step) -> wire.Frame:
        tensors, metadata, began = {}, {}, time.perf_counter()
        if self._packer:
            places, tensors[ROW_SIZES], rows = self._packer.places(step, self.plan.rank)
        else:
            places, rows = self._places(step)
        if self._buckets and (window := self._buckets.arrange(step, places)):
            metadata["next_window"] = window
        metadata.update(
            epoch=str(step.start.epoch),
            position=str(step.start.position),
            next_epoch=str(step.after.epoch),
            next_position=str(step.after.position),
            rows=str(rows),
        )
        with BatchMemory(len(places)):
            claim(2 * places.nbytes)
            tensors[wire.INDICES] = records = self._records(places)
            if self.plan.view.mix:
                tensors.update(self._origins(records))
            for names, column in zip(self._names, self._read(records), strict=True):
                wire.put_column(tensors, names, column)
            meter.records += len(records)
            meter.read_seconds += time.perf_counter() - began
            frame = wire.Frame(metadata, tensors)
            if self._decoder.has_work:
                tensors[wire.PLACES] = places
                if self.plan.decode:
                    self._decoder.apply(frame)
        return frame

    def builder(self) -> BatchBuilder:
        """Makes batches of this job's frames, as the client would."""
        locators = [partial(_locate, snapshot) for snapshot in self.snapshots]
        if self.plan.pack:
            return PackedBuilder(self.plan.pack, self.specs, self.schema, *locators)
        return BatchBuilder(self.specs, self.schema, *locators)

    def _once(self, purpose: str, compute: Callable[[], Sequence[int]]) -> list[int]:
        """Numbers that all ranks of the plan share."""
        key = (purpose, self._view.key, self.plan.model_dump_json(exclude={"rank", "view"}))
        numbers: list[int] = _packed_steps.get(key, lambda: np.array(compute())).tolist()
        return numbers

    def _skip_packed(self) -> Cursor:
        assert self._packer
        end = self.start
        for step in islice(self._packer.steps(end), self.plan.skip):
            end = step.after
        return end

    def _layouts(self, name: str, spec: Spec) -> tuple[Layout, ...]:
        if expected := self.plan.layouts.get(name):
            return tuple(column.layout() for column in expected)
        return bind(name, spec, self.schema).layouts

    def _places(self, step: Step) -> tuple[Numbers, int]:
        """Each row's epoch and position, `[rows, 2]`, and how many rows are not padding."""
        share, count = self._schedule.share(step, self.plan.rank), self._schedule.records
        first = step.start.position + (share.offset if share.size else 0)
        positions = np.arange(first, first + max(share.size, 1))
        if share.padding:
            positions = np.resize(positions, share.size + share.padding)
        places = np.empty((len(positions), 2), np.int64)
        places[:, 0], places[:, 1] = step.start.epoch, positions
        if first + share.size > count:
            places[:, 0] += positions // count
            places[:, 1] %= count
        return places, share.size

    def _records(self, places: Numbers) -> Numbers:
        epochs, records = places[:, 0], places[:, 1].copy()
        first, last = int(epochs[0]), int(epochs[-1])
        if first == last:
            return self._view.records(records, first, self._shuffle)
        edges = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist(), len(epochs)]
        for start, stop in pairwise(edges):
            executor.checkpoint()
            epoch = int(epochs[start])
            records[start:stop] = self._view.records(records[start:stop], epoch, self._shuffle)
        return records

    def _origins(self, records: Numbers) -> dict[str, Numbers]:
        """Which source and stored dataset each record of a mix is from, and its number there."""
        starts = offsets_of(np.array([snapshot.records for snapshot in self.snapshots]))
        datasets = np.searchsorted(starts, records, "right") - 1
        sources = np.searchsorted(self._view.table.starts, records, "right") - 1
        return {wire.INDICES: records - starts[datasets], DATASETS: datasets, SOURCES: sources}


def _find(data: Snapshot | Lookup, plan: Plan, name: str, fingerprint: str | None) -> Snapshot:
    snapshot = data if isinstance(data, Snapshot) else data(name, fingerprint)
    if not plan.allow_damage and (refusal := snapshot.refusal()):
        raise refusal
    return snapshot


def _locate(snapshot: Snapshot, index: int) -> str:
    return str(snapshot.reader.place(index))


def _specs(plan: Plan, table: Table) -> dict[str, Spec]:
    features = plan.features
    if isinstance(features, dict):
        given = {name: spec_from_json(spec) for name, spec in features.items()}
        specs = choose_specs(given, table.schema, table.preset)
    else:
        specs = choose_specs(features, table.schema, table.preset)
    for name in plan.layouts.keys() - specs.keys():
        raise RequestError(f"layouts has {name!r}, which features does not.")
    return specs
