"""The grammar of `where` expressions. They are parsed here, and never run as Python.

condition  = conjunction {"or" conjunction}
conjunction = negation {"and" negation}
negation   = "not" negation | comparison
comparison = operand {("==" | "!=" | "<" | "<=" | ">" | ">=" | "in" | "not" "in") operand}
operand    = number | string | name | name "(" conditions ")" | "[" conditions "]"
           | "(" conditions ")"
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from shardserve_client.core.expressions import TOKEN, name_of, string_of
from shardserve_client.errors import RequestError

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

_MAX_DEPTH = 40
_SPACE = re.compile(r"\s*")
_HINTS = {
    "=": "write == to compare",
    "&": "write 'and'",
    "|": "write 'or'",
    "!": "write 'not', or !=",
    **dict.fromkeys("\"'`", "this quote is never closed"),
}


class Node(NamedTuple):
    """`kind` is "literal", "name", "list", "call", "compare", "and", "or" or "not"."""

    kind: str
    value: Any
    at: int
    parts: tuple["Node", ...] = ()


def fault(text: str, at: int, problem: str, code: str = "bad_expression") -> RequestError:
    shown = text if len(text) <= 120 else f"...{text[max(0, at - 50) : at + 50]}..."
    return RequestError(f"In {shown!r}, at column {at + 1}: {problem.rstrip('.')}.", code)


def parse(text: str) -> Node:
    parser = _Parser(text)
    tree = parser.condition()
    if parser.token.kind != "end":
        raise parser.unexpected("a comparison, 'and', 'or' or the end")
    return tree


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._depth = 0
        self.token = self._token_at(0)

    def condition(self) -> Node:
        return self._joined("or", lambda: self._joined("and", self._negation))

    def unexpected(self, wanted: str) -> RequestError:
        found = "the end" if self.token.kind == "end" else f"{self.token.value!r:.80}"
        return fault(self._text, self.token.at, f"expected {wanted}, but found {found}")

    def _joined(self, word: str, read: Callable[[], Node]) -> Node:
        parts = [read()]
        while self._accept(word):
            parts.append(read())
        return parts[0] if len(parts) == 1 else Node(word, None, parts[0].at, tuple(parts))

    def _negation(self) -> Node:
        at = self.token.at
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise fault(self._text, at, f"this is nested more than {_MAX_DEPTH} deep")
        node = Node("not", None, at, (self._negation(),)) if self._accept("not") else self._chain()
        self._depth -= 1
        return node

    def _chain(self) -> Node:
        left, links = self._operand(), []
        while True:
            at = self.token.at
            if not (sign := self._accept(*COMPARISONS, "in", "not")):
                break
            if sign == "not" and not self._accept("in"):
                raise self.unexpected("'in'")
            right = self._operand()
            links.append(Node("compare", "not in" if sign == "not" else sign, at, (left, right)))
            left = right
        if len(links) > 1:
            return Node("and", None, links[0].at, tuple(links))
        return links[0] if links else left

    def _operand(self) -> Node:
        kind, text, at, _ = self.token
        if self._accept("["):
            return Node("list", None, at, self._items("]"))
        if self._accept("("):
            items = self._items(")")
            return items[0] if len(items) == 1 else Node("list", None, at, items)
        if kind not in ("number", "string", "name"):
            raise self.unexpected("a feature, a number or a quoted string")
        self._advance()
        if kind == "number":
            is_whole = text.lstrip("+-").isdecimal() and len(text) < 40
            return Node("literal", int(text) if is_whole else float(text), at)
        if kind == "string":
            return Node("literal", string_of(text), at)
        if self._accept("("):
            return Node("call", text, at, self._items(")"))
        return Node("name", name_of(text), at)

    def _items(self, closer: str) -> tuple[Node, ...]:
        items = []
        while not self._accept(closer):
            items.append(self.condition())
            if not self._accept(",") and self.token[:2] != ("symbol", closer):
                raise self.unexpected(repr(closer))
        return tuple(items)

    def _accept(self, *symbols: str) -> str | None:
        if self.token.kind != "symbol" or self.token.value not in symbols:
            return None
        symbol: str = self.token.value
        self._advance()
        return symbol

    def _advance(self) -> None:
        self.token = self._token_at(self.token.at + len(self.token.value))

    def _token_at(self, at: int) -> Node:
        space = _SPACE.match(self._text, at)
        at = space.end() if space else at
        if at == len(self._text):
            return Node("end", "", at)
        if not (found := TOKEN.match(self._text, at)):
            character = self._text[at]
            hint = f"{character!r} has no meaning here; backticks quote a name that has it"
            raise fault(self._text, at, _HINTS.get(character, hint))
        return Node(str(found.lastgroup), found[0], at)
