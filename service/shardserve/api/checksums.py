"""A checksum on each JSON response, by which the client detects corruption in transit."""

from starlette.datastructures import Headers
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardserve_client.core.checksum import HEADER, Checksum

from . import errors

_SEALED = ("application/json", errors.MEDIA_TYPE)


class ResponseChecksums:
    """The middleware that adds the checksum header."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not (path := get_route_path(scope)).startswith("/v1/"):
            return await self._app(scope, receive, send)
        seal = Checksum(path, scope["query_string"], Headers(scope=scope).get("Content-Type", ""))
        held: list[Message] = []

        async def receive_into_seal() -> Message:
            message = await receive()
            seal.add_body(message.get("body", b""))
            return message

        async def send_sealed(message: Message) -> None:
            if message["type"] == "http.response.start":
                if Headers(raw=message["headers"]).get("Content-Type") in _SEALED:
                    return held.append(message)
            elif held:
                start = held.pop()
                if not message.get("more_body"):
                    value = seal.of(start["status"], message.get("body", b""))
                    start["headers"] = [
                        *start["headers"],
                        (HEADER.lower().encode(), value.encode()),
                    ]
                await send(start)
            await send(message)

        await self._app(scope, receive_into_seal, send_sealed)
