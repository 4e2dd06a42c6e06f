"""Scoping: each request gets the current catalog, limited to its token's datasets.

Only the middleware holds the whole catalog, so a route has no other to ask.
"""

import asyncio
import time

from starlette.requests import HTTPConnection
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Receive, Scope, Send

from shardserve.catalog.catalog import BaseCatalog, Entry
from shardserve.catalog.files import Skipped
from shardserve.catalog.snapshot import Snapshot
from shardserve.inspect.statistics.store import StatisticsStore
from shardserve.pipeline.plan import View
from shardserve.pipeline.views.resolve import Lookup
from shardserve_client.errors import ShardserveError, UnavailableError

from . import errors
from .auth import Grant

_NOTHING = Grant(patterns=())
_RESTORING_SECONDS = 1.0
"""After so long a request is told to come back, and the work goes on."""


class VisibleCatalog:
    """The catalog as one token sees it. What lies outside its scope does not seem to exist."""

    def __init__(self, catalog: BaseCatalog, grant: Grant) -> None:
        self._catalog = catalog
        self._grant = grant
        self.settings, self.cache = catalog.settings, catalog.cache
        self._deadline: float | None = None

    @property
    def is_indexed(self) -> bool:
        """Of the whole server, as `/readyz` tells anyone."""
        return self._catalog.is_indexed

    def count_ready(self) -> tuple[int, int]:
        """The whole server's datasets that are ready, and all of them: for `/readyz` too."""
        entries = self._catalog.entries.values()
        return sum(entry.status == "ready" for entry in entries), len(entries)

    @property
    def entries(self) -> dict[str, Entry]:
        return self._catalog.within(self._grant.patterns)

    @property
    def skipped(self) -> list[Skipped]:
        return self._catalog.skipped if self._grant.patterns is None else []

    def entry(self, name: str) -> Entry:
        return self._catalog.entry(name, self._grant.patterns)

    def snapshot(self, name: str, fingerprint: str | None = None) -> Snapshot:
        return self._catalog.snapshot(name, fingerprint, self._grant.patterns)

    async def pinned(
        self, name: str, fingerprint: str | None, roster: str | None = None
    ) -> Snapshot:
        """As `snapshot`, but an earlier one is restored from its shards if need be."""
        pause = 0.0
        while True:
            found = self._catalog.pinned(name, fingerprint, roster, self._grant.patterns)
            if isinstance(found, Snapshot):
                return found
            self._deadline = self._deadline or time.monotonic() + _RESTORING_SECONDS
            await asyncio.to_thread(self._catalog.restore, found)
            if time.monotonic() > self._deadline:
                message = f"The pinned shards of {name!r} are being looked for."
                raise UnavailableError(message, "indexing")
            await asyncio.sleep(pause := min(2 * pause + 0.002, 0.1))

    async def lookup(self, view: View) -> Lookup:
        """A finder of the view's snapshots, all of which are there."""
        found: dict[tuple[str, str | None], Snapshot] = {}
        views = [view]
        while views:
            if (view := views.pop()).mix:
                views += [source.view for source in reversed(view.mix.sources)]
            elif (key := (str(view.dataset), view.fingerprint)) not in found:
                found[key] = await self.pinned(*key, view.roster)
        return lambda name, fingerprint: found[name, fingerprint]


class Scoping:
    """The middleware that gives each request its `VisibleCatalog`."""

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
