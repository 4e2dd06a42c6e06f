"""A plan: everything that decides a stream's batches."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from shardserve_client.arguments import MAX_INT64
from shardserve_client.columns import Layout
from shardserve_client.schedule import MAX_BATCH_SIZE, Last
from shardserve_client.schema import ValueType

Count = Annotated[int, Field(ge=0, le=MAX_INT64)]
Positive = Annotated[int, Field(ge=1, le=MAX_INT64)]


class Strict(BaseModel):
    """A field that an older server ignored would give wrong batches in silence."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class View(Strict):
    dataset: str
    fingerprint: str | None = Field(None, description="Refuse any other snapshot.")


class ColumnLayout(Strict):
    key: str | None
    type: ValueType
    width: Positive | None = None
    keep_steps: bool = False
    required: bool = True

    def layout(self) -> Layout:
        return Layout(self.key, self.type, self.width, self.keep_steps, self.required)


class Order(Strict):
    """Which records come when."""

    batch_size: int = Field(32, ge=1, le=MAX_BATCH_SIZE)
    shuffle: bool = True
    seed: int = Field(0, ge=-(2**63), lt=2**64)
    epoch: Count = 0
    position: Count = Field(0, description="Records of the first epoch that are already done.")
    epochs: Positive | None = Field(1, description="Null for an endless stream.")
    steps: Positive | None = Field(None, description="Stop after this many batches.")
    rank: Count = 0
    world_size: int = Field(1, ge=1, le=MAX_BATCH_SIZE)
    last: Last = "short"


class Plan(Order):
    version: Literal[1] = 1
    view: View
    features: dict[str, dict[str, Any]] | list[str] | None = Field(
        None, description="Names, or specs by output name.", examples=[{"label": {"spec": "Fixed"}}]
    )
    layouts: dict[str, list[ColumnLayout]] = Field(
        {}, description="For an output, the columns that the client expects, whatever the schema."
    )
    compact: bool = Field(False, description="Allow narrowed integers and padded bytes.")
    decode: bool = Field(
        True, description="False leaves images and audio for the reader to decode."
    )
    allow_damage: bool = Field(False, description="Read a damaged dataset's sound records.")
