"""The shuffle: a permutation that is computed, never stored.

A Feistel network scrambles the numbers below a power of two; one that lands beyond the dataset
is scrambled again until it lands inside (cycle walking, after Black and Rogaway). The halves
are combined by addition and the domain has at least 8 bits, because XOR, or a smaller domain,
is measurably biased on small datasets. The round function is SplitMix64's finaliser.

Saved states and published results depend on this order, so none of it may ever change.
"""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardserve import native

ROUNDS = 10
MIN_BITS = 8


def permute(
    positions: NDArray[np.int64], size: int, seed: int, epoch: int | str
) -> NDArray[np.int64]:
    """The records at those positions of the epoch's order. Other uses name themselves instead."""
    bits, keys = max(MIN_BITS, (size - 1).bit_length()), _round_keys(seed, epoch)
    records = np.array(positions, np.int64)
    if native.enabled:
        native.kernels.permute(records, size, bits, keys)
    else:
        _permute_in_numpy(records.view(np.uint64), size, bits, np.frombuffer(keys, "<u8"))
    return records


@lru_cache(maxsize=256)
def _round_keys(seed: int, epoch: int | str) -> bytes:
    # Hashing the pair keeps one seed's second epoch from being another's first.
    return hashlib.shake_128(f"shardserve order 1 {seed} {epoch}".encode()).digest(8 * ROUNDS)


def _permute_in_numpy(
    values: NDArray[np.uint64], size: int, bits: int, keys: NDArray[np.uint64]
) -> None:
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    walking = np.arange(len(values))
    while len(walking):
        low, high = values[walking] & low_mask, values[walking] >> low_bits
        for first, second in keys.reshape(-1, 2):
            high = (high + mix_bits(low + first)) & high_mask
            low = (low + mix_bits(high + second)) & low_mask
        values[walking] = high << low_bits | low
        walking = walking[values[walking] >= size]


def mix_bits(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)
