"""Sending pins to servers of any release. One that predates them refuses a request that has any."""

import math
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

from ..core import views
from ..core.pins import Question, pinned, unpinned
from ..core.schema import schema_from_json
from ..errors import MismatchError, RequestError
from .connection import Connection

T = TypeVar("T")

_UNKNOWN_FIELD = "Extra inputs are not permitted"


def dataset_path(name: str) -> str:
    return f"v1/datasets/{quote(str(name), safe='')}"


def send_pinned(
    connection: Connection,
    question: Question,
    is_offered: bool,
    send: Callable[[Question], T],
    timeout: float = math.inf,
) -> T:
    """`send` with the pins; or without, to a server whose schemas say just what they do.

    `is_offered` is what one replica said, and this may be another.
    """
    if (bare := unpinned(question)) == question:
        return send(question)
    if is_offered:
        try:
            return send(question)
        except RequestError as error:
            if _UNKNOWN_FIELD not in str(error):
                raise

    def fetch_schemas() -> list[Any]:
        wanted = [(v["dataset"], v["fingerprint"]) for v in views.stored_views(view)]
        found = {
            (name, pin): connection.ask(
                f"{dataset_path(name)}/schema", None, timeout, fingerprint=pin
            )
            for name, pin in set(wanted)
        }
        return [found[dataset] for dataset in wanted]

    def agree(documents: list[Any]) -> bool:
        return pinned(bare, list(map(schema_from_json, documents))) == question

    view = question.get("view", question)
    if agree(documents := fetch_schemas()):
        result = send(bare)
        if agree(fetch_schemas()):  # It may have reloaded in between.
            return result
    elif all(document.get("takes_pins") for document in documents):
        return send(question)
    raise MismatchError(
        f"On {connection.address.url}, a sidecar or a sibling split has changed the class names, "
        "the lengths or the features that this stream relies on. That server is too old to keep "
        "them as they were; upgrade it, or open the dataset again."
    )
