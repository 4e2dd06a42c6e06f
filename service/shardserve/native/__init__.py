"""The C kernels. Each has a readable Python twin, which serves where they were not built."""

import os

SLACK = 128
"""Readable bytes that must follow any data given to the scanner."""

try:
    from . import _kernels as kernels
except ImportError:
    _absent = "the C extension is not built; install a C compiler and reinstall"
else:
    _absent = "SHARDSERVE_NO_NATIVE is set" if os.environ.get("SHARDSERVE_NO_NATIVE") else ""
    _instructions = kernels.select_instructions(False)

enabled = not _absent

__all__ = ["SLACK", "describe", "enabled", "kernels"]


def describe() -> str:
    """Say which path parses records."""
    if enabled:
        return "native (checksums: {}, integers: {})".format(*_instructions)
    return f"protobuf, which is far slower ({_absent})"
