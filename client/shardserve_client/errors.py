"""Errors, arranged by what the caller can do about them.

The server raises the same classes, and they cross the wire as problem documents.
"""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from http import HTTPStatus
from typing import Any


class ShardserveError(Exception):
    """The base of all errors. `code` is stable between releases; the message is not."""

    code = "internal_error"
    status = 500

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        if code:
            self.code = code


class RequestError(ShardserveError, ValueError):
    """A bad argument, spec or feature name."""

    code = "invalid_request"
    status = 400


class NotFoundError(ShardserveError, LookupError):
    """A dataset or record that does not exist."""

    code = "not_found"
    status = 404


class RecordIndexError(NotFoundError, IndexError):
    """A NotFoundError that also behaves as Python's sequences do."""

    code = "unknown_record"


class DataError(ShardserveError):
    """Damage, or a record that does not fit its spec."""

    code = "bad_data"
    status = 422


class MismatchError(ShardserveError, ValueError):
    """Data, or a saved state, that is not the one that was pinned."""

    code = "snapshot_gone"
    status = 409


class UnavailableError(ShardserveError):
    """A server that cannot be reached, or is not ready."""

    code = "unavailable"
    status = 503


class RowError(Exception):
    """A fault in one row, on its way to code that knows the row's file and record."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = int(row), problem


def to_problem(error: ShardserveError) -> dict[str, Any]:
    """An RFC 9457 problem document."""
    return {
        "type": "about:blank",
        "title": HTTPStatus(error.status).phrase,
        "status": error.status,
        "code": error.code,
        "detail": str(error),
    }


def from_problem(problem: Mapping[str, Any]) -> ShardserveError:
    status = problem["status"]
    kinds = (RequestError, NotFoundError, DataError, MismatchError, UnavailableError)
    fallback = RequestError if 400 <= status < 500 else ShardserveError
    kind = next((kind for kind in kinds if kind.status == status), fallback)
    if problem["code"] == RecordIndexError.code:
        kind = RecordIndexError
    error = kind(problem["detail"], problem["code"])
    error.status = status
    return error


def shortened(text: str, limit: int) -> str:
    """The text, without its middle if it has more than `limit` characters."""
    if len(text) <= limit:
        return text
    tail = limit // 4
    return f"{text[: limit - tail - 3]}...{text[-tail:]}"


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    """A message that suggests the nearest of the real names, and lists them."""
    names = list(known)
    name = shortened(name, 200) if isinstance(name, str) else name
    if not names:
        return f"There is no {what} {name!r}, nor any other."
    nearest = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    more = f" and {len(names) - 200:,} more" if len(names) > 200 else ""
    return (
        f"There is no {what} {name!r}.{hint} There are: {', '.join(map(repr, names[:200]))}{more}."
    )
