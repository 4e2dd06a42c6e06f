"""Resizing and encoding pixels, for the image and video converters."""

import io

import numpy as np
from PIL import Image

from shardserve.decode.augment import Axis, Geometry
from shardserve.decode.resize import render
from shardserve_client.core.columns import Array


def resize(pixels: Array, size: tuple[int, int] | None, antialias: bool) -> Array:
    """As the spec `Image(size)` and `tf.image.resize` do."""
    if size is None or size == pixels.shape[:2]:
        return pixels
    down, across = (Axis(0, old, new, 0, new) for old, new in zip(pixels.shape, size, strict=False))
    resized = np.empty((*size, pixels.shape[2]), pixels.dtype)
    render(pixels, Geometry(down, across, False), "bilinear", antialias, resized)
    return resized


def encode(pixels: Array, jpeg_quality: int | None) -> bytes:
    """As PNG, if there is no quality."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    encoded = io.BytesIO()
    if jpeg_quality is None:
        image.save(encoded, "PNG")
    else:
        image.save(encoded, "JPEG", quality=jpeg_quality)
    return encoded.getvalue()
