"""A place in a stream, and the small JSON that saves it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import MismatchError, RequestError
from . import pins, views
from .arguments import whole_number
from .schedule import Schedule
from .source import Plan
from .wire import Frame

STATE_VERSION = 1
WINDOW_PATTERN = r"^[0-9]{1,18}:[0-9]{1,18}:[1-9][0-9]{0,17}$"

_REQUIRED = {"version", "fingerprint", "shuffle", "seed", "epoch", "position"}
_OPTIONAL = ("view", "block_size", "bucket_by", "pack")
_PINNED = ("pins", "measured", "bucket_unit")
"""Fields that older states lack, and so are compared only where a state has them."""


class Bookmark(NamedTuple):
    epoch: int
    position: int = 0
    window: str | None = None
    """The bucketing window that has been begun, in the server's words."""
    skip: int = 0
    """Steps from here that belong to other readers."""
    wrapped_from: int | None = None
    """The epoch in which the last step began, if that step ran through a whole further epoch."""


def bookmark_of(plan: Plan) -> Bookmark:
    return Bookmark(plan["epoch"], plan.get("position", 0), plan.get("window"), plan.get("skip", 0))


def bookmark_after(frame: Frame, every: int = 1) -> Bookmark:
    says = frame.metadata
    began, epoch = int(says["epoch"]), int(says["next_epoch"])
    wrapped_from = began if epoch > began + 1 else None
    return Bookmark(
        epoch, int(says["next_position"]), says.get("next_window"), every - 1, wrapped_from
    )


def resume_plan(plan: Plan, bookmark: Bookmark) -> Plan | None:
    """The same plan from a later place, ending where it did. None if that place is past its end."""
    epochs = plan["epochs"]
    left = None if epochs is None else plan["epoch"] + epochs - bookmark.epoch
    place = {name: getattr(bookmark, name) for name in ("epoch", "position", "window", "skip")}
    return {**plan, **place, "epochs": left} if left is None or left > 0 else None


def identity_of(plan: Plan) -> dict[str, Any]:
    """All that decides the order. The batch size, the world size and the features do not."""
    pack = plan.get("pack")
    optional = {
        "view": views.summary(plan["view"]),
        "block_size": plan.get("block_size"),
        "bucket_by": plan.get("bucket_by"),
        "pack": pack and ", ".join(_packed_feature(plan, name) for name in sorted(pack)),
        "pins": pins.summary(plan["view"]),
        "measured": _measured(plan),
        "bucket_unit": plan.get("bucket_unit"),
    }
    return {
        "version": STATE_VERSION,
        "fingerprint": views.joint_fingerprint(views.fingerprints(plan["view"])),
        "shuffle": plan["shuffle"],
        "seed": plan["seed"],
        **{name: value for name, value in optional.items() if value},
    }


def resumed_with(state: Mapping[str, Any], plan: Plan) -> tuple[Plan, dict[str, Any]]:
    """The plan that goes on as the state's did, and its identity."""
    if not isinstance(state, Mapping):
        return plan, identity_of(plan)
    if "bucket_unit" in plan and state.get("bucket_unit") in ("bytes", "strings"):
        plan = {**plan, "bucket_unit": state["bucket_unit"]}
    identity = identity_of(plan)
    # An older state keeps its form, where the stored names are those that it already has.
    named = ", ".join(sorted(plan.get("pack", ()))) or plan.get("bucket_by")
    if named and "measured" not in state and identity.get("measured") == named:
        del identity["measured"]
    return plan, identity


def _measured(plan: Plan) -> str:
    """The stored names of the features whose lengths decide the order."""
    packed = [plan["layouts"][name][0]["key"] for name in sorted(plan.get("pack", ()))]
    keys = [key for key in (*packed, pins.bucket_key(plan)) if key is not None]
    stored = (dict.fromkeys(views.stored_names(plan["view"], key)) for key in keys)
    return views.shortened(", ".join(map(" or ".join, stored)))


def _packed_feature(plan: Plan, name: str) -> str:
    """Which stored values are measured, and how, decides the rows."""
    layout, spec = plan["layouts"][name][0], plan["features"][name]
    unit = "steps" if layout["keep_steps"] else f"items of {spec.get('shape') or 1}"
    limit = f", {spec['length']} a record" if spec.get("length") else ""
    return f"{layout['key']} in rows of {plan['pack'][name]} {unit}{limit}"


def to_state(identity: Mapping[str, Any], bookmark: Bookmark) -> dict[str, Any]:
    state = {**identity, "epoch": bookmark.epoch, "position": bookmark.position}
    if bookmark.window:
        state["window"] = bookmark.window
    if bookmark.wrapped_from is not None:
        state["wrapped_from"] = bookmark.wrapped_from
    return state


def from_state(state: Mapping[str, Any], identity: Mapping[str, Any], records: int) -> Bookmark:
    if not isinstance(state, Mapping) or not state.keys() >= _REQUIRED:
        raise RequestError(f"This is not a stream's state: {state!r:.200}.")
    names = dict.fromkeys([*identity, *_OPTIONAL, *_PINNED])
    differing = [n for n in names if state.get(n) != identity.get(n)]
    differing = [n for n in differing if n in state or n not in _PINNED]
    if "measured" in state and "bucket_by" in state and "bucket_by" in identity:
        differing = [n for n in differing if n != "bucket_by"]  # That is only the output's name.
    if differing:
        what = "other data" if {"fingerprint", "view", "pins"} & {*differing} else "another order"
        details = [f"its {n} is {state.get(n)!r}, not {identity.get(n)!r}" for n in differing]
        raise MismatchError(f"The state is from {what}: {'; '.join(details)}.", "state_mismatch")
    window = state.get("window")
    if window is not None and not re.fullmatch(WINDOW_PATTERN, str(window)):
        raise RequestError(f"The state's window is garbled: {window!r:.80}.")
    began = state.get("wrapped_from")
    return Bookmark(
        whole_number("The state's epoch", state["epoch"]),
        whole_number("The state's position", state["position"], 0, records - 1),
        window,
        wrapped_from=None if began is None else whole_number("The state's wrapped_from", began),
    )


def require_within(bookmark: Bookmark, plan: Plan, schedule: Schedule) -> None:
    first, end = plan["epoch"], schedule.end_epoch
    beyond = end is not None and bookmark[:2] > (end, 0)
    if end is not None and bookmark.wrapped_from is not None:
        beyond = bookmark.wrapped_from >= end
    elif end is not None and schedule.last == "wrap":
        # A wrapped last step ends some way into the epochs that follow; packed, it cannot be told.
        beyond = bookmark.epoch > end + schedule.stride // (
            1 if "pack" in plan else schedule.records
        )
    if bookmark.epoch < first or beyond:
        span = f"{first} onwards" if end is None else f"{first} to {end - 1}"
        raise MismatchError(
            f"The state is in epoch {bookmark.epoch}, but this stream covers epochs {span}.",
            "state_mismatch",
        )
