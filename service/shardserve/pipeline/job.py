"""The job: a plan bound to its data. Each batch is a pure function of the two and a step."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise, takewhile
from typing import Any

import numpy as np

from shardserve.catalog.reader import ColumnReader
from shardserve.catalog.snapshot import Snapshot
from shardserve.decode import Decoders
from shardserve.execution.executor import executor
from shardserve.execution.memo import Memo
from shardserve.execution.memory import BatchMemory, claim, require_within_limit
from shardserve.execution.meter import meter
from shardserve.storage.download import Download
from shardserve_client.core import wire
from shardserve_client.core.arguments import whole_number
from shardserve_client.core.batch import BatchBuilder
from shardserve_client.core.builders import choose_builder
from shardserve_client.core.columns import Layout, offsets_of
from shardserve_client.core.rows import fit_specs, rows_of
from shardserve_client.core.schedule import MAX_EVERY, Cursor, Schedule, Step
from shardserve_client.core.schema import find_feature
from shardserve_client.core.views import joint_fingerprint
from shardserve_client.errors import RequestError, ShardserveError
from shardserve_client.specs import Image, Spec, bind, choose_specs, spec_from_json

from .batch import BatchColumns, Rows, plain_tensor_names
from .bucketing import Bucketer
from .fetching import fetch_step
from .lengths import Lengths
from .packing import Packer
from .plan import Plan
from .read_ahead import ReadAhead, downloading
from .shuffle import Shuffle
from .views.resolve import Lookup, resolve
from .views.selection import Numbers
from .views.tables import Table

_DECODED_TOGETHER_BYTES = 16 << 20
_MAX_PACKED = 1 << 20
_MAX_COUNTED = 1 << 34

_packed_steps: Memo[Numbers] = Memo(4 << 20)
"""Counts of steps and ends of skips, which both take packing all that lies before them."""


class Job:
    """A checked plan with its data. `build` may be called from many threads, in any order."""

    def __init__(self, data: Snapshot | Lookup, plan: Plan) -> None:
        self.plan = plan
        self._shuffle = Shuffle(plan.shuffle, plan.seed, plan.block_size)
        self._view = view = resolve(plan.view, partial(_find, data, plan))
        reads_twice = bool(plan.pack) or plan.bucket_by is not None
        self._prefetcher = fetch_step(view, self._shuffle, reads_twice)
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
        edges = pairwise(accumulate(map(len, layouts.values()), initial=0))
        self._spans = {name: slice(*span) for name, span in zip(layouts, edges, strict=True)}
        self._flat = flat = [layout for columns in layouts.values() for layout in columns]
        self._rows = rows_of(table.schema)
        self._has_chunks = self._rows is not None and self._rows.name == "chunks"
        self._check_rows(flat)
        self._read = table.reader(flat, plan.compact)
        spans = self._rows.spans if self._rows else {}
        shared = {name for name, span in spans.items() if span.stop - span.start > 1}
        decoders = Decoders(self.specs, layouts, plan.seed, view.key, shared)
        self._decoders = decoders if plan.decode else None
        self._leaves_decoding = bool(decoders) and not plan.decode

        is_plain = not (plan.view.mix or plan.pack or plan.bucket_by is not None)
        self._frame_names = plain_tensor_names(layouts) if is_plain and not decoders else None
        self._decoded_together = 0
        if is_plain and self._decoders and _has_equal_rows(self.specs, layouts):
            room = min(_DECODED_TOGETHER_BYTES, executor.settings.stream_memory // 16)
            self._decoded_together = room // (plan.batch_size * max(decoders.row_bytes, 1))
        self._bucketer = self._packer = None
        if plan.bucket_by is not None:
            named = layouts.get(plan.bucket_by)
            key = (named and named[0].key) or plan.bucket_by
            lengths = Lengths(view, self._shuffle, [key], unit=plan.bucket_unit)
            self._bucketer = Bucketer(lengths, self._schedule.stride, self.start, plan.window)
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

    def build(self, step: Step) -> BatchColumns:
        """Choose the rows, fetch and read their records, and decode them."""
        return self._build(self._choose_rows(step))

    @property
    def is_direct(self) -> bool:
        """Whether its records come straight from a store, so that a first step waits for that."""
        return self._prefetcher.is_direct

    def read_ahead(self) -> ReadAhead | None:
        """What fetches for a stream of these steps, if its records come straight from a store."""
        if not self._prefetcher.is_direct:
            return None
        return ReadAhead(self._download_of, self._following, self.plan.batch_size)

    def _following(self, step: Step) -> Iterator[Step]:
        """The steps after one, as far as the plan's `steps` goes: others may serve the rest."""
        plan = self.plan
        if plan.steps is None:
            return self.steps(step)
        end = self._schedule.skip(self.start, plan.skip + plan.steps * plan.every)
        return takewhile(lambda later: later.start < end, self.steps(step))

    def _download_of(self, step: Step) -> Download:
        rows = self._records(self._share(step).cursors)
        if self._has_chunks:
            rows = self._view.table.segments(rows)[0]
        return Download(self._view.table.requests(rows, self._flat))

    def _build(self, rows: Rows) -> BatchColumns:
        began, decoders = time.perf_counter(), self._decoders
        with BatchMemory(count := len(rows.cursors)):
            if decoders:
                require_within_limit(count * decoders.row_bytes, count)
            claim(2 * rows.cursors.nbytes)
            self._prefetcher.fetch(rows.cursors)
            records = self._records(rows.cursors)
            if self._has_chunks:
                rows, records = self._segments(rows, records)
            if self._prefetcher.is_direct:
                with downloading(rows.step, count, self._download_of):
                    columns = self._read(records)
            else:
                columns = self._read(records)
            meter.records += count
            meter.read_seconds += time.perf_counter() - began
            stored = {name: columns[span] for name, span in self._spans.items()}
            decoded = decoders.decode(stored, rows.cursors) if decoders else {}
        for name in decoded:
            del stored[name]
        batch = BatchColumns(rows, records, stored, decoded, self._leaves_decoding)
        return self._with_origins(batch) if self.plan.view.mix or self._rows else batch

    def read_frames(
        self, steps: Sequence[Step], describe: Callable[[int], tuple[bytes, ...]]
    ) -> tuple[list[wire.Piece], int]:
        """The frames of the first steps, built together; of none if each needs its own `build`.

        That takes whole batches of one epoch of one dataset. `describe` gives the metadata of so
        many frames.
        """
        plan, read, epoch = self.plan, self._read, steps[0].start.epoch
        if not isinstance(read, ColumnReader) or self._prefetcher.is_direct:
            return [], 0
        most = read.most_frames(plan.batch_size)
        most = most if self._frame_names else min(most, self._decoded_together)
        began, last = time.perf_counter(), self._schedule.records - self._schedule.stride
        cursors = (step.start for step in steps[:most])
        starts = [at for _, at in takewhile(lambda c: c[0] == epoch and c[1] <= last, cursors)]
        if len(starts) < (1 if self._frame_names else 2):
            return [], 0
        first = plan.rank * plan.batch_size
        positions = np.add.outer(starts, np.arange(first, first + plan.batch_size))
        if not self._frame_names:
            return self._decode_frames(steps[0], positions, describe)
        for row in () if self._prefetcher.is_idle else positions:
            self._prefetcher.fetch(np.stack([np.full_like(row, epoch), row], 1))
        records = self._view.records(positions.ravel(), epoch, self._shuffle)
        pieces, count = read.read_frames(
            np.ascontiguousarray(records, np.int64), self._frame_names, describe(len(starts))
        )
        meter.records += count * plan.batch_size
        meter.read_seconds += time.perf_counter() - began
        return pieces, count

    @property
    def output_specs(self) -> dict[str, Spec]:
        """The specs that describe a batch's outputs."""
        return self.specs

    def builder(self) -> BatchBuilder:
        """Makes batches of this job's frames, as the client would."""
        locators = [partial(_locate, snapshot) for snapshot in self.snapshots]
        return choose_builder(self.specs, self.schema, self.plan.pack or None, *locators)

    def _decode_frames(
        self, first: Step, positions: Numbers, describe: Callable[[int], tuple[bytes, ...]]
    ) -> tuple[list[wire.Piece], int]:
        """Build small batches of images as one, which spreads Python's cost, and cut it up."""
        cursors = np.empty((positions.size, 2), np.int64)
        cursors[:, 0], cursors[:, 1] = first.start.epoch, positions.ravel()
        with contextlib.suppress(ShardserveError):
            batch = self._build(Rows(first, cursors, len(cursors)))
            if not any(decoded.faults for decoded in batch.decoded.values()):
                return batch.to_equal_frames(describe(len(positions))), len(positions)
        self._decoded_together = 0  # A fault belongs to one batch, and must come in its turn.
        return [], 0

    def _check_rows(self, layouts: Sequence[Layout]) -> None:
        if not (rows := self._rows):
            return
        if self.plan.pack or (self._has_chunks and self.plan.bucket_by is not None):
            option = "pack" if self.plan.pack else "bucket_by"
            raise RequestError(f"{option} arranges records, but these rows are {rows}.")
        for layout in layouts:
            if layout.key in rows.spans:  # A mix's sources may differ in the size of a step.
                find_feature(self.schema, str(layout.key))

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

    def _choose_rows(self, step: Step) -> Rows:
        rows = self._packer.rows(step, self.plan.rank) if self._packer else self._share(step)
        if self._bucketer:
            rows.next_window = self._bucketer.arrange(step, rows.cursors)
        return rows

    def _share(self, step: Step) -> Rows:
        share, count = self._schedule.share(step, self.plan.rank), self._schedule.records
        first = step.start.position + (share.offset if share.size else 0)
        positions = np.arange(first, first + max(share.size, 1))
        if share.padding:
            positions = np.resize(positions, share.size + share.padding)
        cursors = np.empty((len(positions), 2), np.int64)
        cursors[:, 0], cursors[:, 1] = step.start.epoch, positions
        if first + share.size > count:
            cursors[:, 0] += positions // count
            cursors[:, 1] %= count
        return Rows(step, cursors, share.size)

    def _records(self, cursors: Numbers) -> Numbers:
        epochs, records = cursors[:, 0], cursors[:, 1].copy()
        first, last = int(epochs[0]), int(epochs[-1])
        if first == last:
            return self._view.records(records, first, self._shuffle)
        edges = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist(), len(epochs)]
        for start, stop in pairwise(edges):
            executor.checkpoint()
            epoch = int(epochs[start])
            records[start:stop] = self._view.records(records[start:stop], epoch, self._shuffle)
        return records

    def _segments(self, rows: Rows, chunks: Numbers) -> tuple[Rows, Numbers]:
        """The segments of chunks are read and sent as the records of packed rows are."""
        segments, owners = self._view.table.segments(chunks)
        real = int(np.searchsorted(owners, rows.real))
        return Rows(rows.step, rows.cursors[owners], real, np.bincount(owners)), segments

    def _with_origins(self, batch: BatchColumns) -> BatchColumns:
        """Say which stored record each row is from; for a mix, which source and stored dataset."""
        batch.indices, sources, batch.steps, batch.record_steps = self._view.table.origins(
            batch.indices
        )
        if self.plan.view.mix:
            starts = offsets_of(np.array([snapshot.records for snapshot in self.snapshots]))
            batch.datasets = np.searchsorted(starts, batch.indices, "right") - 1
            batch.indices, batch.sources = batch.indices - starts[batch.datasets], sources
        return batch


