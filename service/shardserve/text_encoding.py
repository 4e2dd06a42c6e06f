"""Detecting a text file's encoding, with charset-normalizer."""

from collections.abc import Collection

from charset_normalizer import CharsetMatch, from_bytes

_PREFERRED = {"utf_8": 0, "cp1252": 1}
"""Left to itself, the library takes a short UTF-8 table with a "€" for Windows-1252."""
_MOST_CHAOS = 3
"""Tables of symbols score far above the default, 0.2. UTF-16 taken byte by byte scores 4."""
_MOST_CP1252_CHAOS = 0.7
"""Nearly any bytes decode as Windows-1252, but Cyrillic and corrupt UTF-8 score above this."""


def detect(data: bytes, encodings: Collection[str]) -> CharsetMatch | None:
    """The likeliest of `encodings`, or None if none fits."""
    matches = from_bytes(
        data, cp_isolation=list(encodings), threshold=_MOST_CHAOS, preemptive_behaviour=False
    )
    best = min(matches, key=lambda match: _PREFERRED.get(match.encoding, 2), default=None)
    return None if best and best.encoding == "cp1252" and best.chaos > _MOST_CP1252_CHAOS else best
