"""Taking rows a bounded amount at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

CHUNK_BYTES = 1 << 20
_CHUNK_ROWS = 4096

Item = TypeVar("Item")


def chunked(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if size >= CHUNK_BYTES or len(chunk) >= _CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def rows_in_a_chunk(row_bytes: int) -> int:
    return max(1, min(_CHUNK_ROWS, CHUNK_BYTES // max(row_bytes, 1)))
