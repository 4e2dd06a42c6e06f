"""Rosters: a few kilobytes from which a snapshot's shards can be picked out among newer ones.

A roster is the number of shards, a tag for each of some anchors, and parity. Of a short list
every shard is an anchor, and there is no parity. A long one has evenly spaced anchors, and its
shards are hashed into buckets, each of which holds the XOR of their hashes. Which of today's shards
add up to that is a linear system over GF(2), which costs about a bit for each shard in doubt. The
anchors keep those few: between two that are as far apart as they were, nothing has been added.

All this only proposes shards; the fingerprint decides. States hold rosters, so the format may
never change. Shards are known here by their marks, strings that stand for their contents.
"""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice, pairwise, product
from math import comb, prod
from typing import NamedTuple, Self

from shardserve_client.errors import RequestError

MAX_LENGTH = 8192

_VERSION = "1"
_LISTED = 128
_ANCHORS = 64
_TAG_BYTES = 6
_PARITY_BYTES = 64
_MIN_BUCKETS, _MAX_BUCKETS = 4, 64
_BUCKET_SHARDS = 256
_UNKNOWNS = 8 * _PARITY_BYTES - 24
"""In a bucket. The bits that are left over make a false solution unlikely."""
_SEARCHED_SHARDS = 500_000
"""Summed over the guesses of one kind, each of which costs a fingerprint."""

IsRight = Callable[[list[int]], bool]
"""Whether the shards at those places have the fingerprint."""


def guesses_allowed(shards: int) -> int:
    return _SEARCHED_SHARDS // max(shards, 100)


class Shortfall(NamedTuple):
    """A roster's shards that are surely missing. With none, it is their order that is unknown."""

    gone: int
    is_exact: bool


@dataclass(frozen=True)
class Roster:
    """The description of one ordered list of shards."""

    count: int
    tags: tuple[bytes, ...]
    parity: tuple[int, ...]

    @classmethod
    def of(cls, marks: Sequence[str]) -> Self:
        count = len(marks)
        tags = tuple(_tag(marks[place]) for place in _anchor_places(count))
        if count <= _LISTED:
            return cls(count, tags, ())
        parity = [0] * min(_MIN_BUCKETS + count // _BUCKET_SHARDS, _MAX_BUCKETS)
        for bucket, vector in _hashed(marks, len(parity)):
            parity[bucket] ^= vector
        return cls(count, tags, tuple(parity))

    @classmethod
    def parse(cls, text: str) -> Self:
        garbled = RequestError(
            f"The list of shards is garbled, or from a later release: {text[:40]!r}."
        )
        try:
            version, number, encoded = text.split(".")
            count = int(number)
            data = base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
        except ValueError:
            raise garbled from None
        if version != _VERSION or not 0 <= count < 1 << 32:
            raise garbled
        edge = _TAG_BYTES * len(_anchor_places(count))
        buckets, rest = divmod(len(data) - edge, _PARITY_BYTES)
        if rest or not (buckets == 0 if count <= _LISTED else 0 < buckets <= _MAX_BUCKETS):
            raise garbled
        parity = map(int.from_bytes, _cut(data[edge:], _PARITY_BYTES))
        return cls(count, tuple(_cut(data[:edge], _TAG_BYTES)), tuple(parity))

    def __str__(self) -> str:
        data = b"".join([*self.tags, *(part.to_bytes(_PARITY_BYTES) for part in self.parity)])
        return f"{_VERSION}.{self.count}.{base64.urlsafe_b64encode(data).decode().rstrip('=')}"

    def find(
        self, marks: Sequence[str], ages: Sequence[int], is_right: IsRight
    ) -> list[int] | Shortfall:
        """The places of its shards among `marks`. `ages` is every place, oldest first."""
        places: dict[bytes, list[int]] = defaultdict(list)
        tags = list(map(_tag, marks))
        for place in ages:
            places[tags[place]].append(place)
        if not self.parity:
            return self._find_listed(places, is_right)

        oldest = sorted(ages[: self.count])
        if is_right(oldest):
            return oldest
        anchors = self._anchors(places)
        gone, is_whole = self._least_gone(anchors, places, len(marks)), False
        for sure, doubtful in [_by_anchors(anchors, self.count, len(marks)), ([], ages)]:
            chosen, unsolved = self._solve(marks, sure, doubtful)
            if len(chosen) == self.count and not unsolved:
                for found in _arrangements(marks, chosen, ages):
                    if is_right(found):
                        return found
                is_whole = True
        return Shortfall(0 if is_whole else max(gone, unsolved), False)

    def overlaps(self, marks: Sequence[str]) -> bool:
        """Whether any of its anchors is among `marks`."""
        return not set(self.tags).isdisjoint(map(_tag, marks))

    def _find_listed(
        self, places: dict[bytes, list[int]], is_right: IsRight
    ) -> list[int] | Shortfall:
        wanted = Counter(self.tags)
        if gone := sum(max(0, count - len(places[tag])) for tag, count in wanted.items()):
            return Shortfall(gone, True)
        # In the roster's order, so that renaming a shard does no harm.
        copies = {tag: iter(sorted(places[tag][:count])) for tag, count in wanted.items()}
        found = [next(copies[tag]) for tag in self.tags]
        return found if is_right(found) else Shortfall(0, True)

    def _anchors(self, places: dict[bytes, list[int]]) -> list[tuple[int, int]]:
        """The old and the new place of each anchor that has no twin. None if they have moved."""
        tagged = zip(_anchor_places(self.count), self.tags, strict=True)
        anchors = [(old, places[tag][0]) for old, tag in tagged if len(places[tag]) == 1]
        return anchors if all(one[1] < other[1] for one, other in pairwise(anchors)) else []

    def _least_gone(
        self, anchors: list[tuple[int, int]], places: dict[bytes, list[int]], total: int
    ) -> int:
        """Between two anchors, those that are missing or the places that are, whichever is more."""
        tagged = zip(_anchor_places(self.count), self.tags, strict=True)
        missing = [old for old, tag in tagged if not places[tag]]
        edges = pairwise([(-1, -1), *anchors, (self.count, total)])
        return sum(
            max(sum(was < old < end for old in missing), (end - was) - (stop - start))
            for (was, start), (end, stop) in edges
        )

    def _solve(
        self, marks: Sequence[str], sure: Sequence[int], doubtful: Sequence[int]
    ) -> tuple[list[int], int]:
        """The `sure` places, with those of the others that complete the parity, the likeliest
        being first. Also the buckets that surely cannot be completed.
        """
        targets, chosen, unsolved = list(self.parity), list(sure), 0
        hashed = _hashed((marks[place] for place in chain(sure, doubtful)), len(targets))
        for bucket, vector in islice(hashed, len(sure)):
            targets[bucket] ^= vector
        buckets: list[list[tuple[int, int]]] = [[] for _ in targets]
        for place, (bucket, vector) in zip(doubtful, hashed, strict=True):
            buckets[bucket].append((place, vector))
        for target, members in zip(targets, buckets, strict=True):
            terms = _terms_of(target, [vector for _, vector in members[:_UNKNOWNS]])
            chosen += [members[term][0] for term in terms or ()]
            unsolved += terms is None and len(members) <= _UNKNOWNS
        return chosen, unsolved


def _anchor_places(count: int) -> Sequence[int]:
    if count <= _LISTED:
        return range(count)
    return [number * (count - 1) // (_ANCHORS - 1) for number in range(_ANCHORS)]


def _tag(mark: str) -> bytes:
    return hashlib.blake2b(mark.encode(), digest_size=_TAG_BYTES).digest()


def _hashed(marks: Iterable[str], buckets: int) -> Iterator[tuple[int, int]]:
    """Each shard's bucket and hash. Equal shards are numbered, or they would cancel out."""
    copies: Counter[str] = Counter()
    for mark in marks:
        hashed = hashlib.shake_128(f"{copies[mark]} {mark}".encode()).digest(4 + _PARITY_BYTES)
        copies[mark] += 1
        yield int.from_bytes(hashed[:4]) % buckets, int.from_bytes(hashed[4:])


def _cut(data: bytes, size: int) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))


