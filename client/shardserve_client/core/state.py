"""A stream's state: the small JSON that saves its order and its resume point."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import MismatchError, RequestError
from . import pins, saved, views
from .arguments import whole_number
from .plan import Plan, ResumePoint
from .stages import stages_reached

WINDOW_PATTERN = r"^[0-9]{1,18}:[0-9]{1,18}:[1-9][0-9]{0,17}$"

_OPTIONAL = ("view", "block_size", "bucket_by", "pack", "raw_numbers", "apply")
_VERSIONS = (1, 2)
_SINCE_VERSION_2 = ("stages", "apply")
"""Fields that a client of version 1 would ignore, and so go on with other rows."""
_PINNED = ("pins", "measured", "bucket_unit", "apply_versions")
"""Fields that older states lack, and so are compared only where a state has them."""


def identity_of(plan: Plan) -> dict[str, Any]:
    """All that decides the order. The batch size, the world size and the features do not."""
    optional = {
        "view": plan.view.summary,
        "stages": views.open_stages(plan.view.document),
        "block_size": plan.block_size,
        "bucket_by": plan.bucket_by,
        "pack": ", ".join(_packed_feature(plan, name) for name in sorted(plan.pack)),
        "pins": pins.summary(plan.view.document),
        "raw_numbers": pins.raw_numbers(plan.view.document),
        "measured": _measured(plan),
        "bucket_unit": plan.bucket_unit,
        "apply": views.abridged(", ".join(map(_applied, plan.apply))),
        "apply_versions": ", ".join(repr(a["version"]) for a in plan.apply if "version" in a),
    }
    return {
        "version": 2 if any(optional[name] for name in _SINCE_VERSION_2) else 1,
        "fingerprint": views.fingerprint(plan.view.document),
        "shuffle": plan.shuffle,
        "seed": plan.seed,
        **{name: value for name, value in optional.items() if value},
        **saved.fields_of(plan.view.document),
    }


def resumed_with(state: Mapping[str, Any], plan: Plan) -> tuple[Plan, dict[str, Any]]:
    """The plan that goes on as the state's did, and its identity."""
    if not isinstance(state, Mapping):
        return plan, identity_of(plan)
    if plan.bucket_unit and state.get("bucket_unit") in ("bytes", "strings"):
        plan = replace(plan, bucket_unit=state["bucket_unit"])
    identity = identity_of(plan)
    # An older state keeps its form, where the stored names are those that it already has.
    named = ", ".join(sorted(plan.pack)) or plan.bucket_by
    if named and "measured" not in state and identity.get("measured") == named:
        del identity["measured"]
    if plan.apply and "apply_versions" in state:  # An AsyncStream compares them once it has asked.
        identity.setdefault("apply_versions", state["apply_versions"])
    return plan, identity


def _applied(apply: Mapping[str, Any]) -> str:
    return f"{apply['name']} {json.dumps(apply['options'], sort_keys=True)}".removesuffix(" {}")


def _measured(plan: Plan) -> str:
    """The stored names of the features whose lengths decide the order."""
    packed = [plan.layouts[name][0].key for name in sorted(plan.pack)]
    keys = [key for key in (*packed, plan.bucket_key) if key is not None]
    stored = (dict.fromkeys(views.stored_names(plan.view.document, key)) for key in keys)
    return views.abridged(", ".join(map(" or ".join, stored)))


def _packed_feature(plan: Plan, name: str) -> str:
    """The stored values that are measured, and how, which together decide the rows."""
    layout, spec = plan.layouts[name][0], plan.features[name]
    unit = "steps" if layout.keep_steps else f"items of {spec.get('shape') or 1}"
    limit = f", {spec['length']} a record" if spec.get("length") else ""
    return f"{layout.key} in rows of {plan.pack[name]} {unit}{limit}"


def to_state(identity: Mapping[str, Any], point: ResumePoint) -> dict[str, Any]:
    state = {**identity, "epoch": point.epoch, "position": point.position}
    if point.window:
        state["window"] = point.window
    if point.wrapped_from is not None:
        state["wrapped_from"] = point.wrapped_from
    return state


def from_state(state: Mapping[str, Any], plan: Plan) -> ResumePoint:
    if not isinstance(state, Mapping) or not state.keys() >= saved.REQUIRED:
        raise RequestError(f"This is not a stream's state: {state!r:.200}.")
    identity = identity_of(plan)
    names = dict.fromkeys([*identity, *_OPTIONAL, *_PINNED])
    names = {name: None for name in names if name not in saved.FIELDS}
    differing = [n for n in names if state.get(n) != identity.get(n) and n != "stages"]
    differing = [n for n in differing if n != "version" or state[n] not in _VERSIONS]
    differing = [n for n in differing if n in state or n not in _PINNED]
    if "measured" in state and "bucket_by" in state and "bucket_by" in identity:
        differing = [n for n in differing if n != "bucket_by"]  # That is only the output's name.
    differing = [n for n in differing if n in identity or n != "apply_versions"]
    if differing:
        of_data = {"fingerprint", "view", "pins", "raw_numbers", "apply", "apply_versions"}
        what = "other data" if of_data & {*differing} else "another order"
        details = [f"its {n} is {state.get(n)!r}, not {identity.get(n)!r}" for n in differing]
        if "fingerprint" in differing:
            details[differing.index("fingerprint")] = saved.describe_change(state, identity)
        if "view" in differing and str(identity.get("view")).count("split(by=") > 1:
            details.append(
                "a split(by=) inside another holds other records than it did in release 0.1.0, "
                "which got its fractions wrong"
            )
        advice = f" {saved.ADVICE}" if "fingerprint" in differing else ""
        message = f"The state is from {what}: {'; '.join(details)}.{advice}"
        raise MismatchError(message, "state_mismatch")
    window = state.get("window")
    if window is not None and not re.fullmatch(WINDOW_PATTERN, str(window)):
        raise RequestError(f"The state's window is garbled: {window!r:.80}.")
    began = state.get("wrapped_from")
    point = ResumePoint(
        whole_number("The state's epoch", state["epoch"]),
        whole_number("The state's position", state["position"], 0, plan.schedule.records - 1),
        window,
        wrapped_from=None if began is None else whole_number("The state's wrapped_from", began),
    )
    theirs, own = (stages_reached(one.get("stages"), plan, point) for one in (state, identity))
    if theirs != own:
        raise MismatchError(
            f"The state is from other data: its stages so far are {theirs!r}, not {own!r}. Only "
            "those that it has not reached may change.",
            "state_mismatch",
        )
    return point


def require_within(point: ResumePoint, plan: Plan) -> None:
    first, schedule, end = plan.start.epoch, plan.schedule, plan.schedule.end_epoch
    beyond = end is not None and point[:2] > (end, 0)
    if end is not None and point.wrapped_from is not None:
        beyond = point.wrapped_from >= end
    elif end is not None and schedule.last == "wrap":
        # A wrapped last step ends some way into the epochs that follow; packed, it cannot be told.
        beyond = point.epoch > end + schedule.stride // (1 if plan.pack else schedule.records)
    if point.epoch < first or beyond:
        span = f"{first} onwards" if end is None else f"{first} to {end - 1}"
        raise MismatchError(
            f"The state is in epoch {point.epoch}, but this stream covers epochs {span}.",
            "state_mismatch",
        )
