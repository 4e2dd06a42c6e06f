"""The C kernels. Each has a readable Python twin, which serves where they were not built."""

import logging
import os
from enum import IntEnum

SLACK = 128
"""Readable bytes that must follow any data given to the scanner."""

try:
    from . import _kernels as kernels
except ImportError:
    _absent = "the C extension is not built; install a C compiler and reinstall"
    if not os.environ.get("SHARDSERVE_NO_NATIVE"):  # pip hides the build's own warning.
        logging.getLogger(__name__).warning("Shardserve will be far slower: %s.", _absent)
else:
    _absent = "SHARDSERVE_NO_NATIVE is set" if os.environ.get("SHARDSERVE_NO_NATIVE") else ""
    _instructions = kernels.select_instructions(False)

enabled = not _absent

__all__ = ["SLACK", "Status", "describe", "enabled", "kernels"]


class Status(IntEnum):
    """The fault that a kernel met. base.h describes each."""

    MALFORMED = 1
    WRONG_KIND = 2
    WRONG_COUNT = 3
    NO_RECORD = 4
    BAD_INDEX = 5
    MISSING = 6
    BAD_CHECKSUM = 7


def describe() -> str:
    """Say which path parses records."""
    if enabled:
        return "native (checksums: {}, integers: {})".format(*_instructions)
    return f"protobuf, which is far slower ({_absent})"
