"""JPEG: whatever the kernel takes, libjpeg-turbo must take too, and give the same pixels."""

import numpy as np

from decoding.pictures import any_cursors, any_jpeg, any_options, decode, decode_by_twin
from shardserve.formats import jpeg
from shardserve.native import kernels
from shardserve_client import Image

from .mutations import mutate_bytes

USES_C = True
SHORT = 150
OUTCOMES = ["decoded"]
MAX_PIXELS = 1 << 20


def case(pick, folder):
    kernels.select_instructions(False)
    whole = any_jpeg(np.random.default_rng(pick.getrandbits(32)))
    scan = whole.index(b"\xff\xda") + 14
    taken = 0
    for _ in range(30):
        if pick.random() < 0.5:
            data = mutate_bytes(pick, whole[:scan]) + whole[scan:]
        else:
            data = whole[:scan] + mutate_bytes(pick, whole[scan:-2]) + whole[-2:]
        taken += agrees(pick, memoryview(np.frombuffer(data, np.uint8).copy()))
    return "decoded" if taken else "declined"


def agrees(pick, data):
    if not (size := kernels.jpeg_size(data)) or size[0] * size[1] > MAX_PIXELS:
        return False
    channels, colours = pick.choice([(1, "GRAY"), (3, "RGB"), (3, "RGB")])
    whole = jpeg.decode_usual(data, channels)
    if size[0] * size[1] < 20_000 and pick.random() < 0.3:
        batch = Image(**any_options(pick)), [data], any_cursors(pick, 1)
        assert decode(*batch) == decode_by_twin(*batch)
    assert whole is None or np.array_equal(whole, jpeg.decode_any(data, colours))
    return whole is not None
