"""Messages as clients get them: without cache paths, and short. The log has the full text."""

import logging
import re
from functools import lru_cache
from pathlib import Path

from shardserve_client.errors import ShardserveError, shortened

_MAX_MESSAGE = 4000
_MAX_ECHO = 300
_MAX_LOGGED = 100_000
"""A request may have 64 MiB, and could otherwise fill the log's disk."""

_ECHO = re.compile(rf"(?<!\S)(['\"])(?:(?!\1).){{{_MAX_ECHO},}}\1|\S{{{_MAX_ECHO},}}", re.S)

_cache_paths: dict[str, re.Pattern[str]] = {}

logger = logging.getLogger("shardserve")


def hide(cache: Path) -> None:
    """Keep this folder, and the paths in it, out of messages."""
    for folder in map(str, (cache, cache.resolve())):
        inside = r"(/[^\s'\"]*[^\s'\".,:;)])?"
        _cache_paths[folder] = re.compile(rf"(?<![\w.-]){re.escape(folder)}(?![\w-]){inside}")


def redacted(message: str) -> str:
    text = message
    for folder in sorted(_cache_paths, key=len, reverse=True):
        if folder in text:
            text = _cache_paths[folder].sub("<cache>", text)
    text = _ECHO.sub(lambda echo: shortened(echo[0], _MAX_ECHO), shortened(text, _MAX_MESSAGE))
    if text != message:
        logger.warning("A client got part of this message: %s", shortened(message, _MAX_LOGGED))
    return text.encode(errors="backslashreplace").decode()


redacted_once = lru_cache(1024)(redacted)
"""For what a dataset's description repeats at each request, so that it is logged only once."""


def redacted_error(error: ShardserveError) -> ShardserveError:
    public = ShardserveError(redacted(str(error)), error.code)
    public.status = error.status
    return public
