"""A dataset, pinned to one snapshot of its records."""

import operator
import os
from dataclasses import asdict
from functools import partial
from typing import Any

from .arguments import MAX_INT64, one_of, whole_number
from .batch import BatchBuilder
from .errors import RecordIndexError, RequestError
from .schedule import Last, Schedule
from .schema import Schema
from .source import PLAN_VERSION, Description, Plan, Source
from .specs import Features, Spec, choose_specs, spec_to_json
from .stream import Stream

PREFETCH_BYTES = 64 << 20


class Dataset:
    """Get one from `Client.dataset` or `shardserve.open`."""

    def __init__(self, source: Source, description: Description) -> None:
        self._source = source
        self._description = description

    @property
    def name(self) -> str:
        return self._description.name

    @property
    def fingerprint(self) -> str:
        """A hash of every record's length and checksum."""
        return self._description.fingerprint

    @property
    def schema(self) -> Schema:
        return self._description.schema

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each feature whose sidecar names its classes, those names."""
        return {name: list(f.class_names) for name, f in self.schema.items() if f.class_names}

    def __len__(self) -> int:
        return self._description.records

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}: {len(self):,} records, {len(self.schema):,} features>"

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One record, each feature as its row of a batch would be."""
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise RecordIndexError(f"There is no record {number}: {self.name!r} has {len(self):,}.")
        builder = self._builder(None)
        plan = self._plan(builder, batch_size=1, shuffle=False, epoch=0, epochs=1)
        plan.update(position=number % len(self), steps=1, allow_damage=True)
        (frame,) = self._source.frames(plan)
        return {name: value[0] for name, value in builder.build(frame).items()}

    def specs(self) -> dict[str, Spec]:
        """The specs that `batches` uses when given no features."""
        return choose_specs(None, self.schema, self._description.preset)

    def batches(
        self,
        batch_size: int,
        features: Features = None,
        shuffle: bool = True,
        seed: int = 0,
        epoch: int = 0,
        epochs: int | None = 1,
        rank: int | None = None,
        world_size: int = 1,
        last: Last = "short",
        *,
        prefetch_bytes: int = PREFETCH_BYTES,
    ) -> Stream:
        """Stream `epochs` epochs from `epoch` on, or endlessly if that is None.

        `features` is a list of names, or a dict from output names to specs. Each step gives
        `batch_size` records to each of `world_size` ranks, and `last` says what becomes of an
        epoch's tail: it is dealt evenly ("short"), dealt and padded ("pad"), left out ("drop"),
        or completed from the next epoch ("wrap").
        """
        epoch = whole_number("epoch", epoch)
        epochs = None if epochs is None else whole_number("epochs", epochs, 1)
        schedule = Schedule(
            len(self),
            whole_number("batch_size", batch_size, 1),
            whole_number("world_size", world_size, 1),
            last,
            None if epochs is None else epoch + epochs,
        )
        builder = self._builder(features)
        plan = self._plan(
            builder,
            batch_size=schedule.batch_size,
            shuffle=one_of("shuffle", shuffle, True, False),
            seed=whole_number("seed", seed, -MAX_INT64 - 1, 2 * MAX_INT64 + 1),
            epoch=epoch,
            epochs=epochs,
            rank=_choose_rank(rank, schedule.world_size),
            world_size=schedule.world_size,
            last=last,
        )
        prefetch_bytes = whole_number("prefetch_bytes", prefetch_bytes)
        return Stream(self._source, plan, schedule, builder, self.fingerprint, prefetch_bytes)

    def _builder(self, features: Features) -> BatchBuilder:
        specs = choose_specs(features, self.schema, self._description.preset)
        return BatchBuilder(specs, self.schema, partial(self._source.locate, self._description))

    def _plan(self, builder: BatchBuilder, **order: Any) -> Plan:
        return {
            "version": PLAN_VERSION,
            "view": {"dataset": self.name, "fingerprint": self.fingerprint},
            "features": {name: spec_to_json(spec) for name, spec in builder.specs.items()},
            "layouts": {
                name: [asdict(layout) for layout in binding.layouts]
                for name, binding in builder.bindings.items()
            },
            "compact": True,
            **order,
        }


def _choose_rank(rank: int | None, world_size: int) -> int:
    if rank is not None:
        return whole_number(f"With world_size={world_size}, rank", rank, 0, world_size - 1)
    launched = os.environ.get("WORLD_SIZE", "")
    if launched.isdecimal() and int(launched) > 1:
        raise RequestError(
            f"WORLD_SIZE is {launched} but no rank was given, so every rank would get the same "
            "data. Pass rank= and world_size=; or rank=0 to read it all in this process."
        )
    return 0
