"""The operations that make one view from another, as requests spell them."""

import hashlib
from collections import Counter
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, WrapValidator, model_validator

from shardserve.catalog.roster import MAX_LENGTH
from shardserve.execution.executor import executor
from shardserve_client.core.arguments import MAX_INT64
from shardserve_client.core.packing import MAX_ROW_LENGTH
from shardserve_client.core.rows import MAX_OFFSET
from shardserve_client.core.schema import ValueType
from shardserve_client.core.stages import MAX_STAGES
from shardserve_client.core.views import MAX_MIX_LENGTH, MAX_OPS

from .selection import Numbers

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Integer = Annotated[int, Field(ge=-MAX_INT64, le=MAX_INT64)]
IndexList = Annotated[list[Integer], Field(fail_fast=True)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Offset = Annotated[int, Field(ge=-MAX_OFFSET, le=MAX_OFFSET)]
Separator = Integer | Annotated[float, Field(allow_inf_nan=False)]
RawItem = Annotated[str, Field(pattern=r"^(V[1-9][0-9]{0,8}|\|[biu]1|[<>][iuf][248]|[<>]c(8|16))$")]
Unit = Literal["bytes", "strings", "steps"]

MAX_ENTRIES = 1 << 16
"""In any object of a request, among a split's parts, and among all the sources of a mix."""
_MAX_MIX_DEPTH = 32
_MAX_NESTED_OPS = 320
"""Looking up a record takes two of Python's stack frames for each op."""
_MAX_APPLIED_OPS = 1 << 19
"""An op on a mix is applied to each of its sources."""


def key_of(*parts: object) -> str:
    """A cache key, of one size however deeply keys are made of other keys."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _as_array(given: Any, validate: Any) -> Numbers:
    return given if isinstance(given, np.ndarray) else np.array(validate(given), np.int64)


_LIST_AS_ARRAY = GetPydanticSchema(
    lambda _, handler: handler.generate_schema(Annotated[IndexList, WrapValidator(_as_array)])
)


class Strict(BaseModel):
    """A part of a request. Unknown fields are refused: ignored, they would give wrong batches."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_vast_objects(cls, given: Any) -> Any:
        """Pydantic would first word an error for each entry. Lists ask it to `fail_fast`."""
        executor.checkpoint()
        for part in (given, *given.values()) if isinstance(given, dict) else ():
            if isinstance(part, dict) and len(part) > MAX_ENTRIES:
                raise ValueError(f"an object may have {MAX_ENTRIES:,} entries, not {len(part):,}")
        return given


class _Op(Strict):
    """An operation. What is derived from it is cached, for all the sources of a mix to share."""

    @cached_property
    def key(self) -> str:
        return key_of(self)


class Where(_Op):
    """The records that match an expression."""

    op: Literal["where"] = "where"
    expression: str = Field(examples=["label == 1"])


class Sample(_Op):
    """An exact fraction of the records."""

    op: Literal["sample"] = "sample"
    fraction: float = Field(ge=0, le=1)
    among: str | None = Field(None, description="Records that fail this expression all stay.")
    seed: Seed = 0


class Split(_Op):
    """One of several disjoint parts that cover the records."""

    op: Literal["split"] = "split"
    weights: list[Weight] = Field(
        min_length=1, fail_fast=True, description="The size of each part."
    )
    part: int = Field(ge=0, description="Which of them to keep.")
    by: str | None = Field(None, description="Records that agree on this feature stay together.")
    seed: Seed = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.part >= len(self.weights) or not any(self.weights):
            raise ValueError("part must number one of the weights, which cannot all be zero")
        if len(self.weights) > MAX_ENTRIES:
            raise ValueError(f"a split may have {MAX_ENTRIES:,} parts")
        return self

    @cached_property
    def share(self) -> float:
        return self.weights[self.part] / sum(self.weights)

    @cached_property
    def bounds(self) -> tuple[Fraction, Fraction]:
        """Exactly where the part begins and ends, from 0 to 1."""
        before, own, after = (
            sum((Fraction(str(w)) * n for w, n in Counter(self.weights[part]).items()), Fraction())
            for part in (
                slice(self.part),
                slice(self.part, self.part + 1),
                slice(self.part + 1, None),
            )
        )
        return before / (total := before + own + after), (before + own) / total


class Slice(_Op):
    """A slice of the records, as of a Python list."""

    op: Literal["slice"] = "slice"
    start: Integer | None = None
    stop: Integer | None = None
    step: Integer | None = None


class Indices(_Op):
    """The records at listed positions."""

    op: Literal["indices"] = "indices"
    indices: Annotated[Numbers, _LIST_AS_ARRAY] = Field(
        description="Positions; negative ones count from the end."
    )

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(self.indices.data).hexdigest()


class Rename(_Op):
    """The same records, with features renamed or dropped."""

    op: Literal["rename"] = "rename"
    names: dict[str, str | None] = Field(description="New names by old; null drops a feature.")


class Windows(_Op):
    """A row for each step of each record, with the steps around it."""

    op: Literal["windows"] = "windows"
    features: dict[str, tuple[Offset, Offset]] = Field(
        min_length=1, description="Half-open ranges of steps. The first gives a record's steps."
    )
    stride: int = Field(1, ge=1, le=MAX_OFFSET, description="Steps from one row to the next.")
    edges: Literal["repeat", "zeros", "drop"] = "repeat"
    step_size: int | None = Field(
        None,
        ge=1,
        le=MAX_INT64,
        description="Values a step in the first feature, whatever its spec.",
    )
    raw: dict[str, RawItem] | None = Field(
        None, description="For features stored as one raw array, a step's size: V16 is 16 bytes."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(start >= stop for start, stop in self.features.values()):
            raise ValueError("a range is empty; they are half open, so [0, 1] is one step")
        return self


class Chunks(_Op):
    """The records' values, joined end to end and cut into rows of one length."""

    op: Literal["chunks"] = "chunks"
    features: list[str] = Field(min_length=1, max_length=MAX_ENTRIES, fail_fast=True)
    length: int = Field(ge=1, le=MAX_ROW_LENGTH)
    separators: Annotated[list[Separator], Field(fail_fast=True)] | None = Field(
        None, description="For each feature, the value that follows each record."
    )
    overlap: int = Field(0, ge=0, description="Values of a row that the next one repeats.")
    raw: dict[str, RawItem] | None = Field(
        None, description="For features stored as one raw array, their NumPy type, such as <u2."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overlap >= self.length:
            raise ValueError("overlap must be less than length")
        if self.separators is not None and len(self.separators) != len(self.features):
            raise ValueError("there must be a separator for each feature")
        return self


Op = Where | Sample | Split | Slice | Indices | Rename
"""Those that leave the rows as they are, and choose among them or rename their features."""
ViewOp = Annotated[Op | Windows | Chunks, Field(discriminator="op")]


class Pin(Strict):
    """What a request takes one stored feature to be, whatever the schema has come to say."""

    unit: Unit | None = Field(None, description="What `len` counts.")
    classes: dict[str, Integer] = Field({}, description="Numbers of classes, by name.")
    feature_list: bool = False
    absent: bool = Field(False, description="No record has it, so the schema need not.")
    type: ValueType | None = Field(None, description="That of an absent feature.")
    stored_dtype: str | None = Field(
        None,
        pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64)|>[iuf][248])$",
        description="The type of the numbers that its bytes hold, for comparisons.",
    )
    partition: str | None = Field(None, description="For a partition key, its values' digest.")


class View(Strict):
    """A stored dataset or a mix, and what is then done to it."""

    dataset: str | None = None
    fingerprint: str | None = Field(None, description="Refuse any other snapshot.")
    roster: str | None = Field(
        None, max_length=MAX_LENGTH, description="That snapshot's, to restore it if need be."
    )
    pins: dict[str, Pin] = Field({}, description="For a dataset, by stored feature.")
    mix: "Mix | None" = None
    ops: list[ViewOp] = Field([], max_length=MAX_OPS, fail_fast=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.dataset is None) == (self.mix is None) or (self.mix and self.fingerprint):
            raise ValueError("give either a dataset, with its fingerprint if known, or a mix")
        if self.roster and not self.fingerprint:
            raise ValueError("a roster goes with a fingerprint")
        if self.mix and self.pins:
            raise ValueError("pins belong to a mix's sources")
        sources, depth, nested, applied = self.extent
        if (
            sources > MAX_ENTRIES
            or depth > _MAX_MIX_DEPTH
            or nested > _MAX_NESTED_OPS
            or applied > _MAX_APPLIED_OPS
        ):
            raise ValueError(
                f"a mix may have {MAX_ENTRIES:,} sources, nested {_MAX_MIX_DEPTH} deep, with "
                f"{_MAX_NESTED_OPS} operations on any one of them and {_MAX_APPLIED_OPS:,} on all"
            )
        return self

    @cached_property
    def extent(self) -> tuple[int, int, int, int]:
        """Stored datasets; depth of mixes; the most ops on one dataset; the ops on all of them."""
        if self.mix is None:
            return 1, 0, len(self.ops), len(self.ops)
        counts, depths, nested, applied = zip(
            *(s.view.extent for s in self.mix.sources), strict=True
        )
        count, ops = sum(counts), len(self.ops)
        return count, max(depths) + 1, max(nested) + ops, sum(applied) + count * ops


class WeightedView(Strict):
    """A source of a mix."""

    view: View
    weight: Weight


class Stage(Strict):
    """The weights of a mix from one row of its stream on."""

    start: int = Field(ge=0, le=MAX_INT64, description="Counted through the epochs.")
    weights: list[Weight] = Field(fail_fast=True)


class Mix(Strict):
    """Several views, drawn from by weight."""

    sources: list[WeightedView] = Field(min_length=1, fail_fast=True)
    length: int | None = Field(None, ge=1, le=MAX_MIX_LENGTH, description="Records an epoch.")
    seed: Seed = 0
    stages: list[Stage] = Field([], max_length=MAX_STAGES, fail_fast=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not any(source.weight for source in self.sources):
            raise ValueError("the weights cannot all be zero")
        if any(len(s.weights) != len(self.sources) or not any(s.weights) for s in self.stages):
            raise ValueError("each stage needs a weight for each source, and not all zero")
        if any(one.start >= later.start for one, later in pairwise(self.stages)):
            raise ValueError("each stage must start after the one before")
        return self


View.model_rebuild()
