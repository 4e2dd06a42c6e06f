"""Request bodies, parsed on the executor in linear time and bounded memory.

A large body waits in a temporary file. Lists of indices are taken out of its text and parsed into
arrays, which requests share, and the size of what remains is checked before it becomes objects.
"""

import hashlib
import json
import re
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np
from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, TypeAdapter, ValidationError

from shardserve.execution.executor import executor
from shardserve.execution.memo import Memo
from shardserve.pipeline.views.ops import MAX_ENTRIES, IndexList
from shardserve.pipeline.views.selection import Numbers
from shardserve_client.errors import RequestError, UnavailableError

from . import errors, tasks

MAX_VALUES = 1 << 21
"""Keys and values in a body, besides those in lists of indices."""

_INLINE_BYTES = 16 << 10
"""A body so small takes less time to parse than to hand to a thread."""
_CHUNK_BYTES = 256 << 10
_VALUE_BYTES = 256
"""The memory of a value, parsed and validated."""
_UNCOUNTED_BYTES = 1 << 20
"""A request that adds less memory than this is never refused for it."""
_INDICES = re.compile(rb'"indices"(?<!\\"indices")\s*+:\s*+\[(?=\s*+[-0-9])')
_index_list: TypeAdapter[list[int]] = TypeAdapter(IndexList)

_arrays: Memo[Numbers] = Memo(64 << 20)
_in_use: Counter[tuple[str, int]] = Counter()
"""The digest and size of each parsed text that open requests hold, and how many hold it."""

_Held = set[tuple[str, int]]
_Parsed = tuple[BaseModel, _Held]

_alive: dict[tuple[type, bytes], tuple[weakref.ref[BaseModel], _Held]] = {}
"""Large bodies that some work still uses, so that a request which polls it is not parsed again."""


class _ParsedRequest(Request):
    """A request as FastAPI is shown it: its body is the real one's SHA-256, its JSON a model."""

    digest = b""
    model: BaseModel

    async def body(self) -> bytes:
        return self.digest

    async def json(self) -> BaseModel:
        return self.model


class BodyRoute(APIRoute):
    """A route whose body, if it has one, is parsed here. It must depend on `HOLD_MEMORY`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        respond = super().get_route_handler()
        if not self.body_field:
            return respond
        model: Any = self.body_field.field_info.annotation

        async def parse_and_respond(request: Request) -> Response:
            request.state.began = time.monotonic()
            cache, digest = request.state.catalog.cache, hashlib.sha256()
            with SpooledTemporaryFile(_CHUNK_BYTES, dir=cache.folder) as file:
                async for chunk in request.stream():
                    digest.update(chunk)
                    with cache.writing():
                        file.write(chunk)
                work = partial(_parse, file, size := file.tell(), model)
                key = model, digest.digest()
                outcome = await _parse_once(request, key, work) if size > _INLINE_BYTES else work()
            if isinstance(outcome, str):
                raise RequestError(outcome)
            parsed = _ParsedRequest(request.scope, request.receive)
            parsed.digest, (parsed.model, request.state.held) = digest.digest(), outcome
            return await respond(parsed)

        return parse_and_respond


async def _parse_once(
    request: Request, key: tuple[type, bytes], parse: Callable[[], _Parsed | str]
) -> _Parsed | str:
    if (found := _alive.get(key)) and (model := found[0]()) is not None:
        return model, found[1]
    outcome = await tasks.run(request, parse)
    if not isinstance(outcome, str):
        _alive[key] = weakref.ref(outcome[0], lambda _: _alive.pop(key, None)), outcome[1]
    return outcome


async def _hold_memory(request: Request) -> AsyncIterator[None]:
    """Count a large body's memory until the response ends, or have the client ask again later."""
    held: _Held = getattr(request.state, "held", set())
    if sum(size for _, size in held) < _UNCOUNTED_BYTES:
        held = set()
    limit = executor.settings.batch_memory
    is_large = sum(size for _, size in held - _in_use.keys()) >= _UNCOUNTED_BYTES
    if is_large and _in_use and sum(size for _, size in held | _in_use.keys()) > limit:
        raise UnavailableError(
            f"The bodies of open requests would take over {limit:,} bytes (--batch-memory).",
            "too_many_streams",
        )
    _in_use.update(held)
    try:
        yield
    finally:
        _in_use.subtract(held)
        for text in [text for text in held if not _in_use[text]]:
            del _in_use[text]


