"""One replica under Ray Serve."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from shardserve.api.app import create_app
from shardserve.api.stream import MAX_STREAM_BYTES
from shardserve.catalog.catalog import Catalog
from shardserve.convert.direct import with_sources_converted
from shardserve.convert.reading import Report
from shardserve.settings import Settings, load_settings

_PART_BYTES = 64 << 20

logger = logging.getLogger("shardserve")


class Replica:
    """The Ray Serve deployment: the server's app, over a catalog that it has indexed."""

    async def __init__(self, chosen: Mapping[str, Any]) -> None:  # type: ignore[misc]
        """Ray sends no requests until this returns, so the cache is filled here."""
        self._settings = await asyncio.to_thread(_indexed, load_settings(**chosen))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return InParts(create_app(Catalog(self._settings)))


def _indexed(settings: Settings) -> Settings:
    settings = with_sources_converted(settings, lambda: nullcontext(Report(logger.warning)))
    with Catalog(settings) as catalog:
        catalog.wait()
    return settings


class InParts:
    """Ends a stream of batches after so many bytes; the client asks for the rest.

    Ray's proxy takes all that a replica sends, however slowly the client reads, so one endless
    stream would fill its memory. Parts also let a running job move to replicas that are new.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[MAX_STREAM_BYTES] = _PART_BYTES
        await self._app(scope, receive, send)
