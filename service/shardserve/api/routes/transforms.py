"""The route that lists the server's transforms."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

router = APIRouter(prefix="/v1", tags=["batches"])


class TransformInfo(BaseModel):
    """A function that a plan may name in `apply`."""

    name: str
    version: int | str
    doc: str = Field(description="Its docstring.")
    batched: bool = Field(description="Whether it takes a whole batch, rather than a row.")
    options: dict[str, Any] = Field(description="Each with its default; null if it is required.")
    required: list[str]
    takes_any_option: bool


class TransformList(BaseModel):
    """The transforms that `--transforms` has loaded."""

    transforms: list[TransformInfo]


@router.get("/transforms")
async def list_transforms(request: Request) -> TransformList:
    loaded = request.app.state.transforms.values()
    return TransformList(transforms=[TransformInfo(**found.definition) for found in loaded])
