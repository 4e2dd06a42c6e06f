"""Plain warnings about what the statistics show."""

from collections.abc import Iterator

import numpy as np

from .features import FeatureSummary
from .report import FeatureStatistics, Finding


def feature_findings(
    summary: FeatureSummary, stats: FeatureStatistics, records: int
) -> Iterator[Finding]:
    name = summary.feature.name
    if stats.mistyped:
        share = share_of(stats.mistyped, records)
        message = f"The type of {name!r} varies: it is not {stats.type} in {share}."
        yield Finding(code="mixed_types", feature=name, message=message)
    if records and not stats.values and not stats.mistyped:
        yield Finding(code="no_values", feature=name, message=f"{name!r} never has a value.")
    if not_finite := stats.nan + stats.positive_infinity + stats.negative_infinity:
        message = f"{name!r} is NaN or infinite in {not_finite:,} of its {stats.values:,} values."
        yield Finding(code="not_finite", feature=name, message=message)
    is_everywhere = not (stats.missing or stats.empty or stats.mistyped or not_finite)
    is_one_length = all(d.min == d.max for d in (stats.lengths, stats.steps) if d)
    if records > 1 and stats.distinct == 1 and is_everywhere and is_one_length:
        yield Finding(
            code="constant", feature=name, message=f"{name!r} is the same in every record."
        )
    if not not_finite and _is_grouped(summary, stats):
        message = (
            f"The records are sorted or grouped by {name!r}: its {stats.distinct:,} values come in "
            f"{(summary.changes or 0) + 1:,} runs. Shuffle before training."
        )
        yield Finding(code="sorted", feature=name, message=message)


def duplicate_findings(duplicates: int, records: int, is_exact: bool) -> Iterator[Finding]:
    if duplicates:
        about = "" if is_exact else "about "
        message = f"Duplicates of an earlier record: {about}{share_of(duplicates, records)}."
        yield Finding(code="duplicates", message=message)


def share_of(count: int, records: int) -> str:
    return f"{count:,} of the {records:,} records"


def _is_grouped(summary: FeatureSummary, stats: FeatureStatistics) -> bool:
    """Whether neighbours differ far less often than they would in a random order."""
    if not summary.changes or not summary.values.is_exact:
        return False
    shares = summary.values.frequencies() / stats.values
    expected = stats.values * (1 - float(np.square(shares).sum()))
    is_perfect = summary.changes == stats.distinct - 1
    return expected >= (3 if is_perfect else 10) * summary.changes + 5
