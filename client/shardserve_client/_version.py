"""The version of the client and the server."""

__version__ = "0.1.0"
