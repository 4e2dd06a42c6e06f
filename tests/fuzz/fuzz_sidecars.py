"""Sidecars: whatever one says, the dataset opens, and gives batches or a clear error."""

import json
import shutil
import zlib
from dataclasses import replace
from functools import cache

import shardserve_client as ss
from shardserve.catalog.sidecars import refine
from shardserve.formats import sidecar
from shardserve.pipeline.job import Job
from shardserve.pipeline.plan import Plan
from shardserve_client.specs import spec_from_json, spec_to_json
from support import field, write_file, write_shard

from .mutations import mutate_bytes, mutate_json
from .records import open_snapshot

USES_C = False
SHORT = 1500
OUTCOMES = ["used", "set aside", "batch refused"]

PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108000000003a7e9b55"
    "0000000a49444154789c63600700000900082023c38c0000000049454e44ae426082"
)
RECORD = {
    "label": 1,
    "ids": [1, 2, 3, 4],
    "box": [0.0, 0.25, 0.5, 1.0],
    "text": b"words",
    "raw": bytes(range(8)),
    "zipped": zlib.compress(bytes(range(8))),
    "tensor": b"\x08\x04" + field(2, field(2, b"\x08\x02")) + field(4, b"ab"),
    "image": PNG,
    "video": [PNG, PNG],
    "nested/ragged_flat_values": [1, 2, 3],
    "nested/ragged_row_lengths_0": [1, 2],
    "any/value": bytes(6),
    "any/shape": [2, 3],
}
SPECS = {
    "label": ss.Fixed(dtype="int32", default=0),
    "ids": ss.Padded(4, (2,), fill=1, overflow="cut"),
    "box": ss.Fixed((4,), scale=2.0, mean=[0, 0, 1, 1], std=3),
    "text": ss.Text(),
    "raw": ss.Raw("uint16", (2, -1), (1, 0), default=bytes(8)),
    "zipped": ss.Raw("uint8", compression="zlib"),
    "tensor": ss.Tensor((2,), stored_dtype="uint8"),
    "image": ss.Image((1, 1), 1),
    "nested": ss.VarLen(key="nested/ragged_flat_values", row_lengths="nested/ragged_row_lengths_0"),
    "any": ss.Raw("uint8", ("any/shape",), key="any/value"),
}
WORDS = [
    *RECORD,
    *("Fixed", "VarLen", "Padded", "Raw", "Image", "Video", "Audio", "Tensor", "Boxes", "Record"),
    *("uint8", "uint64", "float16", "bool", "string", "bfloat16", "complex64", "O", "i4,i4", "(2,"),
    *("zlib", "bytes", "none", "shape", "dtype", "default", "key", "length", "optional", "fill"),
    *("sequence", "tensor", "image", "video", "audio", "text", "classLabel", "featuresDict"),
    *({"base64": "AA=="}, {"int": "9" * 30}, {"float": "NaN"}),
]


def tensor(dtype, *sizes, **more):
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": list(map(str, sizes))}, **more}}


def sequence(feature):
    return {"sequence": {"feature": feature, "length": "-1"}}


def older(kind, **content):
    return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}


NEWER = {
    "label": {"classLabel": {"numClasses": "2"}},
    "ids": sequence(tensor("int32", 2)),
    "box": {"boundingBox": {}},
    "text": {"text": {}},
    "raw": tensor("uint16", 2, 2, encoding="bytes", optional=True),
    "zipped": tensor("uint8", 8, encoding="zlib"),
    "image": {"image": {"shape": {"dimensions": ["1", "1", "1"]}, "dtype": "uint8"}},
    "video": {"video": {"shape": {"dimensions": ["-1", "1", "1", "1"]}}},
    "nested": sequence(sequence(tensor("int64"))),
    "any": tensor("uint8", -1, -1, encoding="bytes"),
}
OLDER = {
    "label": older("ClassLabel", num_classes=2),
    "ids": older("Sequence", feature=older("Tensor", shape=[2], dtype="int32"), length=None),
    "image": older("Image", shape=[None, None, 1], dtype="uint8"),
    "text": {"type": "Text", "content": "{}", "proto_cls": "TextFeature"},
}
DOCUMENTS = [
    ("features.json", {"featuresDict": {"features": NEWER}}),
    ("features.json", older("FeaturesDict", **OLDER)),
    (sidecar.NAME, json.loads(sidecar.serialize(SPECS, {"label": ["no", "yes"]}))),
]


def case(pick, folder):
    name, document = pick.choice([*DOCUMENTS, DOCUMENTS[-1]])
    harms = pick.choice([0, 1, 1, 1, 1, 2, 4])
    for _ in range(harms):
        document = mutate_json(pick, document, WORDS)
    text, labels = json.dumps(document).encode(), b"no\nyes\n"
    if harms and pick.random() < 0.1:
        text, labels = mutate_bytes(pick, text), mutate_bytes(pick, labels)
    shutil.rmtree(beside := folder / "sidecars", ignore_errors=True)
    write_file(beside / name, text)
    write_file(beside / "label.labels.txt", labels)

    plain = snapshot_without_sidecars(folder)
    schema, specs, warnings = refine([beside / "data.tfrecord"], plain.schema)
    assert harms or (not warnings and schema["label"].class_names == ["no", "yes"]), warnings
    for spec in specs.values():  # As a client would get it.
        sent = json.dumps(spec_to_json(spec), allow_nan=False)
        assert json.dumps(spec_to_json(spec_from_json(json.loads(sent)))) == sent
    try:
        job = Job(replace(plain, schema=schema, preset=specs), Plan(view={"dataset": "data"}))
        batch = job.builder().build(job.build(next(job.steps())).to_frame())
    except ss.ShardserveError:
        assert harms and specs, text
        return "batch refused"
    assert harms or batch["ids"][0][:2].tolist() == [[1, 2], [3, 4]]
    return "used" if specs else "set aside"


@cache
def snapshot_without_sidecars(folder):
    return open_snapshot(write_shard(folder / "plain" / "data.tfrecord", [RECORD] * 2))