def _by_anchors(
    anchors: list[tuple[int, int]], count: int, total: int
) -> tuple[list[int], list[int]]:
    """The places that must be old, and those in doubt, with the nearest to an anchor first."""
    sure, doubtful = [new for _, new in anchors], []
    for (was, start), (end, stop) in pairwise([(-1, -1), *anchors, (count, total)]):
        if stop - start == end - was:
            sure += range(start + 1, stop)
        elif end - was > 1:
            doubtful += [(min(at - start, stop - at), at) for at in range(start + 1, stop)]
    return sure, [place for _, place in sorted(doubtful)]


def _terms_of(target: int, vectors: Sequence[int]) -> list[int] | None:
    """Which vectors XOR to the target, by Gaussian elimination. Low bits name each row's terms."""
    width, rows = len(vectors), dict[int, int]()

    def reduced(row: int) -> int:
        while pivot := rows.get(row.bit_length()):
            row ^= pivot
        return row

    for number, vector in enumerate(vectors):
        if (row := reduced(vector << width | 1 << number)) >> width:
            rows[row.bit_length()] = row
    terms = reduced(target << width)
    return None if terms >> width else [n for n in range(width) if terms >> n & 1]


def _arrangements(
    marks: Sequence[str], chosen: list[int], ages: Sequence[int]
) -> Iterator[list[int]]:
    """The chosen places in order; then, where a new shard equals an old one, other copies'."""
    yield sorted(chosen)
    wanted = Counter(marks[place] for place in chosen)
    copies: dict[str, list[int]] = defaultdict(list)
    for place in ages:
        copies[marks[place]].append(place)
    twins = [(copies[mark], count) for mark, count in wanted.items() if len(copies[mark]) > count]
    fixed = [
        p for mark, count in wanted.items() if len(copies[mark]) == count for p in copies[mark]
    ]
    choices: list[Iterable[Sequence[int]]] = [
        [places[:count] for places, count in twins],
        [sorted(places)[:count] for places, count in twins],
        [sorted(places)[-count:] for places, count in twins],
    ]
    most = guesses_allowed(len(marks))
    if len(twins) < 16 and prod(comb(len(places), count) for places, count in twins) <= most:
        choices += product(*(combinations(places, count) for places, count in twins))
    for choice in choices if twins else ():
        yield sorted(chain(fixed, *choice))
