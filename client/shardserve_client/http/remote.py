"""A server, or several replicas of one, as the source of datasets and frames."""

import math
import time
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..core import views
from ..core.apply import Definitions
from ..core.plan import Plan, WireView
from ..core.saved import Pinned
from ..core.schema import schema_from_json
from ..core.source import CANNOT_JOIN, Description, Frames, Source, describe_place
from ..errors import NotFoundError, RequestError, ShardserveError, UnavailableError
from ..specs import spec_from_json
from .endpoint import Endpoint
from .negotiation import dataset_path, send_pinned
from .reader import Reader
from .retry import FAULTS, Retrier

_FIRST_TRY_SECONDS = 2.0


class RemoteSource:
    """The `Source` of a client: servers that hold the same datasets."""

    def __init__(self, endpoints: Sequence[Endpoint], retry_seconds: float) -> None:
        self.endpoints = list(endpoints)
        """The servers, with those that have lately failed last."""
        self._retry_seconds = retry_seconds
        self._takes_pins = False

    def names(self) -> list[str]:
        for _ in self._urls:
            datasets = self._request("v1/datasets")["datasets"]
            if all(dataset["status"] != "failed" for dataset in datasets):
                break
            self._demote(self.endpoints[0])  # It may not have been able to list its store.
        return [dataset["name"] for dataset in datasets]

    def describe(self, name: str, pinned: Pinned, wait: float | None) -> Description:
        """A dataset's description, after waiting up to `wait` seconds while it is indexed."""
        path, began = dataset_path(name), time.monotonic()
        while (dataset := self._status(path, pinned)).get("status") == "indexing":
            waited = time.monotonic() - began
            if wait is not None and waited >= wait:
                raise UnavailableError(
                    f"{name!r} is still being indexed: {dataset['progress']:.0%} done.", "indexing"
                )
            self._demote(self.endpoints[0])
            time.sleep(min(0.02 + waited / 10, 1.0))
        schema = self._request(f"{path}/schema", **pinned._asdict())
        self._takes_pins = schema.get("takes_pins", False)
        preset = {name: spec_from_json(spec) for name, spec in schema["preset"].items()}
        found = schema["fingerprint"]
        # What a roster picks out may be valid, though the whole has damage and its fingerprint.
        is_whole = dataset.get("fingerprint") == found and not pinned.roster
        refusal = dataset.get("error") if is_whole else None
        roster = pinned.roster or schema.get("roster")
        return Description(
            name, found, schema["records"], schema_from_json(schema), preset, refusal, roster
        )

    def frames(self, plan: Plan) -> Frames:
        return Reader(self.endpoints, plan, self._retry_seconds, self._takes_pins)

    def transforms(self) -> Definitions:
        try:
            return {found["name"]: found for found in self._request("v1/transforms")["transforms"]}
        except NotFoundError:
            raise RequestError("This server is too old to apply transforms; upgrade it.") from None

    def count_records(self, view: WireView) -> int:
        if not self._takes_pins and views.splits_overlap(view.document):
            warnings.warn(
                "This server is too old to check that the parts of a mix share no record. "
                "Split the dataset first, and mix the parts.",
                stacklevel=2,
            )
        return int(self._request("v1/count/records", view)["count"])

    def count_steps(self, plan: Plan) -> int:
        return int(self._request("v1/count/steps", plan)["count"])

    def statistics(self, request: bytes) -> Any:
        try:
            return self._request("v1/statistics", request)
        except ShardserveError as error:
            if error.code not in ("not_found", "method_not_allowed"):
                raise
            raise RequestError("This server is too old for statistics(); upgrade it.") from None

    def locate(self, description: Description, index: int) -> str:
        path = f"{dataset_path(description.name)}/records/{index}/place"
        for endpoint in self.endpoints:
            try:
                place = endpoint.request(path, fingerprint=description.fingerprint)
            except FAULTS:
                continue
            return describe_place(place["shard"], place["record"], int(place["offset"]))
        return f"{description.name}, record {index}"

    def join(self, other: Source) -> Source:
        if not isinstance(other, RemoteSource) or other._urls != self._urls:
            raise RequestError(CANNOT_JOIN)
        return self

    def _status(self, path: str, pinned: Pinned) -> Any:
        try:
            return self._request(path)
        except NotFoundError:
            if not pinned.fingerprint:
                raise
            return {}  # New files may have renamed it, and the server will look for its shards.

    @property
    def _urls(self) -> set[str]:
        return {endpoint.url for endpoint in self.endpoints}

    def _request(self, path: str, body: Plan | WireView | bytes | None = None, **query: Any) -> Any:
        """The first response of any replica. Timeouts start short, as another may be quicker."""
        retrier = Retrier(self.endpoints, self._retry_seconds)
        due = dict.fromkeys(self.endpoints, 0.0)
        timeouts = dict.fromkeys(due, _FIRST_TRY_SECONDS if len(due) > 1 else math.inf)
        while True:
            endpoint = min(due, key=due.__getitem__)
            time.sleep(max(due[endpoint] - time.monotonic(), 0))
            try:
                timeout = timeouts[endpoint]
                send = partial(endpoint.request, path, timeout=timeout, **query)
                if body is None or isinstance(body, bytes):
                    return send(body=body)
                return send_pinned(endpoint, body, self._takes_pins, send, timeout)
            except FAULTS as error:
                pause = retrier.pause_after(endpoint.url, error)
                if getattr(error, "code", None) != "computing":
                    self._demote(endpoint)
                    due[endpoint] = time.monotonic() + pause
                    timeouts[endpoint] *= 2
                if all(due.values()):  # A wrong name or token need not wait for a dead replica.
                    for fault in retrier.faults.values():
                        if getattr(fault, "status", None) in (401, 404):
                            raise fault from None

    def _demote(self, endpoint: Endpoint) -> None:
        self.endpoints = sorted(self.endpoints, key=lambda other: other is endpoint)
