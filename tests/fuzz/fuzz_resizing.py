"""Resizing: the vector kernels, the portable ones and NumPy must agree to the bit."""

from unittest.mock import patch

import numpy as np

from decoding.pictures import any_geometry
from shardserve import native
from shardserve.decode.resize import render

USES_C = True
SHORT = 600
OUTCOMES = ["resized"]


def case(pick, folder):
    shape = (pick.randint(1, 20), pick.randint(1, pick.choice([5, 90])), pick.choice([1, 3, 4]))
    source = np.random.default_rng(pick.getrandbits(32)).integers(0, 256, shape, np.uint8)
    source = source.astype(pick.choice(["u1", "u1", "f4"]))
    geometry = any_geometry(pick, *shape[:2])
    method = pick.choice(["bilinear", "bilinear", "bilinear", "nearest", "bicubic", "area"])
    antialias, results = pick.random() < 0.2, []
    for enabled, portable in [(False, False), (True, True), (True, False)]:
        native.kernels.select_instructions(portable)
        results.append(np.empty((geometry.down.size, geometry.across.size, shape[2]), source.dtype))
        with patch.object(native, "enabled", enabled):
            render(source, geometry, method, antialias, results[-1])
        assert np.array_equal(results[-1], results[0])
    return "resized"
