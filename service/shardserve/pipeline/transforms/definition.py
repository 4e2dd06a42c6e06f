"""The decorator `shardserve.transform`, and what it records of a function."""

import inspect
import json
import math
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, TypeVar, overload

from shardserve_client.errors import RequestError

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

ATTRIBUTE = "_shardserve_transform"


class Definition(TypedDict):
    """All that is known of a transform outside the processes that run it."""

    name: str
    version: int | str
    doc: str
    batched: bool
    varying: list[str]
    timeout: float
    options: dict[str, Any]
    required: list[str]
    takes_any_option: bool


@overload
def transform(function: Decorated, /) -> Decorated: ...


@overload
def transform(
    *,
    version: int | str = 1,
    batched: bool = False,
    varying: Iterable[str] = (),
    timeout: float = 30.0,
) -> Callable[[Decorated], Decorated]: ...


def transform(
    function: Any = None,
    /,
    *,
    version: int | str = 1,
    batched: bool = False,
    varying: Iterable[str] = (),
    timeout: float = 30.0,
) -> Any:
    """Mark `function(row, rng, **options)` as one that streams may name in `apply`.

    It takes a dict of one row, or with `batched` a whole batch, and returns another. Change
    `version` whenever its results change. `varying` names the outputs whose length may differ
    from row to row. A call that lasts over `timeout` seconds fails its request.
    """
    if not (function is None or callable(function)):
        raise RequestError(f"transform takes only keywords, as in version={function!r:.80}.")
    if type(version) not in (int, str):
        raise RequestError(f"version is a whole number or a string, not {version!r:.80}.")
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise RequestError(f"timeout is a number of seconds above 0, not {timeout!r:.80}.")
    outputs = [varying] if isinstance(varying, str) else list(map(str, varying))

    def mark(function: Decorated) -> Decorated:
        name, signature = function.__name__, inspect.signature(function)
        try:
            given = signature.bind_partial("row", "rng").arguments
        except TypeError:
            raise RequestError(f"{name} must take a row and an rng, then its options.") from None
        rest = [p for p in signature.parameters.values() if p.name not in given]
        options = {p.name: p.default for p in rest if p.kind not in _VARIADIC}
        if "on_error" in options:
            raise RequestError(f"{name} cannot have an option on_error, which is Apply's own.")
        definition = Definition(
            name=name,
            version=version,
            doc=inspect.getdoc(function) or "",
            batched=bool(batched),
            varying=outputs,
            timeout=float(timeout),
            options={option: _as_json(default) for option, default in options.items()},
            required=[option for option, default in options.items() if default is signature.empty],
            takes_any_option=any(p.kind is p.VAR_KEYWORD for p in rest),
        )
        setattr(function, ATTRIBUTE, definition)
        return function

    return mark if function is None else mark(function)


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _as_json(default: Any) -> Any:
    """A default for the listing: null if there is none, and its type if JSON cannot hold it."""
    if default is inspect.Parameter.empty:
        return None
    try:
        return json.loads(json.dumps(default), parse_constant=str)
    except (TypeError, ValueError):
        return f"<{type(default).__name__}>"
