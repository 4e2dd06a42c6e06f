"""The job of a plan with `apply`, whose batches are shaped and transformed on the server.

Every batch must have the same keys, types and shapes, whichever request or replica builds it. So
a probe first settles them, on the rows with which the plan's order begins.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.memo import Memo
from shardserve.execution.memory import BatchMemory, claim
from shardserve_client import Batch, Ragged
from shardserve_client.core import wire
from shardserve_client.core.apply import AppliedBuilder, applied_frame
from shardserve_client.core.batch import BatchBuilder
from shardserve_client.core.columns import Array
from shardserve_client.core.schedule import Step
from shardserve_client.errors import DataError, MismatchError, RequestError
from shardserve_client.specs import Spec, Text
from shardserve_client.specs.base import memory_claim

from ..batch import BatchColumns
from ..job import Job
from ..plan import Plan
from ..views.ops import key_of
from ..views.resolve import Lookup
from .chain import Chain, Profile, report
from .pool import Transforms

_PROBED_ROWS, _MAX_PROBED_ROWS = 4, 256
_COPIES = 3
"""A shaped batch is held as arrays, as the rows of a call, and pickled."""
_PACKED_ITEM_BYTES = 24
_START = {"epoch": 0, "position": 0, "skip": 0, "window": None, "epochs": 1, "steps": None}
_ALONE = {"rank": 0, "world_size": 1, "every": 1, "bucket_by": None, "bucket_unit": None}


class _Probed(NamedTuple):
    """The result of a probe."""

    profiles: list[Profile]
    nbytes: int


_probes: Memo[_Probed] = Memo(16 << 20)


def make_job(data: Snapshot | Lookup, plan: Plan, transforms: Transforms) -> Job:
    return AppliedJob(data, plan, transforms) if plan.apply else Job(data, plan)


class Shaped(NamedTuple):
    """A batch as the specs give it, with what a chain needs to know of it."""

    columns: BatchColumns
    batch: Batch
    cursors: Array
    fills: dict[str, Any]
    locate: Callable[[int], str]
    """A row's file and record."""


def shape(job: Job, builder: BatchBuilder, step: Step) -> Shaped:
    """A step of a job, before any transform, shaped as the client would."""
    columns = Job.build(job, step)
    frame, sizes = columns.to_frame(), columns.rows.row_sizes
    rows = len(columns.rows.cursors if sizes is None else sizes)
    token = memory_claim.set(lambda size: claim(_COPIES * size))
    try:
        with BatchMemory(rows):
            packed = rows * _PACKED_ITEM_BYTES * sum(builder.pack.values())
            claim(_COPIES * (frame.nbytes + packed))
            batch = builder.build(frame)
    finally:
        memory_claim.reset(token)
    # A row that holds several records goes by its first.
    firsts = batch.indices.offsets[:-1] if isinstance(batch.indices, Ragged) else np.arange(rows)
    cursors = columns.rows.cursors if sizes is None else columns.rows.cursors[firsts]
    fills = {
        name: fill.encode() if isinstance(fill := getattr(spec, "fill", 0), str) else fill
        for name, spec in job.specs.items()
        if builder.is_padded_to_longest(name, batch) and isinstance(batch[name], np.ndarray)
    }

    def locate(row: int) -> str:
        snapshot = job.snapshots[0 if columns.datasets is None else columns.datasets[firsts[row]]]
        return str(snapshot.reader.place(int(columns.indices[firsts[row]])))

    return Shaped(columns, batch, cursors, fills, locate)


def probe(chain: Chain, data: Snapshot | Lookup, plan: Plan) -> None:
    """Settle the chain's forms on the first rows that give them."""
    job = Job(data, _probe_plan(chain, plan))
    builder = job.builder()
    for step in islice(job.steps(), max(2, _MAX_PROBED_ROWS // job.plan.batch_size)):
        shaped = None
        with contextlib.suppress(DataError):  # The batch that has the record will raise it.
            shaped = shape(job, builder, step)
        if shaped:
            with BatchMemory(len(shaped.cursors)):
                batch, failures = chain.apply(shaped.batch, shaped.cursors, shaped.fills, True)
            report(batch, [failure for failure in failures if failure.is_fatal], shaped.locate)
        if all(profile.is_complete for profile in chain.profiles):
            return


def _probe_plan(chain: Chain, plan: Plan) -> Plan:
    is_batched = any(transform.definition["batched"] for transform in chain.transforms)
    size = {} if is_batched else {"batch_size": _PROBED_ROWS, "last": "short"}
    return plan.model_copy(update={**_START, **_ALONE, **size})


@dataclass(slots=True)
class _AppliedColumns(BatchColumns):
    """A batch whose frame holds the transforms' results."""

    frame: wire.Frame | None = None

    def to_frame(self) -> wire.Frame:
        assert self.frame
        return self.frame


class AppliedJob(Job):
    """A job that applies transforms to what it has decoded."""

    def __init__(self, data: Snapshot | Lookup, plan: Plan, transforms: Transforms) -> None:
        if not plan.decode:
            raise RequestError("Transforms run after decoding, so apply needs decode=true.")
        self._chain = chain = Chain(plan.apply, transforms, plan.seed)
        super().__init__(data, plan)
        self._builder = super().builder()
        for name, layouts in plan.layouts.items():
            if tuple(c.layout() for c in layouts) != self._builder.bindings[name].layouts:
                raise MismatchError(
                    f"The schema of {name!r} has changed since the stream began, and would give "
                    "its transforms other rows. Open the dataset again."
                )

        def compute() -> _Probed:
            probe(chain, data, plan)
            return _Probed(chain.profiles, sum(500 * len(p.forms) for p in chain.profiles))

        pools = [transform.pool.key for transform in chain.transforms]
        asked = _probe_plan(chain, plan).model_dump_json(exclude={"view"})
        key = key_of(pools, self._view.key, self.specs, asked)
        chain.profiles = _probes.get(key, compute).profiles

    def build(self, step: Step) -> BatchColumns:
        columns, batch, cursors, fills, locate = shape(self, self._builder, step)
        with BatchMemory(len(cursors)):
            batch, failures = self._chain.apply(batch, cursors, fills)
        report(batch, failures, locate)
        frame = applied_frame(batch, columns.to_frame().metadata)
        return _AppliedColumns(columns.rows, columns.indices, {}, {}, False, frame=frame)

    def read_frames(
        self, steps: Sequence[Step], describe: Callable[[int], tuple[bytes, ...]]
    ) -> tuple[list[wire.Piece], int]:
        return [], 0

    def builder(self) -> BatchBuilder:
        return AppliedBuilder(self._builder)

    @property
    def output_specs(self) -> dict[str, Spec]:
        forms = self._chain.profiles[-1].forms
        kept = {name: spec for name, spec in self.specs.items() if not isinstance(spec, Text)}
        return kept | {name: Text() for name, form in forms.items() if form.dtype == "str"}
