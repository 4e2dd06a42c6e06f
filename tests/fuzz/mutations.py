"""Small harms to bytes, to protobuf messages and to JSON."""

import copy

from support import varint

EDGES = [0, 1, 2, 127, 128, 255, 2**14, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
ODD_JSON = [
    *(None, True, False, -1, -2, 0.5, 1e308, float("inf"), float("nan"), 10**30, *EDGES),
    *("", "x", "-1", "a/b", "../x", "\0", "\ud800", "x" * 300, "9" * 5000),
    *([], {}, [[]], [None], [-1], [-1, -1], [0], [2**40, 2**40], [1] * 70, ["x"], {"x": {}}),
]


def mutate_bytes(pick, data):
    data = bytearray(data)
    for _ in range(pick.choice([1, 1, 1, 2, 3, 8])):
        at, size = pick.randint(0, len(data)), pick.choice([1, 1, 2, 4, 8, 40])
        source = pick.randint(0, len(data))
        match pick.randrange(8):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << pick.randrange(8)
            case 2:
                data[at : at + size] = bytes([pick.choice([0, 0x7F, 0x80, 0xFF])]) * size
            case 3:
                del data[at : at + size]
            case 4:
                data[at:at] = data[source : source + size]
            case 5:
                data[at : at + 1] = varint(pick.choice(EDGES))
            case 6:
                del data[at:]
            case _:
                data[at : at + pick.choice([0, size])] = pick.randbytes(size)
    return bytes(data)


def mutate_message(pick, message):
    """Harm one field, at any depth, and keep the lengths around it true."""
    fields = list(_delimited_fields(message))
    if not fields or pick.random() < 0.15:
        return mutate_bytes(pick, message)
    start, tag_end, body, end = pick.choice(fields)
    whole = message[start:end]
    match pick.randrange(12):
        case 0:
            whole *= pick.choice([0, 2])
        case 1:
            whole = varint(pick.randrange(160)) + message[tag_end:end]
        case 2:
            depth = pick.choice([1, 2, 98, 99, 100, 101])
            whole += b"\x7b" * depth + b"\x7c" * depth
        case _:
            inner = mutate_message(pick, message[body:end])
            whole = message[start:tag_end] + varint(len(inner)) + inner
    return message[:start] + whole + message[end:]


def _delimited_fields(message):
    """Where each one's tag starts and ends, and its body does, as far as the message is sound."""
    at = 0
    while at < len(message):
        tag, tag_end = _read_varint(message, at)
        size, body = _read_varint(message, tag_end)
        end = {0: body, 1: tag_end + 8, 2: body + size, 5: tag_end + 4}.get(tag & 7)
        if end is None or end > len(message):
            return
        if tag & 7 == 2:
            yield at, tag_end, body, end
        at = end


def _read_varint(data, at):
    number = 0
    for size, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * size
        if byte < 128:
            return number, at + size + 1
    return 0, len(data) + 1


def mutate_json(pick, document, words=()):
    """Change, drop, rename or graft one value. `words` mean something to the reader."""
    holder = [copy.deepcopy(document)]
    places = list(_places(holder))
    (parent, key), (donor, donated) = pick.choice(places), pick.choice(places)
    match pick.randrange(8):
        case 0 if parent is not holder:
            del parent[key]
        case 1:
            parent[key] = copy.deepcopy(donor[donated])
        case 2 if isinstance(parent, dict):
            name = pick.choice([*(w for w in (*words, *ODD_JSON) if isinstance(w, str))])
            parent[name] = parent.pop(key) if pick.random() < 0.5 else pick.choice(ODD_JSON)
        case 3 if isinstance(parent[key], int):
            parent[key] += pick.choice([-8, -1, 1, 8])
        case 4 | 5 if words:
            parent[key] = pick.choice(words)
        case _:
            parent[key] = pick.choice(ODD_JSON)
    return holder[0]


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])
