"""Hints for `where` expressions that were written as in SQL, pandas or another language.

They only word errors: nothing here changes what an expression may be, or what it means.
"""

import re

from shardserve_client.core.schema import Schema

_CONTEXT = 200
_MISSING = "write has(x), or not has(x), to test for a missing feature"
_NAN = "write x != x to find NaN, or not has(x) for a missing feature"
_RANGE = "write 1 <= x <= 5 for a range"
_LOWER_CASE = "write and, or, not and in in lower case"
_ANY_VALUE = "there is no indexing; any(x == 1) tests each of a feature's values"
_CONTAINS = "write contains(x, 'text') to look for text; there are no patterns or wildcards"

_AT_FAULT = {
    r"=>|≥|>\s+=": "write >= for 'at least'",
    r"=<|≤|<\s+=": "write <= for 'at most'",
    r"<>|!==|≠|=!|[/~^]=": "write != for 'is not'",
    r"=~|(not\s+)?([ir]?like|regexp|contains|startswith|endswith|matches)\b": _CONTAINS,
    r"=": "write == to compare",
    r"&": "write 'and'",
    r"\|": "write 'or'",
    r"[!~]": "write 'not', or !=",
    r"is\s+(not\s+)?(null|none|na|missing|empty)\b": _MISSING,
    r"is\b": "write == or != to compare",
    r"(not\s+)?between\b": _RANGE,
    r"(?-i:(?!and|or|not|in))(and|or|not|in)\b": _LOWER_CASE,
    r"(order\s+by|group\s+by|limit|offset)\b|;": "a filter is only a condition; leave this out",
    r"[“”‘’]": "use straight quotes, ' or \"",  # noqa: RUF001
    r"[\"'`]": "this quote is never closed",
    r"\{": "write a list in square brackets, as in x in [1, 2]",
    r"[@$]\w": "there are no variables; write the value itself",
    r"\d{4}-\d\d-\d\d": "a date needs quotes, and can be compared only with text",
    r"(?<=\d),\d|\d+_\d": "write a number without separators, and with a point for decimals",
    r"\d+[^\W\d]": "put text in quotes, and a name that begins with a digit in backticks",
    r",": "join conditions with 'and' or 'or', and write several values as x in [1, 2]",
    r"\[\s*['\"]": "write the feature's name alone, as in x > 1",
    r"(?<=[\w`])\[": _ANY_VALUE,
    r"(?<=[^\W\d])-[^\W\d]": "put a name that has a hyphen in backticks, and text in quotes",
    r"[-+*/%^]": "there is no arithmetic; compare a feature with a value or with another feature",
}
"""By the text at the fault, or at the token before it. The first that matches is given."""

_CALLS = {
    r"(.*\.)?isin": "write x in [1, 2]",
    r"(.*\.)?(is_?(not_?)?(na|null)|not_?(na|null)|exists)": _MISSING,
    r"(.*\.)?is_?nan": _NAN,
    r"(.*\.)?between": _RANGE,
    r".*\.contains|(.*\.)?(starts_?with|ends_?with|match|like|regexp_\w+)": _CONTAINS,
    r".*\.len|length|size|count|cardinality|(char|array)_length|strlen": "write len(x)",
    r"all": "write not any(...), with the opposite test",
    r"abs": "write -1 < x < 1 for abs(x) < 1",
    r"(?-i:(?!len|has|any|contains))(len|has|any|contains)": "write it in lower case",
    r"not": _LOWER_CASE,
}
_CONSTANTS = {
    r"none|null|nil|na": _MISSING,
    r"nan": _NAN,
    r"true|false": "booleans are stored as numbers; write 1 or 0",
    r"inf|infinity": "write 1e999 for infinity",
}
_NAME = r"(`[^`]+`|[^\W\d][\w./]*)"
_VALUE_OF = re.compile(
    rf"(?:{_NAME}\s*(?:[=!<>]=|[<>])|{_NAME}\s+(?:not\s+)?in\s*(?:[\[(][^()\[\]]*)?"
    rf"|contains\(\s*{_NAME}\s*,)\s*$"
)
_COMPARED_WITH = re.compile(rf"\s*(?:[=!]=|in\b)\s*{_NAME}")
_WORDS = re.compile(r"[^\W\d][\w./]*(?: +(?!(?:and|or|not|in)\b)\w[\w./]*)+")


def for_syntax(text: str, at: int, before: int) -> str | None:
    """A hint for a token that cannot stand at `at`. The token before it began at `before`."""
    if re.match(r"\s*(where|select)\s+[\w`*(]", text[:_CONTEXT], re.I):
        return "write the condition alone, with no SELECT or WHERE"
    end, previous = at + _CONTEXT, text[before:at][:_CONTEXT].strip()
    for pattern, hint in _AT_FAULT.items():
        compiled = re.compile(pattern, re.I)
        earlier = compiled.match(text, before, end) if before < at else None
        # The token before may be the start of the fault, as in <>, or all of it, as in NOT.
        if compiled.match(text, at, end) or (earlier and (earlier.end() > at or previous == "NOT")):
            return hint
    if previous in ("and", "or") and text[at : at + 1] in ("<", ">"):
        return "name the feature again, or write 1 < x < 5"
    if words := _WORDS.match(text, before, end) if before < at else None:
        if _VALUE_OF.search(text[max(0, before - _CONTEXT) : before]):
            return f"text needs quotes: write {words[0]!r}"
        return f"a name with spaces needs backticks: write `{words[0]}`"
    return None


def for_function(name: str) -> str | None:
    return _first_match(_CALLS, name)


def for_name(text: str, at: int, name: str, schema: Schema) -> str | None:
    """A hint for a name at `at` that is no feature's."""
    if hint := _first_match(_CONSTANTS, name):
        return hint
    found = _VALUE_OF.search(text[max(0, at - _CONTEXT) : at])
    found = found or _COMPARED_WITH.match(text, at + len(name), at + len(name) + _CONTEXT)
    subject = schema.get(found[found.lastindex or 0].strip("`")) if found else None
    if subject and (subject.type == "bytes" or name in (subject.class_names or ())):
        return f"text needs quotes: write {name!r:.80}"
    if (bare := name.partition(".")[2]) in schema:
        return f"write the feature's name alone: {bare}"
    return None


def _first_match(hints: dict[str, str], name: str) -> str | None:
    found = (
        hint for pattern, hint in hints.items() if re.fullmatch(pattern, name[:_CONTEXT], re.I)
    )
    return next(found, None)
