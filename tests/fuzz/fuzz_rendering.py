"""Rendering: whatever the options and the stored bytes, the kernel must agree with its twin."""

from random import Random

from numpy.random import default_rng

from decoding.pictures import any_cursors, any_jpeg, any_options, decode, decode_by_twin
from shardserve.decode import cache
from shardserve.execution.executor import executor
from shardserve.native import kernels
from shardserve.settings import Settings
from shardserve_client import Image

from .mutations import mutate_bytes

USES_C = True
SHORT = 400
OUTCOMES = ["raw", "decoded", "refused"]
CHOICE_BYTES = 128
MAX_PIXELS = 1 << 16

CACHED, UNCACHED = Settings(decode_cache=100_000), Settings(decode_cache=0)


class Choices(Random):
    """Choices read from bytes, so that a small mutation changes few of them. Then come zeros."""

    def __init__(self, data):
        self.data = data

    def getrandbits(self, count):
        taken, self.data = self.data[: (count + 7) // 8], self.data[(count + 7) // 8 :]
        return int.from_bytes(taken) % (1 << count)

    def random(self):
        return self.getrandbits(16) / (1 << 16)


def example(pick):
    return pick.randbytes(CHOICE_BYTES) + any_jpeg(default_rng(pick.getrandbits(32)))


def case(pick, folder):
    data = example(pick)
    return check(mutate_bytes(pick, data) if pick.random() < 0.5 else data)


def check(data):
    pick, value = Choices(data[:CHOICE_BYTES]), data[CHOICE_BYTES:]
    is_raw, is_portable = pick.random() < 0.3, pick.random() < 0.15
    options = any_options(pick)
    if is_raw:
        width, channels = pick.randint(1, 200), options["channels"]
        height = max(1, len(value) // width // channels)
        value, layout = value[: height * width * channels], pick.choice(["HWC", "CHW"])
        shape = (height, width, channels) if layout == "HWC" else (channels, height, width)
        options |= {"stored_shape": shape, "stored_layout": layout}
    elif not (size := kernels.jpeg_size(value)) or size[0] * size[1] > MAX_PIXELS:
        return "declined"
    batch = Image(**options), [value] * 2, any_cursors(pick, 2), pick.getrandbits(64)
    executor.configure(UNCACHED)
    theirs = decode_by_twin(*batch)
    kernels.select_instructions(is_portable)
    assert decode(*batch) == theirs
    # The second image is a hit. The cache is small, and every other view is idle.
    executor.configure(CACHED)
    cache.WorkloadCache.begin_batch(data, "", 10**6)
    assert decode(*batch, data) == theirs
    kernels.select_instructions(False)
    return "refused" if theirs[2] else "raw" if is_raw else "decoded"
