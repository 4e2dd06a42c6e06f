"""The stages of a mix, as requests carry them and as states hold them.

The stages of the mix that a stream reads are kept apart from the rest of its state, because only
those that it has reached decide what it has given.
"""

import re
import sys
from collections.abc import Mapping
from typing import Any

from ..errors import RequestError
from . import views
from .arguments import whole_number
from .plan import Plan, ResumePoint
from .windowing import packing_span, window_around

MAX_STAGES = 1024
UNCOUNTED = sys.maxsize
"""The size assumed for a view that has not been counted."""


def stages_json(stages: Any, sources: int) -> list[dict[str, Any]]:
    if not isinstance(stages, Mapping) or len(stages) > MAX_STAGES:
        raise RequestError(
            f"stages must be a dict of up to {MAX_STAGES:,} rows and their weights, such as "
            f"{{50_000: [0.5, 0.5]}}, not {stages!r:.80}."
        )
    listed = []
    for row, weights in stages.items():
        start = whole_number("A stage's row", row)
        is_list = hasattr(weights, "__len__") and not isinstance(weights, str | Mapping)
        if not is_list or len(weights) != sources:
            raise RequestError(
                f"The stage at row {start:,} needs a list of {sources} weights, one for each "
                f"source, not {weights!r:.80}."
            )
        listed.append({"start": start, "weights": views.weights(weights)})
    return sorted(listed, key=lambda stage: stage["start"])


def stages_reached(spelled: Any, plan: Plan, point: ResumePoint) -> str:
    """Those of `views.spell_stages` that decide any row before the point."""
    rows, count = point.position, plan.schedule.records
    if count == UNCOUNTED:  # Then only the first stages are sure to have been reached.
        count = 1
    elif point.window:  # Bucketing and packing rearrange a whole window.
        rows = int(point.window.split(":")[1])
    elif plan.pack:
        start, stop = window_around(rows, 0, count, packing_span(max(plan.pack.values())))
        rows = stop if rows > start else start
    stages = re.finditer(r"from ([0-9]{1,19}): [^;]*", str(spelled or ""))
    return "; ".join(stage[0] for stage in stages if int(stage[1]) < point.epoch * count + rows)
