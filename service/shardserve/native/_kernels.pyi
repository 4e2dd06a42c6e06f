from collections.abc import Callable
from mmap import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Handle: ...

def new_scanner(examples_only: bool, max_keys: int, /) -> Handle: ...
def scan(scanner: Handle, data: memoryview, size: int, offset: int, /) -> tuple[int, int, bytes]:
    """Bytes taken, why it stopped, and a buffer of the index entries of the records taken."""

def scan_summary(scanner: Handle, /) -> tuple[int, int, int, int, bool, list[tuple[Any, ...]]]:
    """The fields of a ShardTally, and of each FeatureTally, in order."""

def find_header(data: bytes | memoryview, /) -> int: ...
def open_shards(shards: tuple[tuple[bytes, bytes, int], ...], max_maps: int, /) -> Handle:
    """Each shard is its data's path, its index's path and its record count."""

def compile_requests(
    requests: tuple[tuple[bytes, int, int, int, bool, bool], ...], /
) -> Handle: ...
def read_batch(
    shards: Handle,
    requests: Handle,
    numbers: NDArray[np.int64],
    compact: bool,
    make_array: Callable[..., Any],
    in_memory: tuple[memoryview | None, ...] = (),
    /,
) -> list[tuple[Any, ...]] | tuple[int, int]:
    """The parts of each column, or else a `Status` and the row at fault.

    `in_memory` is empty, or has for each row its record, or None to read it from its file.
    """

def read_frames(
    shards: Handle,
    requests: Handle,
    numbers: NDArray[np.int64],
    compact: bool,
    names: tuple[bytes, ...],
    metadata: tuple[bytes, ...],
    /,
) -> tuple[list[Any], int]:
    """The pieces of a frame for each item of `metadata`, up to the first fault, and their count."""

def stored_size(shards: Handle, numbers: NDArray[np.int64], /) -> int | None:
    """The bytes of those records, framing included; None if one cannot be looked up."""

def locate(shards: Handle, numbers: NDArray[np.int64], out: NDArray[np.int64], /) -> bool:
    """Fill each row of `out` with a record's shard, start and stop; False if one is not found."""

def resample(*arrays: NDArray[Any]) -> None:
    """Takes the source, the array to fill, the rows' places and weights, and the columns'."""

def bilinear(*arrays: NDArray[Any]) -> None:
    """The same, for uint8 and two taps, in fixed point."""

def jpeg_size(file: memoryview, /) -> tuple[int, int] | None:
    """Height and width, if its header is of the usual kind."""

def decode_jpeg(file: memoryview, out: NDArray[np.uint8], /) -> bool:
    """Fill `out`, of 1 or 3 channels; or decline, and leave the file to libjpeg."""

def render_images(
    recipe: tuple[Any, ...],
    cache: tuple[mmap, int, int, bool] | None,
    *arrays: NDArray[Any] | bytearray,
) -> None:
    """Render images for some milliseconds. Calls on any threads go on where others left off.

    The arrays are the data; each image's start, stop, cursor and slot; the batch; each image's
    transform and outcome; and the number of the next image.
    """

def cache_begin_batch(memory: mmap, name: int, lookups: int, /) -> int:
    """The number of the workload that has this name."""

def cache_get(
    cache: tuple[mmap, int, int, bool], encoded: memoryview, /
) -> tuple[bytearray, int, int] | None:
    """A copy of the pixels, and the stored image's height and width."""

def cache_offer(
    cache: tuple[mmap, int, int, bool],
    encoded: memoryview,
    pixels: NDArray[Any],
    height: int,
    width: int,
    /,
) -> None: ...
def permute(positions: NDArray[np.int64], size: int, bits: int, keys: bytes, /) -> None: ...
def select_instructions(portable: bool, /) -> tuple[str, str]:
    """Name the checksum and integer code now in use. Not safe while other threads read."""
