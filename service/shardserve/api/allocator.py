"""Keeping glibc's allocator from holding many times the memory in use. Elsewhere, nothing."""

import ctypes

_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "gnu_get_libc_version")


def limit_arenas(count: int) -> None:
    """Each keeps up to 64 MiB that it has freed, and any passing thread would get its own."""
    if _is_glibc:
        _libc.mallopt(_M_ARENA_MAX, count)


def trim() -> None:
    """Give back the gaps that batches of differing sizes have left."""
    if _is_glibc:
        _libc.malloc_trim(ctypes.c_size_t(0))
