"""The tokens of `where` expressions. The server parses them; the client finds what they name."""

import re
from functools import lru_cache
from typing import NamedTuple

# Possessive repeats: the regex engine would otherwise keep a place to go back to for each byte.
_NUMBER = r"[-+]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?(?![\w.])"
_STRING = r"""b?(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"|'[^'\\]*+(?:\\.[^'\\]*+)*+')"""
TOKEN = re.compile(
    rf"""\s*+(?:(?P<number>{_NUMBER})
    |(?P<string>{_STRING})
    |(?P<symbol>[=!<>]=|[<>()\[\],]|(?:and|or|not|in)(?![\w./]))
    |(?P<name>`[^`]*+(?:``[^`]*+)*+`|[^\W\d][\w./]*+))""",
    re.VERBOSE | re.DOTALL,
)
_LITERAL = re.compile(f"{_NUMBER}|{_STRING}", re.DOTALL)
_LITERALS = re.compile(rf"(?:\s*+(?:{_LITERAL.pattern})\s*+,){{1,4096}}", re.DOTALL)
_OPENING = re.compile(r"\s*+\(")
_WHOLE_ESCAPES = re.compile(rb"(?:[^\\]++|\\x[0-9a-fA-F]{2}|\\.?){1,4096}", re.DOTALL)
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|[ntr0\\'\"])")
_ESCAPES = {b"n": b"\n", b"t": b"\t", b"r": b"\r", b"0": b"\0"}


class Mentions(NamedTuple):
    """The features and strings that an expression names."""

    names: set[str]
    measured: set[str]
    """The names inside `len`."""
    strings: set[str]
    compared: set[str]
    """The names that are compared with a number or with another feature."""


@lru_cache(4)
def mentions(expression: str) -> Mentions:
    """Up to the first invalid token, for which the server will refuse the expression."""
    found, before, at = Mentions(set(), set(), set(), set()), ["", ""], 0
    operands: set[str] = set()  # Of the current comparison, like `kinds`.
    kinds: set[str | None] = set()

    def end_comparison() -> None:
        if "number" in kinds or "string" not in kinds:
            found.compared.update(operands)
        operands.clear()
        kinds.clear()

    while token := TOKEN.match(expression, at):
        texts, at = literals_at(expression, at)
        if not texts:
            texts, at = [token[0].lstrip()], token.end()
        strings = (string_of(text) for text in texts if text[-1] in "'\"")
        found.strings.update(string.decode(errors="replace") for string in strings)
        if token.lastgroup == "name":
            found.names.add(name_of(texts[0]))
            if before == ["len", "("]:
                found.measured.add(name_of(texts[0]))
            elif before != ["has", "("] and not _OPENING.match(expression, at):
                operands.add(name_of(texts[0]))
        kinds.add(token.lastgroup)
        if texts[0] in ("and", "or"):
            end_comparison()
        if not texts[-1] == before[1] == "(":
            before = [before[1], texts[-1]]
    end_comparison()
    return found


def literals_at(expression: str, at: int) -> tuple[list[str], int]:
    """Many of the numbers and strings that come next, each with a comma; and where they end."""
    end = found.end() if (found := _LITERALS.match(expression, at)) else at
    return _LITERAL.findall(expression, at, end), end


def name_of(token: str) -> str:
    return token[1:-1].replace("``", "`") if token[0] == "`" else token


def string_of(token: str) -> bytes:
    data = token.removeprefix("b")[1:-1].encode(errors="surrogatepass")
    if b"\\" not in data:
        return data
    # In pieces, since `sub` takes about 100 bytes for each match.
    return b"".join(_ESCAPE.sub(_unescape, piece[0]) for piece in _WHOLE_ESCAPES.finditer(data))


def _unescape(found: re.Match[bytes]) -> bytes:
    code = found[1]
    return bytes([int(code[1:], 16)]) if len(code) > 1 else _ESCAPES.get(code, code)
