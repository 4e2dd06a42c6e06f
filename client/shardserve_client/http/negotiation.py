"""Sending pins to servers of any release. One that predates them refuses a request that has any."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from ..core import views
from ..core.plan import Plan, WireView
from ..core.schema import schema_from_json
from ..errors import DataError, MismatchError, RequestError
from .endpoint import Endpoint

T = TypeVar("T")

_UNKNOWN_FIELD = "Extra inputs are not permitted"
_TOO_OLD = "That server is too old to keep them as they were"


def dataset_path(name: str) -> str:
    return f"v1/datasets/{quote(str(name), safe='')}"


def send_pinned(
    endpoint: Endpoint,
    request: Plan | WireView,
    takes_pins: bool,
    send: Callable[[bytes], T],
    timeout: float = math.inf,
) -> T:
    """`send` the request; and again with its rosters, if the server does not have its snapshots."""
    try:
        return _send(endpoint, request.brief, takes_pins, send, timeout)
    except (MismatchError, DataError) as error:
        may_help = error.code in ("snapshot_gone", "damaged") and _TOO_OLD not in str(error)
        if not may_help or request.brief == request:
            raise
        try:
            return send(request.encode())
        except RequestError as refusal:
            raise (error if _UNKNOWN_FIELD in str(refusal) else refusal) from None
        except (MismatchError, DataError) as final:
            raise final from None


def _send(
    endpoint: Endpoint,
    request: Plan | WireView,
    takes_pins: bool,
    send: Callable[[bytes], T],
    timeout: float,
) -> T:
    """`send` the request with its pins; or without, to a server whose schemas agree with them.

    `takes_pins` is what one replica said, and this may be another.
    """
    if (bare := request.unpinned) == request:
        return send(request.encode())
    if takes_pins:
        try:
            return send(request.encode())
        except RequestError as error:
            if _UNKNOWN_FIELD not in str(error):
                raise
    view = request.view if isinstance(request, Plan) else request
    wanted = [(v["dataset"], v["fingerprint"]) for v in views.stored_views(view.document)]

    def fetch_schemas() -> list[Any]:
        get = partial(endpoint.request, timeout=timeout)
        found = {(n, f): get(f"{dataset_path(n)}/schema", fingerprint=f) for n, f in set(wanted)}
        return [found[dataset] for dataset in wanted]

    def agree(documents: list[Any]) -> bool:
        return bare.pinned(list(map(schema_from_json, documents))) == request

    if agree(documents := fetch_schemas()):
        result = send(bare.encode())
        if agree(fetch_schemas()):  # It may have reloaded in between.
            return result
    elif all(document.get("takes_pins") for document in documents):
        return send(request.encode())
    raise MismatchError(
        f"On {endpoint.url}, a sidecar or a sibling split has changed the class names, "
        f"the lengths or the features that this stream relies on. {_TOO_OLD}; upgrade it, or "
        "open the dataset again."
    )