def _has_equal_rows(specs: Mapping[str, Spec], layouts: Mapping[str, Sequence[Layout]]) -> bool:
    """Whether every output is numbers of a fixed width, or one image of a fixed size."""
    for name, spec in specs.items():
        layout, *others = layouts[name]
        is_image = isinstance(spec, Image) and spec._frame_shape and layout.width == 1
        is_numbers = layout.type != "bytes" and not spec._decoder
        if others or layout.is_ragged or not (is_numbers or (is_image and layout.type == "bytes")):
            return False
    return True


def _find(data: Snapshot | Lookup, plan: Plan, name: str, fingerprint: str | None) -> Snapshot:
    snapshot = data if isinstance(data, Snapshot) else data(name, fingerprint)
    if not plan.allow_damage and (refusal := snapshot.refusal()):
        raise refusal
    return snapshot


def _locate(snapshot: Snapshot, index: int) -> str:
    return str(snapshot.reader.place(index))


def _specs(plan: Plan, table: Table) -> dict[str, Spec]:
    features: Any = plan.features
    if isinstance(features, dict):
        features = {name: spec_from_json(spec) for name, spec in features.items()}
    specs = fit_specs(choose_specs(features, table.schema, table.preset), table.schema)
    for name in plan.layouts.keys() - specs.keys():
        raise RequestError(f"layouts has {name!r}, which features does not.")
    return specs
