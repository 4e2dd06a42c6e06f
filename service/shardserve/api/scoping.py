"""The middleware that gives each request its catalog: current, and limited to its token's scope.

Only this holds the whole catalog, so a route has no other to ask.
"""

import asyncio

from starlette.requests import HTTPConnection
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Receive, Scope, Send

from shardserve.catalog.catalog import BaseCatalog
from shardserve.inspect.statistics.store import StatisticsStore
from shardserve_client.errors import ShardserveError

from . import errors
from .auth import Grant
from .visible import VisibleCatalog

_NOTHING = Grant(patterns=())


class Scoping:
    def __init__(self, app: ASGIApp, catalog: BaseCatalog, statistics: StatisticsStore) -> None:
        self._app = app
        self._catalog = catalog
        self._statistics = statistics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and get_route_path(scope) != "/healthz":
            if self._catalog.is_stale:
                try:
                    await asyncio.to_thread(self._catalog.refresh)
                except ShardserveError as error:
                    return await errors.respond(error)(scope, receive, send)
            state = HTTPConnection(scope).state
            state.catalog = VisibleCatalog(self._catalog, getattr(state, "grant", None) or _NOTHING)
            state.statistics = self._statistics.within(state.catalog)
        await self._app(scope, receive, send)
