"""A plan: everything that decides a stream's batches."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from shardserve_client.core.arguments import MAX_INT64
from shardserve_client.core.columns import Layout
from shardserve_client.core.packing import MAX_ROW_LENGTH
from shardserve_client.core.schedule import BLOCK_SIZE, MAX_BATCH_SIZE, MAX_EVERY, Last
from shardserve_client.core.schema import ValueType
from shardserve_client.core.state import WINDOW_PATTERN

from .views.ops import Strict as Strict
from .views.ops import Unit
from .views.ops import View as View

Count = Annotated[int, Field(ge=0, le=MAX_INT64)]
Positive = Annotated[int, Field(ge=1, le=MAX_INT64)]


class ColumnLayout(Strict):
    """A stored feature, and the shape of column to read it into."""

    key: str | None
    type: ValueType
    width: Positive | None = None
    keep_steps: bool = False
    required: bool = True

    def layout(self) -> Layout:
        return Layout(self.key, self.type, self.width, self.keep_steps, self.required)


class Apply(Strict):
    """One of the server's transforms, with its options."""

    name: str
    options: dict[str, Any] = Field({}, description="Its keyword arguments.")
    on_error: Literal["error", "mask"] = "error"
    version: int | str | None = Field(None, description="Refuse any other version.")


Applies = Annotated[list[Apply], Field(max_length=64, fail_fast=True)]


class Order(Strict):
    """The part of a plan that decides which records come when."""

    batch_size: int = Field(32, ge=1, le=MAX_BATCH_SIZE)
    shuffle: bool | Literal["blocks"] = True
    block_size: int = Field(
        BLOCK_SIZE, ge=1, le=MAX_BATCH_SIZE, description="Records in a run of the block shuffle."
    )
    seed: int = Field(0, ge=-(2**63), lt=2**64)
    epoch: int = Field(0, ge=0, le=2**62)
    position: Count = Field(0, description="Records of the first epoch that are already done.")
    epochs: Positive | None = Field(1, description="Null for an endless stream.")
    steps: Positive | None = Field(None, description="Stop after this many batches.")
    skip: Count = Field(0, description="Steps to pass over, unread, before the first.")
    every: int = Field(1, ge=1, le=MAX_EVERY, description="Give one step in so many.")
    rank: Count = 0
    world_size: int = Field(1, ge=1, le=MAX_BATCH_SIZE)
    last: Last = "short"
    bucket_by: str | None = Field(None, description="Put similar lengths of this in one step.")
    window: str | None = Field(
        None, pattern=WINDOW_PATTERN, description="To resume bucketing: a frame's `next_window`."
    )


class Plan(Order):
    """A request for a stream of batches."""

    version: Literal[1] = 1
    view: View
    features: dict[str, dict[str, Any]] | Annotated[list[str], Field(fail_fast=True)] | None = (
        Field(
            None,
            description="Names, or specs by output name.",
            examples=[{"label": {"spec": "Fixed"}}],
        )
    )
    layouts: dict[str, Annotated[list[ColumnLayout], Field(fail_fast=True)]] = Field(
        {}, description="For an output, the columns that the client expects, whatever the schema."
    )
    pack: dict[str, Annotated[int, Field(ge=1, le=MAX_ROW_LENGTH)]] = Field(
        {}, description="For each output to pack, the length of a row."
    )
    bucket_unit: Unit | None = Field(
        None, description="What `bucket_by` counts in a bytes feature, whatever the schema."
    )
    apply: Applies = Field([], description="Transforms to apply, in order.")
    compact: bool = Field(False, description="Allow narrowed integers and padded bytes.")
    decode: bool = Field(
        True, description="False leaves images and audio for the reader to decode."
    )
    allow_damage: bool = Field(False, description="Read a damaged dataset's valid records.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pack and self.bucket_by is not None:
            raise ValueError("pack and bucket_by cannot be used together")
        return self
