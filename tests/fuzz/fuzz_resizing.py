"""Resizing: the vector kernels, the portable ones and NumPy must agree to the bit."""

from unittest.mock import patch

import numpy as np

from shardserve import native
from shardserve.pipeline.decode.geometry import Axis, Geometry
from shardserve.pipeline.decode.resample import render

USES_C = True
SHORT = 600
OUTCOMES = ["resized"]


def case(pick, folder):
    shape = (pick.randint(1, 20), pick.randint(1, pick.choice([5, 90])), pick.choice([1, 3, 4]))
    source = np.random.default_rng(pick.getrandbits(32)).integers(0, 256, shape, np.uint8)
    source = source.astype(pick.choice(["u1", "u1", "f4"]))
    geometry = Geometry(draw_axis(pick, shape[0]), draw_axis(pick, shape[1]), pick.random() < 0.5)
    method = pick.choice(["bilinear", "bilinear", "bilinear", "nearest", "bicubic", "area"])
    antialias, results = pick.random() < 0.2, []
    for enabled, portable in [(False, False), (True, True), (True, False)]:
        native.kernels.select_instructions(portable)
        results.append(np.empty((geometry.down.size, geometry.across.size, shape[2]), source.dtype))
        with patch.object(native, "enabled", enabled):
            render(source, geometry, method, antialias, results[-1])
        assert np.array_equal(results[-1], results[0])
    return "resized"


def draw_axis(pick, stored):
    start, end = pick.choice([(0, stored), sorted(pick.sample(range(stored + 1), 2))])
    resized = pick.randint(1, 50)
    offset, size = pick.choice([(0, resized), (pick.randint(-9, 9), pick.randint(1, 50))])
    return Axis(start, end - start, resized, offset, size)
