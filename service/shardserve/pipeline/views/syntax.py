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

from shardserve.execution.executor import executor
from shardserve_client.core.expressions import TOKEN, literals_at, name_of, string_of
from shardserve_client.errors import RequestError

from . import hints

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

_MAX_LENGTH = 50_000_000
_MAX_LISTED = 1 << 22
_MAX_TOKENS = 1 << 18
_MAX_DEPTH = 40
_SHORT_LIST = 16
_SPACE = re.compile(r"\s*")


class Node(NamedTuple):
    """A node of the syntax tree.

    `kind` is "literal", "name", "list", "call", "compare", "and", "or" or "not". A long list keeps
    most of its literals in `value`, as plain values.
    """

    kind: str
    value: Any
    at: int
    parts: tuple["Node", ...] = ()


def fault(text: str, at: int, problem: str, code: str = "bad_expression") -> RequestError:
    shown = text if len(text) <= 120 else f"...{text[max(0, at - 50) : at + 50]}..."
    return RequestError(f"In {shown!r}, at column {at + 1}: {problem.rstrip('.')}.", code)


def parse(text: str) -> Node:
    if len(text) > _MAX_LENGTH:
        raise fault(text, _MAX_LENGTH, f"an expression may have {_MAX_LENGTH:,} characters")
    parser = _Parser(text)
    tree = parser.condition()
    if parser.token.kind != "end":
        raise parser.unexpected("a comparison, 'and', 'or' or the end")
    return tree


class _Parser:
    """A recursive descent parser, with one token of lookahead."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._depth = self._tokens = self._listed = self._before = 0
        self.token = self._token_at(0)

    def condition(self) -> Node:
        return self._joined("or", lambda: self._joined("and", self._negation))

    def unexpected(self, wanted: str) -> RequestError:
        found = "the end" if self.token.kind == "end" else f"{self.token.value!r:.80}"
        return self._misplaced(self.token.at, f"expected {wanted}, but found {found}")

    def _misplaced(self, at: int, problem: str) -> RequestError:
        return fault(self._text, at, hints.for_syntax(self._text, at, self._before) or problem)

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
        plain: list[Any] = []
        if self._accept("["):
            return Node("list", plain, at, self._items("]", plain))
        if self._accept("("):
            items = self._items(")", plain)
            return items[0] if len(items) == 1 else Node("list", plain, at, items)
        if kind not in ("number", "string", "name"):
            raise self.unexpected("a feature, a number or a quoted string")
        self._advance()
        if kind != "name":
            return Node("literal", _value_of(text), at)
        if self.token[:2] == ("symbol", "(") and (hint := hints.for_function(text)):
            raise fault(self._text, at, f"there is no function {text!r:.80}; {hint}")
        if self._accept("("):
            return Node("call", text, at, self._items(")"))
        return Node("name", name_of(text), at)

    def _items(self, closer: str, plain: list[Any] | None = None) -> tuple[Node, ...]:
        items: list[Node] = []
        while not self._accept(closer):
            if plain is not None and len(items) >= _SHORT_LIST and self._take_literals(plain):
                continue
            items.append(self.condition())
            if not self._accept(",") and self.token[:2] != ("symbol", closer):
                raise self.unexpected(repr(closer))
        return tuple(items)

    def _take_literals(self, values: list[Any]) -> bool:
        texts, end = literals_at(self._text, self.token.at)
        values += map(_value_of, texts)
        self._listed += len(texts)
        if self._listed > _MAX_LISTED:
            raise fault(self._text, end, f"its lists may have {_MAX_LISTED:,} values in all")
        self.token = self._token_at(end)
        return bool(texts)

    def _accept(self, *symbols: str) -> str | None:
        if self.token.kind != "symbol" or self.token.value not in symbols:
            return None
        symbol: str = self.token.value
        self._advance()
        return symbol

    def _advance(self) -> None:
        self._before = self.token.at
        self.token = self._token_at(self.token.at + len(self.token.value))

    def _token_at(self, at: int) -> Node:
        executor.checkpoint()
        self._tokens += 1
        if self._tokens > _MAX_TOKENS:
            problem = f"an expression may have {_MAX_TOKENS:,} tokens, besides long lists"
            raise fault(self._text, at, f"{problem}; write x in [1, 2] for x == 1 or x == 2")
        space = _SPACE.match(self._text, at)
        at = space.end() if space else at
        if at == len(self._text):
            return Node("end", "", at)
        if not (found := TOKEN.match(self._text, at)):
            problem = f"{self._text[at]!r} has no meaning here; backticks quote a name that has it"
            raise self._misplaced(at, problem)
        return Node(str(found.lastgroup), found[0], at)


def _value_of(literal: str) -> bytes | float:
    if literal[-1] in "'\"":
        return string_of(literal)
    return (
        int(literal) if literal.lstrip("+-").isdecimal() and len(literal) < 40 else float(literal)
    )
