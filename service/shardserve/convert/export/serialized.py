"""Exporting to TFRecord. A record, or a feature that is kept, keeps its bytes."""

from collections.abc import Sequence

from shardserve.catalog.snapshot import Snapshot
from shardserve.formats import example, sidecar
from shardserve_client.core.columns import Array, Layout, packed_bytes
from shardserve_client.core.schema import find_feature, stored_names
from shardserve_client.errors import DataError, RequestError
from shardserve_client.specs import bind

from ..protobuf import cut, delimited, entry_prefix, varint


class Records:
    """A reader of serialized records, with only the chosen features."""

    def __init__(self, snapshot: Snapshot, features: Sequence[str]) -> None:
        self._snapshot = snapshot
        self._reader = snapshot.columns([Layout(None, "bytes", width=1)])
        self._kept = {find_feature(snapshot.schema, name).name for name in features}
        self._keys = {snapshot.keys[name] for name in self._kept if name in snapshot.keys}
        self._partition_keys = sorted(self._kept & snapshot.partition_keys.values.keys())
        if self._partition_keys and snapshot.schema.kind == "bytes":
            raise RequestError(
                f"The records are not Examples, so they cannot store {self._partition_keys[0]!r}."
            )

    def read(self, numbers: Array) -> list[bytes]:
        records = cut(*packed_bytes(self._reader.read(numbers)[0]))
        if not self._keys and not self._partition_keys:
            return records
        return list(map(self._narrow, numbers.tolist(), records))

    def sidecar(self, splits: Sequence[str]) -> bytes:
        """With the specs that still have all that they read."""
        schema = self._snapshot.schema
        kept = self._kept or set(stored_names(schema))
        specs = {
            name: spec
            for name, spec in self._snapshot.preset.items()
            if {layout.key for layout in bind(name, spec, schema).layouts} <= kept
        }
        names = {n: f.class_names for n, f in schema.items() if n in kept and f.class_names}
        return sidecar.serialize(specs, names, splits)

    def _narrow(self, number: int, record: bytes) -> bytes:
        try:
            outline = example.outline(record)
        except example.MalformedError:
            place = self._snapshot.reader.place(number)
            raise DataError(f"{place}: the record is not an Example.", "bad_feature") from None
        context, lists = bytearray(), bytearray()
        for key, is_list, parts in outline.entries:
            if (key, is_list) in self._keys:
                value = b"".join(delimited(2, part) for part in parts)
                (lists if is_list else context).extend(delimited(1, delimited(1, key) + value))
        for name in self._partition_keys:
            for item in self._snapshot.partition_keys.value(name, number):
                body = delimited(1, item) if isinstance(item, bytes) else varint(item)
                type = self._snapshot.schema[name].type
                context += entry_prefix(name.encode(), type, len(body)) + body
        return delimited(1, bytes(context)) + (delimited(2, bytes(lists)) if lists else b"")
