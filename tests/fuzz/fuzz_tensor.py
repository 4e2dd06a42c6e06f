"""TensorProto: whatever is decoded must be what `tf.io.parse_tensor` gives."""

import math
import struct

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.tensor_pb2 import TensorProto

from shardserve.formats import tensor
from shardserve_client.specs.decoded import BadValueError
from support import field, varint

from .mutations import EDGES, mutate_message

USES_C = False
SHORT = 3000
OUTCOMES = ["equal", "refused by both", "beyond a limit"]

# For each of TensorFlow's types: the bytes of a value, and the field that lists values.
TYPES = {
    1: (4, 5), 2: (8, 6), 3: (4, 7), 4: (1, 7), 5: (2, 7), 6: (1, 7), 7: (0, 8), 8: (8, 9),
    9: (8, 10), 10: (1, 11), 14: (2, 13), 17: (2, 7), 18: (16, 12), 19: (2, 13), 22: (4, 16),
    23: (8, 17),
}  # fmt: skip
FLOAT_LISTS = {5: "<f", 6: "<d", 9: "<f", 12: "<d"}
LIMITS = ("a tensor may have", "of a known type", "packed form", "should hold 0 bytes")

tensor.MAX_TENSOR_BYTES = 1 << 20  # Larger ones would only spend the time on copying.


def case(pick, folder):
    data = draw_tensor(pick)
    for _ in range(pick.choice([0, 1, 1, 2])):
        data = mutate_message(pick, data)
    try:
        ours = tensor.decode_tensor(memoryview(data))
    except BadValueError as error:
        if any(limit in str(error) for limit in LIMITS):
            return "beyond a limit"
        assert parsed_by_tensorflow(data) is None, (data.hex(), error)
        return "refused by both"
    if (theirs := parsed_by_tensorflow(data)) is None:
        # It refuses a bool that is neither 0 nor 1, and garbage in fields that we have no use for.
        assert ours.dtype == bool or declared_type(data) is None, data.hex()
        return "refused by TensorFlow alone"
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), data.hex()
    if ours.dtype == bool:  # TensorFlow keeps whatever byte was stored.
        theirs = theirs.view(np.uint8) != 0
    assert np.array_equal(ours, theirs, equal_nan=ours.dtype.kind in "fc"), (data.hex(), ours)
    return "equal"


def draw_tensor(pick):
    number, (size, list_field) = pick.choice(list(TYPES.items()))
    shape = pick.choices([0, 1, 1, 2, 3, 5], k=pick.randint(0, 3))
    count = math.prod(shape)
    if pick.random() < 0.05:
        shape.append(pick.choice(EDGES))
    dimensions = b"".join(field(2, b"\x08" + varint(length)) for length in shape)
    parts = [b"\x08" + varint(number), field(2, dimensions)]
    if size and pick.random() < 0.4:
        parts.append(field(4, pick.randbytes(size * count)))
    else:
        count = pick.choice([count, 2 * count, 0, 1, 3])
        parts.append(draw_list(pick, list_field, count))
    return b"".join(pick.sample(parts, len(parts)))


def draw_list(pick, number, count):
    if number == 8:
        return b"".join(field(8, pick.randbytes(pick.randrange(4))) for _ in range(count))
    if code := FLOAT_LISTS.get(number):
        return field(number, pick.randbytes(struct.calcsize(code) * count))
    numbers = (pick.choice([*EDGES, -1, pick.getrandbits(16)]) for _ in range(count))
    return field(number, b"".join(map(varint, numbers)))


def declared_type(data):
    try:
        return TensorProto.FromString(data).dtype
    except DecodeError:
        return None


def parsed_by_tensorflow(data):
    if (number := declared_type(data)) not in TYPES:
        return None
    try:
        parsed = tf.io.parse_tensor(data, number)
    except tf.errors.InvalidArgumentError:
        return None
    if parsed.dtype == tf.bfloat16:
        parsed = tf.cast(parsed, tf.float32)
    return np.asarray(parsed.numpy(), parsed.dtype.as_numpy_dtype)
