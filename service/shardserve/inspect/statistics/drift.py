"""Drift: a feature whose distribution differs between two splits.

Each test takes the greatest gap between two shares, which for numbers is the Kolmogorov-Smirnov
statistic. A gap counts if it is large enough to matter, and larger than two samples of one
distribution would show, by the Dvoretzky-Kiefer-Wolfowitz bound.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardserve_client.core.columns import Array, offsets_of

from .distributions import Points, shown
from .profile import FeatureSample
from .report import FeatureStatistics

_LEAST_GAP = 0.15
_CHANCE = 1e-5
"""That one test fires on two samples of one distribution. A dataset has many features."""
_LEAST_RATIO = 5

_MEASURES = {
    "lengths": "lengths",
    "steps": "numbers of steps",
    "images.width": "image widths",
    "images.height": "image heights",
}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ID_WORDS = re.compile(
    r"(g|u|uu|doc|q|user|item|row)?id|idx|index|key|hash|sha|md|filename|file|path|ur[il]|timestamp"
)
_CLASS_WORDS = {"class", "label", "category", "target"}


class Side(NamedTuple):
    """One feature in one split."""

    records: int
    stats: FeatureStatistics
    sample: FeatureSample

    @property
    def filled(self) -> float:
        """The share of records that have it."""
        return 1 - (self.stats.missing + self.stats.empty) / self.records

    def string_share(self, value: str) -> tuple[float, float]:
        """The least and the greatest share that a bytes value can have."""
        strings, stats = self.sample.strings, self.stats
        count = strings.get(value, 0)
        if "top" in stats.approximate:
            return count / stats.values, 1 - (sum(strings.values()) - count) / stats.values
        is_known = count or len(strings) == stats.distinct
        return count / stats.values, (count if is_known else min(strings.values())) / stats.values


def find_drift(name: str, here: Side, there: Side, sibling: str) -> str | None:
    """The plainest difference, as a clause, if there is one."""
    if not (here.records and there.records) or here.sample.is_partition_key:
        return None
    return next(_differences(name, here, there, f"in {sibling!r}"), None)


def _differences(name: str, here: Side, there: Side, place: str) -> Iterator[str]:
    if here.stats.values and there.stats.values:
        if here.stats.type != there.stats.type:
            yield f"it is {here.stats.type} here, and {there.stats.type} {place}"
        if not (_is_named_as_id(name) or _is_counter(here.stats, there.stats)):
            yield from _number_differences(here, there, place)
            yield from _string_differences(here, there, place)
    if _is_real(abs(here.filled - there.filled), here.records, there.records):
        yield f"{here.filled:.0%} of records have it here, and {there.filled:.0%} {place}"
    for measure, noun in _MEASURES.items():
        one, other = (side.sample.points.get(measure) for side in (here, there))
        if one and other and here.stats.values and there.stats.values:
            gap, at, mine, theirs = _widest_gap(one, other)
            if _is_real(gap, here.sample.weight, there.sample.weight):
                yield _at_most(noun, at, mine, theirs, place)


def _number_differences(here: Side, there: Side, place: str) -> Iterator[str]:
    """Magnitudes show a change of unit that a sign, or many zeros, would hide."""
    for measure in ("magnitudes", "numbers"):
        one, other = (side.sample.points.get(measure) for side in (here, there))
        if not (one and other):
            continue
        gap, at, mine, theirs = _widest_gap(one, other)
        if not _is_real(gap, _weight(here, one), _weight(there, other)):
            continue
        if measure == "numbers":
            yield _at_most("values", at, mine, theirs, place)
        elif (ratio := _median(other) / _median(one)) >= _LEAST_RATIO and gap > 0.5:
            yield f"its values are about {_rounded(ratio)} times larger {place}"
        elif 1 / ratio >= _LEAST_RATIO and gap > 0.5:
            yield f"its values are about {_rounded(1 / ratio)} times smaller {place}"


def _string_differences(here: Side, there: Side, place: str) -> Iterator[str]:
    if not (here.sample.strings and there.sample.strings) or here.stats.images:
        return
    weights = here.sample.weight, there.sample.weight
    for known, other, where, lacking in (here, there, place, "here"), (there, here, "here", place):
        counts = known.sample.strings
        if len(counts) == known.stats.distinct and "top" not in other.stats.approximate:
            unseen = 1 - sum(other.string_share(value)[1] for value in counts)
            # By Good and Turing, a new sample has as many unseen values as this has single ones.
            expected = sum(count == 1 for count in counts.values()) / known.stats.values
            is_category = known.stats.distinct * 5 <= known.sample.weight
            if is_category and _is_real(unseen - expected, *weights):
                yield f"{_percent(unseen)} of its values {where} never occur {lacking}"

    def gap(value: str) -> float:
        mine, theirs = here.string_share(value), there.string_share(value)
        return max(mine[0] - theirs[1], theirs[0] - mine[1])

    value = max([*here.sample.strings, *there.sample.strings], key=gap)
    if _is_real(gap(value), *weights):
        mine, theirs = (_percent(side.string_share(value)[0]) for side in (here, there))
        text = shown(bytes.fromhex(value))
        label = repr(text[:60]) if isinstance(text, str) else "one value"
        yield f"{label} is {mine} of its values here, and {theirs} {place}"


def _is_real(gap: float, one: float, other: float) -> bool:
    """Whether a gap between the shares in samples of these sizes is drift."""
    by_chance = math.sqrt(math.log(2 / _CHANCE) / 2 * (1 / one + 1 / other))
    return gap >= max(_LEAST_GAP, by_chance)


def _weight(side: Side, points: Points) -> float:
    return side.sample.weight * sum(points[1]) / side.stats.values


def _widest_gap(one: Points, other: Points) -> tuple[float, float, float, float]:
    """The gap between two cumulative distributions, where it lies, and the share of each there."""
    places = np.union1d(one[0], other[0])
    mine, theirs = (_shares_up_to(points, places) for points in (one, other))
    at = int(np.argmax(np.abs(mine - theirs)))
    return float(abs(mine[at] - theirs[at])), float(places[at]), mine[at], theirs[at]


def _shares_up_to(points: Points, places: Array) -> Array:
    ends = offsets_of(np.array(points[1]))
    shares: Array = ends[np.searchsorted(points[0], places, "right")] / ends[-1]
    return shares


def _median(points: Points) -> float:
    ends = np.cumsum(points[1])
    return points[0][int(np.searchsorted(ends, ends[-1] / 2))]


def _is_named_as_id(name: str) -> bool:
    words = [word.lower() for word in _WORDS.findall(name)]
    return bool(words and _ID_WORDS.fullmatch(words[-1]) and _CLASS_WORDS.isdisjoint(words))


def _is_counter(one: FeatureStatistics, other: FeatureStatistics) -> bool:
    """Whether integers number the records: none repeats, and they go on at one pace in both."""
    if not (one.numbers and other.numbers) or {one.type, other.type} != {"int64"}:
        return False
    if any(stats.distinct < 0.9 * stats.values for stats in (one, other)):
        return False
    (low, high), (start, end) = ((int(n.min), int(n.max)) for n in (one.numbers, other.numbers))
    slow, fast = sorted([(high - low + 1) / one.distinct, (end - start + 1) / other.distinct])
    return fast <= 2 or (fast <= 4 * slow and (high < start or end < low))


def _at_most(noun: str, at: float, mine: float, theirs: float, place: str) -> str:
    limit = f"{int(at):,}" if at.is_integer() and abs(at) < 1e15 else f"{at:.6g}"
    return (
        f"{_percent(mine)} of its {noun} are at most {limit} here, and {_percent(theirs)} {place}"
    )


def _rounded(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,.12g}"


def _percent(share: float) -> str:
    return f"{share:.0%}"
