"""The operations that make one view from another, as requests spell them."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from shardserve_client.core.arguments import MAX_INT64
from shardserve_client.core.schema import ValueType
from shardserve_client.core.views import MAX_MIX_LENGTH, MAX_OPS

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Integer = Annotated[int, Field(ge=-MAX_INT64, le=MAX_INT64)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Unit = Literal["bytes", "strings", "steps"]

MAX_ENTRIES = 1 << 16
"""In any object of a request, among a split's parts, and among all the sources of a mix."""
_MAX_MIX_DEPTH = 32
_MAX_NESTED_OPS = 320
"""Looking up a record takes two of Python's stack frames for each op."""


class Strict(BaseModel):
    """A field that an older server ignored would give wrong batches in silence."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_vast_objects(cls, given: Any) -> Any:
        """Pydantic would first word an error for each entry. Lists ask it to `fail_fast`."""
        for part in (given, *given.values()) if isinstance(given, dict) else ():
            if isinstance(part, dict) and len(part) > MAX_ENTRIES:
                raise ValueError(f"an object may have {MAX_ENTRIES:,} entries, not {len(part):,}")
        return given


class Where(Strict):
    op: Literal["where"] = "where"
    expression: str = Field(examples=["label == 1"])


class Sample(Strict):
    op: Literal["sample"] = "sample"
    fraction: float = Field(ge=0, le=1)
    among: str | None = Field(None, description="Records that fail this expression all stay.")
    seed: Seed = 0


class Split(Strict):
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


class Slice(Strict):
    """As Python slices a list."""

    op: Literal["slice"] = "slice"
    start: Integer | None = None
    stop: Integer | None = None
    step: Integer | None = None


class Indices(Strict):
    op: Literal["indices"] = "indices"
    indices: list[Integer] = Field(
        fail_fast=True, description="Positions; negative ones count from the end."
    )


class Rename(Strict):
    op: Literal["rename"] = "rename"
    names: dict[str, str | None] = Field(description="New names by old; null drops a feature.")


Op = Annotated[Where | Sample | Split | Slice | Indices | Rename, Field(discriminator="op")]


class Pin(Strict):
    """What a request takes one stored feature to be, whatever the schema has come to say."""

    unit: Unit | None = Field(None, description="What `len` counts.")
    classes: dict[str, Integer] = Field({}, description="Numbers of classes, by name.")
    feature_list: bool = False
    absent: bool = Field(False, description="No record has it, so the schema need not.")
    type: ValueType | None = Field(None, description="That of an absent feature.")


class View(Strict):
    """A stored dataset or a mix, and what is then done to it."""

    dataset: str | None = None
    fingerprint: str | None = Field(None, description="Refuse any other snapshot.")
    pins: dict[str, Pin] = Field({}, description="For a dataset, by stored feature.")
    mix: "Mix | None" = None
    ops: list[Op] = Field([], max_length=MAX_OPS, fail_fast=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.dataset is None) == (self.mix is None) or (self.mix and self.fingerprint):
            raise ValueError("give either a dataset, with its fingerprint if known, or a mix")
        if self.mix and self.pins:
            raise ValueError("pins belong to a mix's sources")
        for number, (depth, ops) in enumerate(self._paths()):
            if number == MAX_ENTRIES or depth > _MAX_MIX_DEPTH or ops > _MAX_NESTED_OPS:
                raise ValueError(
                    f"a mix may have {MAX_ENTRIES:,} sources, nested {_MAX_MIX_DEPTH} deep, and "
                    f"{_MAX_NESTED_OPS} operations on any one of them"
                )
        return self

    def _paths(self) -> Iterator[tuple[int, int]]:
        """For each stored dataset, the mixes that it is in, and the ops that it goes through."""
        if self.mix is None:
            yield 0, len(self.ops)
            return
        for source in self.mix.sources:
            yield from ((depth + 1, ops + len(self.ops)) for depth, ops in source.view._paths())


class WeightedView(Strict):
    view: View
    weight: Weight


class Mix(Strict):
    sources: list[WeightedView] = Field(min_length=1, fail_fast=True)
    length: int | None = Field(None, ge=1, le=MAX_MIX_LENGTH, description="Records an epoch.")
    seed: Seed = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not any(source.weight for source in self.sources):
            raise ValueError("the weights cannot all be zero")
        return self


View.model_rebuild()
