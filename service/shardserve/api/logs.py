"""Logs, as text or JSON lines, and an id for each request. No header is ever logged."""

import json
import logging
import re
import time
import uuid
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import metrics

_PLAIN_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_PROBES = ("/healthz", "/readyz", "/metrics")

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
logger = logging.getLogger("shardserve")


class _JsonLines(logging.Formatter):
    """A formatter of log records as JSON lines."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "traceback": record.exc_info and self.formatException(record.exc_info),
            **getattr(record, "fields", {}),
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})


def configure(format: Literal["text", "json"]) -> None:
    """Text is for a terminal, and has only warnings; JSON also has a line for each request."""
    handler = logging.StreamHandler()
    is_json = format == "json"
    handler.setFormatter(
        _JsonLines() if is_json else logging.Formatter("%(levelname)s: %(message)s")
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(is_json)
    logger.setLevel(logging.INFO if is_json else logging.WARNING)


class RequestLog:
    """The middleware that logs each request, under a proxy's X-Request-ID or a new one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("X-Request-ID", "")
        ours = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        request_id.set(ours)
        began, status = time.perf_counter(), None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                metrics.requests.labels(status).inc()
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", ours.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if not scope["path"].endswith(_PROBES):
                fields = {
                    "method": scope["method"],
                    "path": scope["path"],
                    "status": status,
                    "seconds": round(time.perf_counter() - began, 4),
                    "client": (scope.get("client") or [None])[0],
                }
                logger.info("request", extra={"fields": fields})
