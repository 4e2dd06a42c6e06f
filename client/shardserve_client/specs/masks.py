"""The spec for segmentation masks that follow their image."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ..core.ragged import Ragged
from ..core.schema import Schema
from ..errors import RequestError, RowError
from .base import Binding, Output, Spec
from .images import Image, Interpolation, Pixels, require_pixels

_FOLLOWED = ("size", "fit", "layout", "short_side", "padding", "area", "aspect", "flip", "seed")


@dataclass(frozen=True, repr=False)
class Mask(Image):
    """An image of labels, cropped, resized and flipped as the output called `image` is.

    It has that image's size and layout, and takes the nearest pixel, so that no label is made
    up. The two must be stored at the same size.
    """

    image: str
    channels: int = field(default=1, kw_only=True)

    # Not the caller's to choose.
    interpolation: Interpolation = field(default="nearest", init=False)
    antialias: bool = field(default=False, init=False)
    size: Any = field(default=Pixels.size, init=False)
    fit: Any = field(default=Pixels.fit, init=False)
    layout: Any = field(default=Pixels.layout, init=False)
    short_side: Any = field(default=Pixels.short_side, init=False)
    padding: Any = field(default=Pixels.padding, init=False)
    area: Any = field(default=Pixels.area, init=False)
    aspect: Any = field(default=Pixels.aspect, init=False)
    flip: Any = field(default=Pixels.flip, init=False)
    seed: Any = field(default=Pixels.seed, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.image, str):
            raise RequestError(f"image must be the name of an output, not {self.image!r}.")

    def _check_among(self, specs: Mapping[str, Spec]) -> None:
        require_pixels(self.image, {n: s for n, s in specs.items() if not isinstance(s, Mask)})

    def _following(self, specs: Mapping[str, Spec]) -> Spec:
        image, mask = specs[self.image], copy.copy(self)
        assert isinstance(image, Pixels)
        mask._set(**{name: getattr(image, name) for name in _FOLLOWED})
        mask._set(size=image._frame_size)
        return mask

    def _for_server(self) -> Spec:
        """An image with the same geometry and seed gets the same random choices."""
        options = {option.name: getattr(self, option.name) for option in fields(Image)}
        return Image(**options)._for_server()

    def _bind(self, key: str, schema: Schema) -> Binding:
        return super()._bind(key, schema)._replace(finish=self._compare_sizes)

    def _compare_sizes(self, output: Output, outputs: Mapping[str, Output]) -> Output:
        own, other = output.geometry, outputs[self.image].geometry
        assert own is not None and other is not None
        own, other = own[:, 4:6].astype(int), other[:, 4:6].astype(int)
        errors = list(output.errors)
        for row in np.flatnonzero((own != other).any(1) & own.all(1) & other.all(1)).tolist():
            sizes = tuple(own[row].tolist()), tuple(other[row].tolist())
            problem = f"has size {sizes[0]}, but its image {self.image!r} has {sizes[1]}"
            if self.on_error == "error":
                raise RowError(row, problem)
            errors.append(RowError(row, problem))
            _clear(output.value[row])
        return output._replace(errors=errors)


def _clear(value: Any) -> None:
    if isinstance(value, Ragged) or value.dtype == object:
        for part in value:
            _clear(part)
    else:
        value[...] = 0
