"""Who may ask what: bearer tokens, the inspector's cookie, and the Host check."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fastapi import APIRouter, Request, Response
from starlette.requests import HTTPConnection
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Receive, Scope, Send

from shardserve.settings import Settings
from shardserve_client.errors import RequestError

from . import errors

router = APIRouter(include_in_schema=False)

MAX_REQUEST_BYTES = 64 << 20

_PROBES = ("/healthz", "/readyz")
_PAGES = ("/", "/docs", "/openapi.json")


@dataclass(frozen=True)
class Grant:
    """What a token allows: datasets whose names match a pattern, or without patterns, all."""

    patterns: Sequence[str] | None = None
    token_digest: bytes = field(default=b"", repr=False)
    cookie: str = field(default="", repr=False)

    @classmethod
    def of(cls, token: str, patterns: Sequence[str] | None) -> "Grant":
        # Derived, so that every replica knows the cookie, and no browser stores the token.
        cookie = hmac.new(token.encode(), b"shardserve session 1", "sha256").hexdigest()
        return cls(patterns, _digest(token), cookie)


def _digest(secret: str) -> bytes:
    """Of one length, so that a comparison's time says nothing of the secret's."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Guard:
    """The middleware that refuses a request unread. Only probes and static pages are open."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._grants = [Grant.of(token, patterns) for token, patterns in settings.all_tokens()]
        self._own_host = None if self._grants or settings.no_auth else settings.host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(HTTPConnection(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        path = get_route_path(request.scope)
        if int(request.headers.get("Content-Length", 0)) > MAX_REQUEST_BYTES:
            message = f"A request may have {MAX_REQUEST_BYTES:,} bytes at most."
            return _refuse(413, message, "request_too_large")
        if path in _PROBES:
            return None
        if self._own_host is not None and not self._is_addressed_to_us(request):
            # A web page could otherwise read the data, by pointing its own name at loopback.
            message = "Without a token, only loopback names are served; --no-auth allows any."
            return _refuse(403, message, "bad_host")
        request.state.grant = grant = self._grant_of(request) if self._grants else Grant()
        if grant or path in _PAGES or path.startswith("/static/"):
            return None
        given = "Authorization" in request.headers
        fault = "wrong" if given else "missing. Send it as a bearer token, or set SHARDSERVE_TOKEN"
        return _refuse(401, f"The token is {fault}.", "unauthorized")

    def _is_addressed_to_us(self, request: HTTPConnection) -> bool:
        try:
            host = urlsplit(f"//{request.headers.get('Host', 'localhost')}").hostname or ""
        except ValueError:
            return False
        return is_loopback(host) or host == (self._own_host or "").lower()

    def _grant_of(self, request: HTTPConnection) -> Grant | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        given = _digest(token.strip() if is_bearer else request.cookies.get(_cookie(request), ""))
        matches = [
            grant
            for grant in self._grants
            if hmac.compare_digest(
                given, grant.token_digest if is_bearer else _digest(grant.cookie)
            )
        ]
        return matches[0] if matches else None


def _refuse(status: int, message: str, code: str) -> Response:
    error = RequestError(message, code)
    error.status = status
    return errors.respond(error, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def _cookie(request: HTTPConnection) -> str:
    """Browsers share cookies between the ports of a host, so each address has its own."""
    return f"shardserve-{_digest(request.headers.get('Host', '')).hex()[:8]}"


@router.post("/session", status_code=204)
async def sign_in(request: Request, response: Response) -> None:
    """Trade a token for a cookie, which images and audio can carry too."""
    if cookie := request.state.grant.cookie:
        is_secure = "https" in (request.url.scheme, request.headers.get("X-Forwarded-Proto"))
        # Without a path, the browser takes the one that it sees, a proxy's prefix included.
        response.set_cookie(
            _cookie(request), cookie, path=None, httponly=True, samesite="strict", secure=is_secure
        )


@router.get("/session")
async def describe_session(request: Request) -> dict[str, bool]:
    """Whether a token let the request in."""
    return {"signed_in": bool(request.state.grant.cookie)}


@router.delete("/session", status_code=204)
async def sign_out(request: Request, response: Response) -> None:
    """Have the browser drop its cookie."""
    response.set_cookie(_cookie(request), max_age=0, path=None, httponly=True, samesite="strict")
