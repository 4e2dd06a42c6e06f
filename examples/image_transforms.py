"""RandAugment and mixup, which the server runs for augmented_images.py."""

from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import shardserve
from shardserve_client import Batch


def affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


# Each takes an image, and a strength from -1 to 1.
OPERATIONS = [
    lambda image, s: image,
    lambda image, s: ImageOps.autocontrast(image),
    lambda image, s: ImageOps.equalize(image),
    lambda image, s: ImageOps.solarize(image, round(256 * (1 - abs(s)))),
    lambda image, s: ImageOps.posterize(image, round(8 - 4 * abs(s))),
    lambda image, s: ImageEnhance.Color(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * s),
    lambda image, s: image.rotate(30 * s, Image.Resampling.BILINEAR),
    lambda image, s: affine(image, 1, 0.3 * s, 0, 0, 1, 0),
    lambda image, s: affine(image, 1, 0, 0, 0.3 * s, 1, 0),
    lambda image, s: affine(image, 1, 0, 0.45 * s * image.width, 0, 1, 0),
    lambda image, s: affine(image, 1, 0, 0, 0, 1, 0.45 * s * image.height),
]


@shardserve.transform(version=1)
def rand_augment(
    row: dict[str, Any], rng: np.random.Generator, operations: int = 2, magnitude: float = 9
) -> dict[str, Any]:
    """Apply so many random operations to the image, at a magnitude from 0 to 30."""
    image = Image.fromarray(row["image"])
    for number in rng.integers(len(OPERATIONS), size=operations):
        image = OPERATIONS[number](image, float(rng.choice([-1, 1])) * magnitude / 30)
    return {**row, "image": image}


@shardserve.transform(version=1, batched=True)
def mixup(
    batch: Batch, rng: np.random.Generator, classes: int, alpha: float = 0.2
) -> dict[str, Any]:
    """Blend each image and its one-hot label with those of another row."""
    share, labels = rng.beta(alpha, alpha), np.eye(classes, dtype=np.float32)[batch["label"]]
    partner = np.arange(len(labels))
    partner[batch.mask] = rng.permutation(partner[batch.mask])  # Never a padding row.
    images = share * batch["image"] + (1 - share) * batch["image"][partner]
    return {
        "image": images.round().astype(np.uint8),  # Bytes are cheaper to send than floats.
        "label": share * labels + (1 - share) * labels[partner],
    }
