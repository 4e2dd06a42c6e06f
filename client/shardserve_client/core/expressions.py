"""The tokens of `where` expressions. The server parses them; the client finds what they name."""

import re
from typing import NamedTuple

TOKEN = re.compile(
    r"""(?P<number>[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.]))
    |(?P<string>b?(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'))
    |(?P<symbol>[=!<>]=|[<>()\[\],]|(?:and|or|not|in)(?![\w./]))
    |(?P<name>`(?:[^`]|``)*`|[^\W\d][\w./]*)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|[ntr0\\'\"])")
_ESCAPES = {b"n": b"\n", b"t": b"\t", b"r": b"\r", b"0": b"\0"}


class Mentions(NamedTuple):
    names: set[str]
    measured: set[str]
    """The names inside `len`."""
    strings: set[str]


def mentions(expression: str) -> Mentions:
    found, before = Mentions(set(), set(), set()), ["", ""]
    for token in TOKEN.finditer(expression):
        if token.lastgroup == "string":
            found.strings.add(string_of(token[0]).decode(errors="replace"))
        elif token.lastgroup == "name":
            found.names.add(name_of(token[0]))
            if before == ["len", "("]:
                found.measured.add(name_of(token[0]))
        if not token[0] == before[1] == "(":
            before = [before[1], token[0]]
    return found


def name_of(token: str) -> str:
    return token[1:-1].replace("``", "`") if token[0] == "`" else token


def string_of(token: str) -> bytes:
    return _ESCAPE.sub(_unescape, token.removeprefix("b")[1:-1].encode(errors="surrogatepass"))


def _unescape(found: re.Match[bytes]) -> bytes:
    code = found[1]
    return bytes([int(code[1:], 16)]) if len(code) > 1 else _ESCAPES.get(code, code)
