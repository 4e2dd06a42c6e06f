"""The error for work that a server ends, or refuses, as it stops."""

from shardserve_client.errors import UnavailableError


def shutting_down() -> UnavailableError:
    return UnavailableError("The server is shutting down.", "shutting_down")
