"""A plan: everything that decides a stream's batches, and the JSON that asks a server for them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from . import pins, views
from .columns import Layout
from .schedule import Schedule
from .schema import Schema

PLAN_VERSION = 1


class ResumePoint(NamedTuple):
    """A point between two steps, from which a stream can go on."""

    epoch: int
    position: int = 0
    window: str | None = None
    """The bucketing window that has been begun, as the server spells it."""
    skip: int = 0
    """Steps from here that belong to other readers."""
    wrapped_from: int | None = None
    """The epoch in which the last step began, if that step ran through a whole further epoch."""

    @classmethod
    def after(cls, metadata: Mapping[str, str], every: int) -> Self:
        """The point after the frame with that metadata, for a reader of one step in `every`."""
        began, epoch = int(metadata["epoch"]), int(metadata["next_epoch"])
        position, window = int(metadata["next_position"]), metadata.get("next_window")
        return cls(epoch, position, window, every - 1, began if epoch > began + 1 else None)


@dataclass(frozen=True)
class WireView:
    """A view as requests carry it. It may hold millions of indices, so it is serialised once."""

    document: views.View

    def encode(self) -> bytes:
        return self._json

    @cached_property
    def _json(self) -> bytes:
        return json.dumps(self.document).encode()

    @cached_property
    def summary(self) -> str:
        return views.summary(self.document)

    @cached_property
    def unpinned(self) -> "WireView":
        return WireView(views.without(self.document, "pins"))

    @cached_property
    def brief(self) -> "WireView":
        """Without rosters, which few requests need."""
        return WireView(views.without(self.document, "roster"))

    def pinned(self, schemas: Sequence[Schema], keys: Iterable[str | None] = ()) -> "WireView":
        return WireView(pins.pinned(self.document, schemas, keys))


@dataclass(frozen=True)
class Plan:
    """The body of `POST /v1/batches`. docs/http.md describes its fields."""

    view: WireView
    schedule: Schedule
    start: ResumePoint
    features: Mapping[str, Mapping[str, Any]]
    """Each output's spec, as JSON."""
    layouts: Mapping[str, Sequence[Layout]]
    shuffle: bool | Literal["blocks"] = False
    seed: int = 0
    rank: int = 0
    every: int = 1
    steps: int | None = None
    block_size: int | None = None
    bucket_by: str | None = None
    bucket_unit: str | None = None
    pack: Mapping[str, int] = field(default_factory=dict)
    apply: Sequence[Mapping[str, Any]] = ()
    """Each transform, as JSON."""
    decode: bool = True
    allow_damage: bool = False

    @property
    def epochs(self) -> int | None:
        """The epochs from that of `start` on; None for an endless stream."""
        end = self.schedule.end_epoch
        return None if end is None else max(end - self.start.epoch, 0)

    @property
    def is_empty(self) -> bool:
        """Whether nothing is left to ask for. Servers refuse such a plan."""
        return 0 in (self.epochs, self.steps)

    @property
    def bucket_key(self) -> str | None:
        """The feature that `bucket_by` measures, under its name in the view."""
        layouts = None if self.bucket_by is None else self.layouts.get(self.bucket_by)
        return (layouts and layouts[0].key) or self.bucket_by

    @property
    def unpinned(self) -> "Plan":
        return replace(self, view=self.view.unpinned, bucket_unit=None)

    @property
    def brief(self) -> "Plan":
        return replace(self, view=self.view.brief)

    def pinned(self, schemas: Sequence[Schema]) -> "Plan":
        keys = [layout.key for layouts in self.layouts.values() for layout in layouts]
        bucket = self.bucket_key
        unit = None if bucket is None else pins.bucket_unit(self.view.document, schemas, bucket)
        return replace(self, view=self.view.pinned(schemas, [*keys, bucket]), bucket_unit=unit)

    def encode(self) -> bytes:
        others = json.dumps(self.fields()).encode().removeprefix(b"{")
        return b'{"view": %b, %b' % (self.view.encode(), others)

    def fields(self) -> dict[str, Any]:
        """The request's fields other than the view.

        Optional ones are sent only when they are used, as a server refuses any that it predates.
        """
        optional = ("block_size", "bucket_by", "bucket_unit", "pack", "decode", "allow_damage")
        unused = Plan(self.view, self.schedule, self.start, {}, {})
        return {
            "version": PLAN_VERSION,
            "features": self.features,
            "layouts": {name: list(map(vars, layouts)) for name, layouts in self.layouts.items()},
            "compact": True,
            **_named(self, "shuffle", "seed", "epochs", "rank", "every", "steps"),
            **_named(self.schedule, "batch_size", "world_size", "last"),
            **_named(self.start, "epoch", "position", "window", "skip"),
            **({"apply": self.apply} if self.apply else {}),
            **_named(self, *(n for n in optional if getattr(self, n) != getattr(unused, n))),
        }


def _named(owner: object, *names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names}
