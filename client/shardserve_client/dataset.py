"""A dataset, pinned to one snapshot of its records."""

import copy
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, SupportsIndex, overload

from .core import rows, views
from .core.apply import AppliedBuilder, Apply, Definitions, apply_to_json, as_applies
from .core.arguments import one_of, whole_number
from .core.batch import BatchBuilder
from .core.builders import choose_builder
from .core.columns import Array
from .core.display import Table, counted
from .core.packing import Pack
from .core.plan import Plan, ResumePoint, WireView
from .core.reshaping import rename_features
from .core.schedule import BLOCK_SIZE, MAX_BATCH_SIZE, Last, Schedule
from .core.schema import Schema, find_feature, schema_table
from .core.source import Description, Source
from .core.statistics import Statistics, encode_request
from .core.wire import Frame
from .errors import DataError, RecordIndexError, RequestError
from .ranks import Rank, choose_world
from .specs import Features, Output, Spec, choose_specs, spec_to_json
from .stream import Stream

PREFETCH_BYTES = 64 << 20
_PROBED_RECORDS = 32
_UNKNOWN_TO_SERVER = re.compile(r"Input tag '(windows|chunks)'|mix\.(stages): Extra inputs")


class Dataset:
    """Records to read, from `Client.dataset` or `shardserve.open`. Its views are datasets too."""

    _defers_counting = False
    """Whether a new view leaves its size, and so its errors, until they are needed."""

    def __init__(self, source: Source, description: Description) -> None:
        self._source = source
        self._description = description
        self._stored: tuple[Description, ...] = (description,)
        self._view: views.View = {"dataset": self.name, "fingerprint": self.fingerprint}
        if description.roster:
            self._view["roster"] = description.roster
        self._count: int | None = description.records
        self._last_view: WireView | None = None
        self._definitions: dict[str, Mapping[str, Any]] = {}

    @property
    def name(self) -> str:
        return self._description.name

    @property
    def fingerprint(self) -> str:
        """A hash of every record's length and checksum. A view has that of its stored data."""
        return self._description.fingerprint

    @property
    def schema(self) -> Schema:
        return self._description.schema

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each feature whose sidecar names its classes, those names."""
        return {name: list(f.class_names) for name, f in self.schema.items() if f.class_names}

    def __len__(self) -> int:
        if self._count is None:
            view = WireView(self._view).pinned([stored.schema for stored in self._stored])
            try:
                self._count = self._source.count_records(self._reuse(view))
            except RequestError as error:
                if not (found := _UNKNOWN_TO_SERVER.search(str(error))):
                    raise
                message = f"The server is too old for {found[1] or found[2]}; upgrade it."
                raise RequestError(message, error.code) from error
        return self._count

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}: {len(self):,} records, {len(self.schema):,} features>"

    def __str__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Self: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]: ...

    def __getitem__(self, index: Any) -> Any:
        """One record, each feature as its row of a batch would be; or a view of several."""
        if isinstance(index, slice):
            return self._extend(views.slice_op(index))
        if not is_one_index(index):
            return self._extend(views.indices_op(index))
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise RecordIndexError(f"There is no record {number}: {self.name!r} has {len(self):,}.")
        builder = self._builder(None)
        frame = self._frame_at(number % len(self), 1, builder)
        return {name: value[0] for name, value in builder.build(frame).items()}

    def where(self, expression: str) -> Self:
        """The records that match, such as `"label == 1 and len(input_ids) <= 512"`."""
        return self._extend({"op": "where", "expression": views.text("The expression", expression)})

    def sample(self, fraction: float, among: str | None = None, seed: int = 0) -> Self:
        """That fraction of the records; or of those that match `among`, and all the others."""
        op = {"op": "sample", "fraction": views.amount("fraction", fraction, 1)}
        if among is not None:
            op["among"] = views.text("among", among)
        return self._extend({**op, "seed": views.seed_number(seed)})

    def split(
        self, fractions: Mapping[str, float], seed: int = 0, by: str | None = None
    ) -> dict[str, Self]:
        """Disjoint parts that cover the dataset, by name.

        Records that agree on the feature `by` stay together, and stay put when data is added.
        """
        self._require_undamaged()
        if not isinstance(fractions, Mapping):
            raise RequestError(f"split takes a dict of names and fractions, not {fractions!r:.80}.")
        weights = views.weights(fractions.values())
        if abs(sum(weights) - 1) > 0.02 and not all(weight.is_integer() for weight in weights):
            raise RequestError(f"The fractions add up to {sum(weights):g}, rather than to 1.")
        op = {"op": "split", "weights": weights, "seed": views.seed_number(seed)}
        if by is not None:
            op["by"] = find_feature(self.schema, views.text("by", by)).name
            op["seed"] = views.unused_seed(self._view, by, views.seed_number(seed))
        parts = [views.extend(self._view, {**op, "part": part}) for part in range(len(weights))]
        # Counting the first finds any error. Each request carries every weight, so the rest wait.
        datasets = [self._derive(parts[0]), *map(self._uncounted, parts[1:])]
        return dict(zip(fractions, datasets, strict=True))

    def skip(self, count: int) -> Self:
        if len(self._stored) > 1:
            warnings.warn(
                "A mix can repeat records, so what skip leaves may share some with what take "
                "gives. To hold records out, split the sources and mix the parts.",
                stacklevel=2,
            )
        return self[whole_number("count", count) :]

    def take(self, count: int) -> Self:
        return self[: whole_number("count", count)]

    def rename(self, names: Mapping[str, str | None]) -> Self:
        """Features under new names, given by their old ones. None drops a feature."""
        self._require_undamaged()
        if not isinstance(names, Mapping):
            raise RequestError(f"rename takes a dict of old and new names, not {names!r:.80}.")
        names = {
            old: None if new is None else views.text("A name", new) for old, new in names.items()
        }
        schema, preset = rename_features(self.schema, self._description.preset, names)
        description = replace(self._description, schema=schema, preset=preset)
        view = views.extend(self._view, {"op": "rename", "names": names})
        return self._derive(view, _description=description, _count=self._count)

    def windows(
        self,
        ranges: Mapping[str, Sequence[int]],
        stride: int = 1,
        edges: Literal["repeat", "zeros", "drop"] = "repeat",
    ) -> Self:
        """A row for every `stride`-th step of each record, with the steps around it.

        `ranges` gives features their half-open ranges of steps, such as `{"action": (0, 8)}`, and
        the first decides a record's steps. Beyond its ends a window repeats the nearest step, has
        zeros, or is dropped; see `batch.valid` and `batch.steps`.
        """
        return self._cut(rows.windows_op(ranges, stride, edges, self._description.preset))

    def chunks(
        self,
        features: str | Sequence[str],
        length: int,
        separator: float | Mapping[str, float] | None = None,
        overlap: int = 0,
    ) -> Self:
        """The records' values joined end to end, and cut into rows of `length`. The last is padded.

        `separator` follows each record; a dict gives each feature its own. A row begins with the
        last `overlap` values of the one before. Batches are laid out as under `pack`.
        """
        return self._cut(rows.chunks_op(features, length, separator, overlap))

    def specs(self) -> dict[str, Spec]:
        """The specs that `batches` uses when given no features."""
        return choose_specs(None, self.schema, self._description.preset)

    def statistics(self, name: str, shape: int | Sequence[int] | None = None) -> Statistics:
        """Statistics of each place of a feature's items, whose `shape` defaults to the spec's."""
        spec = choose_specs([name], self.schema, self._description.preset)[name]
        schemas = [stored.schema for stored in self._stored]
        request = encode_request(WireView(self._view), schemas, self.schema, name, spec, shape)
        return Statistics._from_json(self._source.statistics(request))

    def batches(
        self,
        batch_size: int,
        features: Features = None,
        shuffle: bool | Literal["blocks"] = True,
        seed: int = 0,
        epoch: int = 0,
        epochs: int | None = 1,
        rank: Rank = None,
        world_size: int = 1,
        last: Last = "short",
        *,
        bucket_by: str | None = None,
        pack: Pack | None = None,
        apply: Apply | Sequence[Apply] | None = None,
        block_size: int = BLOCK_SIZE,
        prefetch_bytes: int = PREFETCH_BYTES,
    ) -> Stream:
        """Stream `epochs` epochs from `epoch` on, or endlessly if that is None.

        `features` is a list of names, or a dict from output names to specs. Each step gives
        `batch_size` records to each of `world_size` ranks, and `last` says what becomes of an
        epoch's tail: it is dealt evenly ("short"), dealt and padded ("pad"), left out ("drop"),
        or completed from the next epoch ("wrap"). `rank="auto"` takes the rank and the world size
        from torch.distributed, JAX, torchrun, MPI or SLURM.

        `shuffle="blocks"` reads runs of `block_size` records. `bucket_by` names a feature whose
        length should be similar throughout a step. `pack` is the length of rows that are filled
        with several records each, or a dict of such lengths by feature. `apply` names the
        server's transforms, whose results then make up the batches.
        """
        self._require_undamaged()
        if not len(self) and (what := views.summary(self._view)):
            raise RequestError(f"This view of {self.name!r} has no records: {what}.", "no_steps")
        epoch = whole_number("epoch", epoch, 0, 2**62)
        epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        world = choose_world(rank, world_size)
        schedule = Schedule(
            len(self),
            whole_number("batch_size", batch_size, 1),
            world.size,
            last,
            None if epochs is None else epoch + epochs,
        )
        builder = self._builder(features, pack)
        plan = replace(
            self._plan(builder, schedule, ResumePoint(epoch)),
            shuffle=one_of("shuffle", shuffle, True, False, "blocks"),
            seed=views.seed_number(seed),
            rank=world.rank,
        )
        if shuffle == "blocks":
            block_size = whole_number("block_size", block_size, 1, MAX_BATCH_SIZE)
            plan = replace(plan, block_size=block_size)
        if bucket_by is not None:
            if pack is not None:
                raise RequestError("pack leaves no padding for bucket_by to save; give only one.")
            if builder.pack:
                raise RequestError("Chunks leave no padding for bucket_by to save.")
            if views.text("bucket_by", bucket_by) not in builder.specs:
                find_feature(self.schema, bucket_by)
            plan = replace(plan, bucket_by=bucket_by)
        if applies := as_applies(apply):
            definitions = self._find_transforms({one.name for one in applies})
            specs = {name: spec_to_json(spec) for name, spec in builder.specs.items()}
            plan = replace(
                plan, features=specs, apply=[apply_to_json(a, definitions) for a in applies]
            )
            builder = AppliedBuilder(builder)
        prefetch_bytes = whole_number("prefetch_bytes", prefetch_bytes)
        return Stream(self._source, self._pinned(plan), builder, prefetch_bytes)

    def _find_transforms(self, names: set[str]) -> Definitions | None:
        """The server's transforms. Like the records, each stays as it was when first seen."""
        if not names <= self._definitions.keys():
            self._definitions |= {**self._source.transforms(), **self._definitions}
        return self._definitions

    def _table(self) -> Table:
        return schema_table(self.schema, f"Dataset {self.name!r}: {counted(len(self), 'record')},")

    def _require_undamaged(self) -> None:
        if self._description.refusal:
            raise DataError(self._description.refusal, "damaged")

    def _extend(self, op: Mapping[str, Any]) -> Self:
        return self._derive(views.extend(self._view, op))

    def _cut(self, op: Mapping[str, Any]) -> Self:
        self._require_undamaged()
        op = rows.with_raw_items(op, self.schema, self._description.preset)
        schema, preset = rows.cut_features(self.schema, self._description.preset, rows.kind_of(op))
        description = replace(self._description, schema=schema, preset=preset)
        return self._derive(views.extend(self._view, op), _description=description)

    def _derive(self, view: views.View, **changes: Any) -> Self:
        self._require_undamaged()
        derived = self._uncounted(view)
        vars(derived).update(changes)
        if not derived._defers_counting:
            len(derived)
        return derived

    def _uncounted(self, view: views.View) -> Self:
        derived = copy.copy(self)
        derived._view, derived._count, derived._last_view = view, None, None
        return derived

    def _builder(self, features: Features, pack: Pack | None = None) -> BatchBuilder:
        specs = choose_specs(features, self.schema, self._description.preset)
        specs = rows.fit_specs(specs, self.schema)
        if probes := {name: probe for name, spec in specs.items() if (probe := spec._probe())}:
            specs |= {name: specs[name]._settled(out) for name, out in self._probe(probes).items()}
        return choose_builder(specs, self.schema, pack, *self._locators)

    def _probe(self, specs: Mapping[str, Spec]) -> dict[str, Output]:
        """The first records' outputs, for specs whose type only the data can tell."""
        builder = BatchBuilder(specs, self.schema, *self._locators)
        return builder.outputs(self._frame_at(0, _PROBED_RECORDS, builder))

    @property
    def _locators(self) -> list[Callable[[int], str]]:
        return [partial(self._source.locate, stored) for stored in self._stored]

    def _frame_at(self, position: int, count: int, builder: BatchBuilder) -> Frame:
        schedule = Schedule(len(self), count, 1, "short", end_epoch=1)
        plan = self._plan(builder, schedule, ResumePoint(0, position))
        (frame,) = self._source.frames(self._pinned(replace(plan, steps=1, allow_damage=True)))
        return frame

    def _plan(self, builder: BatchBuilder, schedule: Schedule, start: ResumePoint) -> Plan:
        features = {name: spec_to_json(spec._for_server()) for name, spec in builder.specs.items()}
        layouts = {name: binding.layouts for name, binding in builder.bindings.items()}
        pack = {} if rows.rows_of(self.schema) else builder.pack  # The view packs its chunks.
        return Plan(WireView(self._view), schedule, start, features, layouts, pack=pack)

    def _pinned(self, plan: Plan) -> Plan:
        plan = plan.pinned([stored.schema for stored in self._stored])
        return replace(plan, view=self._reuse(plan.view))

    def _reuse(self, view: WireView) -> WireView:
        """The view of the last request if it is equal, since that one is already serialised."""
        if (last := self._last_view) and last == view:
            return last
        self._last_view = view
        return view


def is_one_index(index: Any) -> bool:
    """Arrays and tensors can act as whole numbers too, but only those without axes are."""
    return isinstance(index, SupportsIndex) and not getattr(index, "ndim", 0)