HOLD_MEMORY = Depends(_hold_memory)


def _parse(file: IO[bytes], size: int, model: type[BaseModel]) -> _Parsed | str:
    """The model and its memory, or else what is wrong: a traceback would keep the body alive."""
    executor.reserve(6 * size)
    file.seek(0)
    try:
        text, arrays = _extract_indices(file.read())
        if (values := _count_values(text)) > MAX_VALUES:
            return f"A request may have {MAX_VALUES:,} keys and values, besides its indices."
        executor.reserve(_VALUE_BYTES * values)

        def restore(entries: dict[str, Any]) -> dict[str, Any]:
            executor.checkpoint()
            if isinstance(digest := entries.get("indices"), str) and digest in arrays:
                entries["indices"] = arrays[digest]
            return entries

        # Hooks written in Python let other threads have the GIL.
        document = json.loads(text, object_hook=restore, parse_int=lambda digits: int(digits))
        # An array is held twice: as positions, and as the records at them.
        held = {(digest, 2 * array.nbytes) for digest, array in arrays.items()}
        held.add((hashlib.sha256(text).hexdigest(), len(text) + _VALUE_BYTES * values))
        return model.model_validate(document), held
    except ValidationError as error:
        if (count := error.error_count()) > MAX_ENTRIES:
            return f"The request has {count:,} invalid fields."
        return errors.describe(error.errors(include_url=False))
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 30) : error.pos + 30]
        return f"The body is not JSON: {error.msg}, near {near!a}."
    except (ValueError, RecursionError) as error:
        return f"The body cannot be parsed: {error}."


def _extract_indices(body: bytes) -> tuple[bytes, dict[str, Numbers]]:
    """The body with a digest in place of each list of indices, and the arrays by digest."""
    pieces: list[bytes] = []
    arrays, at = {}, 0
    while len(pieces) < MAX_ENTRIES and (found := _INDICES.search(body, at)):
        if (stop := body.find(b"]", start := found.end())) < 0:
            break
        digest = hashlib.sha256(memoryview(body)[start:stop]).hexdigest()
        parse = partial(_parse_indices, body, start, stop)
        arrays[digest] = _arrays.get(digest, parse) if stop - start > _INLINE_BYTES else parse()
        pieces.append(b'%s"%s"' % (body[at : start - 1], digest.encode()))
        at = stop + 1
    return b"".join([*pieces, body[at:]]), arrays


def _parse_indices(body: bytes, start: int, stop: int) -> Numbers:
    array, filled = np.empty(body.count(b",", start, stop) + 1, np.int64), 0
    while start < stop:
        executor.checkpoint()
        end = max(body.find(b",", start + _CHUNK_BYTES, stop), 0) or stop
        try:
            numbers = _index_list.validate_json(b"[%s]" % body[start:end])
        except ValidationError as error:
            raise ValueError(f"in indices, {error.errors()[0]['msg'].lower()}") from None
        array[filled : filled + len(numbers)] = numbers
        start, filled = end + 1, filled + len(numbers)
    if filled < len(array):
        raise ValueError("in indices, there is a stray comma")
    return array


def _count_values(text: bytes) -> int:
    """By the punctuation outside strings, which comes before each key and value."""
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = quotes = 0
    for at in range(0, len(text), _CHUNK_BYTES):
        executor.checkpoint()
        parts = text[at : at + _CHUNK_BYTES].split(b'"')
        count += sum(map(b"".join(parts[quotes % 2 :: 2]).count, b"[{:,"))
        quotes += len(parts) - 1
    return count
