"""The client's frames: each is refused, or holds what the safetensors library finds in it."""

import io
import json
import struct

import numpy as np
import safetensors.numpy

from shardserve_client.core import wire
from support import framed, header

from .mutations import EDGES, mutate_bytes, mutate_json

USES_C = False
SHORT = 5000
OUTCOMES = ["sound", "harmed in transit", "refused", "equal"]

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
WORDS = ["U8", "I64", "F32", "BF16", "dtype", "shape", "data_offsets", "__metadata__"]


def case(pick, folder):
    frame = draw_frame(pick)
    sent = b"".join(wire.encode_frame(frame))
    chance = pick.random()
    if chance < 0.05:
        found = read(pick, sent)
        assert (found.metadata, plain(found.tensors)) == (frame.metadata, plain(frame.tensors))
        return "sound"
    if chance < 0.2:
        lie = header(pick.choice(EDGES)) + sent[12:]
        received = pick.choice([lie, mutate_bytes(pick, sent), mutate_bytes(pick, sent)])
        assert (read(pick, received) is not None) == received.startswith(sent)
        return "harmed in transit"

    payload = mutate_payload(pick, sent[12:-4])
    if (found := read(pick, framed([payload]))) is None:
        return "refused"
    assert all(isinstance(value, str) for value in found.metadata.values()), payload
    try:
        expected = safetensors.numpy.load(payload)
    except safetensors.SafetensorError as error:
        # Python's JSON allows more, such as NaN and lone surrogates, which move no tensor.
        assert "JSON" in str(error), (error, payload)
        return "lenient JSON"
    assert plain(found.tensors) == plain(expected), payload
    return "equal"


def draw_frame(pick):
    tensors = {}
    for name in pick.sample(["a", "a:sizes", ":indices", "b/c", "%20"], pick.randint(0, 4)):
        shape = pick.choices([0, 1, 2, 3, 8], k=pick.randint(1, 3))
        numbers = np.arange(np.prod(shape)) + pick.randrange(100)
        tensors[name] = numbers.astype(pick.choice(DTYPES)).reshape(shape)
    return wire.Frame({"kind": "batch", "rows": str(pick.randrange(99)), "é": '"}'}, tensors)


def mutate_payload(pick, payload):
    end = 8 + struct.unpack_from("<Q", payload)[0]
    text, data = payload[8:end], payload[end:]
    match pick.randrange(10):
        case 0:
            return mutate_bytes(pick, payload)
        case 1:
            data = mutate_bytes(pick, data)
        case 2 | 3:
            text = mutate_bytes(pick, text)
        case 4 if pick.random() < 0.1:
            text = text.replace(pick.choice([b"[", b'"batch"']), b"[" * 5000, 1)
        case _:
            document = mutate_json(pick, json.loads(text), WORDS)
            text = json.dumps(document, separators=(",", ":")).encode()
    return struct.pack("<Q", len(text)) + text + data


def read(pick, data):
    stream, most = io.BytesIO(data), pick.choice([50, 1 << 20])
    try:
        return wire.read_frame(lambda memory: stream.readinto(memory[:most]))
    except wire.FrameError:
        return None


def plain(tensors):
    return {name: (t.dtype, t.shape, t.tobytes()) for name, t in tensors.items()}
