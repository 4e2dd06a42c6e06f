/* Walking an Example or SequenceExample. formats/example.py is the readable twin of this file. */
#ifndef SHARDSERVE_EXAMPLE_H
#define SHARDSERVE_EXAMPLE_H

#include "integers.h"
#include "protobuf.h"

/* The field numbers of Feature's three lists. */
enum { KIND_NONE, KIND_BYTES, KIND_FLOAT, KIND_INT64 };

/* One entry of the context's map, or of the feature lists' map. */
typedef struct {
    Span key, value;
    Span rest; /* Where to look for further parts of the value; nearly always empty. */
    bool is_list, has_value;
} Entry;

typedef struct {
    bool has_lists, has_unknown;
} Outline;

/* What one Feature holds. */
typedef struct {
    int kind;
    int64_t count;
    uint64_t least_size, greatest_size;
} Tally;

#define NEW_TALLY ((Tally){KIND_NONE, 0, UINT64_MAX, 0})

/* Where values of the wanted kind go. `sizes` takes an int64 for each bytes value. */
typedef struct {
    int kind;
    Buffer values, sizes;
} Sink;

INLINE bool read_entry(Span body, Entry *entry) {
    Span none = {body.end, body.end};
    entry->key = entry->value = entry->rest = none;
    entry->has_value = false;
    for (Field field; body.at < body.end;) {
        if (!read_field(&body, &field)) return false;
        if (field.tag == TAG(1, DELIMITED)) {
            entry->key = field.body;
        } else if (field.tag == TAG(2, DELIMITED) && !entry->has_value) {
            entry->value = field.body;
            entry->rest = body;
            entry->has_value = true;
        }
    }
    return true;
}

/* A short entry as every writer lays it out: its key, then its value, and nothing else. */
INLINE bool read_plain_entry(Span *map, Entry *entry) {
    const uint8_t *at = map->at;
    size_t size = at[1], key_size = at[3];
    if ((load32(at) & 0x80ff80ff) != 0x000a000a || key_size + 4 > size || size + 2 > span_size(*map))
        return false;
    const uint8_t *value = at + 4 + key_size, *end = at + 2 + size;
    if (value[0] != TAG(2, DELIMITED) || value[1] != size - key_size - 4) return false;
    entry->key = (Span){at + 4, value};
    entry->value = (Span){value + 2, end};
    entry->rest = (Span){end, end};
    entry->has_value = true;
    map->at = end;
    return true;
}

/* Protobuf merges a message that is given twice. Step `value` to its next part, if any. */
INLINE bool next_part(Entry *entry) {
    for (Field field; entry->rest.at < entry->rest.end && read_field(&entry->rest, &field);) {
        if (field.tag == TAG(2, DELIMITED)) {
            entry->value = field.body;
            return true;
        }
    }
    return false;
}

/* Call `visit` on each entry, in stored order. It returns false when out of memory. */
INLINE Status walk_example(Span record, Outline *outline, bool (*visit)(void *, const Entry *),
                           void *context) {
    *outline = (Outline){0};
    for (Field map, item; record.at < record.end;) {
        if (!read_field(&record, &map)) return MALFORMED;
        Entry entry = {.is_list = map.tag == TAG(2, DELIMITED)};
        if (!entry.is_list && map.tag != TAG(1, DELIMITED)) {
            outline->has_unknown = true;
            continue;
        }
        outline->has_lists |= entry.is_list;
        while (map.body.at < map.body.end) {
            if (!read_plain_entry(&map.body, &entry)) {
                if (!read_field(&map.body, &item)) return MALFORMED;
                if (item.tag != TAG(1, DELIMITED)) {
                    outline->has_unknown = true;
                    continue;
                }
                if (!read_entry(item.body, &entry)) return MALFORMED;
            }
            if (!visit(context, &entry)) return NO_MEMORY;
        }
    }
    return OK;
}

INLINE bool append_span(Buffer *buffer, Span span) {
    size_t size = span_size(span);
    if (!buffer_reserve(buffer, size)) return false;
    /* A copy of constant size needs no call, and both sides have slack for it. */
    if (size <= 16) memcpy(buffer->data + buffer->size, span.at, 16);
    else memcpy(buffer->data + buffer->size, span.at, size);
    buffer->size += size;
    return true;
}

INLINE Status take_bytes(Span value, Tally *tally, Sink *sink) {
    uint64_t size = span_size(value);
    tally->count++;
    if (size < tally->least_size) tally->least_size = size;
    if (size > tally->greatest_size) tally->greatest_size = size;
    if (sink && !(append_span(&sink->values, value) && buffer_append(&sink->sizes, &size, 8)))
        return NO_MEMORY;
    return OK;
}

INLINE Status take_floats(Span packed, Tally *tally, Sink *sink) {
    if (span_size(packed) % 4) return MALFORMED;
    tally->count += (int64_t)(span_size(packed) / 4);
    return !sink || append_span(&sink->values, packed) ? OK : NO_MEMORY;
}

INLINE Status take_integers(Span packed, Tally *tally, Sink *sink) {
    size_t size = span_size(packed);
    if (sink && !buffer_reserve(&sink->values, 8 * size)) return NO_MEMORY;
    uint64_t *out = sink ? (uint64_t *)(sink->values.data + sink->values.size) : NULL;
    int64_t count = 1;
    uint64_t word = load64(packed.at), ends = ~word & 0x8080808080808080u;
    if (ends && (size_t)__builtin_ctzll(ends) + 1 == 8 * size) {
        /* A lone number, the commonest feature of all: close the gaps without a loop. */
        word &= (ends ^ (ends - 1)) & 0x7f7f7f7f7f7f7f7fu;
        word = (word & 0x007f007f007f007fu) | (word & 0x7f007f007f007f00u) >> 1;
        word = (word & 0x00003fff00003fffu) | (word & 0x3fff00003fff0000u) >> 2;
        if (sink) *out = (word & 0x000000000fffffffu) | (word & 0x0fffffff00000000u) >> 4;
    } else {
        count = sink ? integers_decode(packed, out) : integers_count(packed);
        if (count < 0) return MALFORMED;
    }
    if (sink) sink->values.size += 8 * (size_t)count;
    tally->count += count;
    return OK;
}

INLINE Status take(int kind, Span item, Tally *tally, Sink *sink) {
    if (kind == KIND_BYTES) return take_bytes(item, tally, sink);
    return kind == KIND_INT64 ? take_integers(item, tally, sink) : take_floats(item, tally, sink);
}

/* Whether a Feature is short, of that kind, and one bytes value or packed run from its fifth
 * byte on. Tables are made of little else. */
INLINE bool is_plain_feature(Span feature, int kind) {
    size_t size = span_size(feature);
    uint32_t opening = TAG(kind, DELIMITED) | (uint32_t)(size - 2) << 8 |
                       TAG(1, DELIMITED) << 16 | (uint32_t)(size - 4) << 24;
    return size - 4 < 126 && load32(feature.at) == opening;
}

/* Add one Feature to `tally`, and its values to `sink` if they are of the sink's kind.
 * The first kind wins, as in TensorFlow; its lists are joined, as in protobuf. */
INLINE Status read_feature(Span feature, Tally *tally, Sink *sink) {
    for (Field list, item; feature.at < feature.end;) {
        if (!read_field(&feature, &list)) return MALFORMED;
        uint32_t kind = list.tag >> 3;
        if ((list.tag & 7) != DELIMITED || kind > KIND_INT64) continue;
        if (tally->kind == KIND_NONE) tally->kind = (int)kind;
        if (tally->kind != (int)kind) continue;
        Sink *into = sink && sink->kind == (int)kind ? sink : NULL;
        while (list.body.at < list.body.end) {
            if (!read_field(&list.body, &item)) return MALFORMED;
            bool is_value = item.tag == TAG(1, DELIMITED) ||
                            (kind == KIND_INT64 && item.tag == TAG(1, VARINT)) ||
                            (kind == KIND_FLOAT && item.tag == TAG(1, FIXED32));
            Status status = is_value ? take((int)kind, item.body, tally, into) : OK;
            if (status != OK) return status;
        }
    }
    return OK;
}

/* The Feature of a context entry. */
INLINE Status read_context(Entry entry, Tally *tally, Sink *sink) {
    int kind = sink ? sink->kind : entry.value.at[0] >> 3;
    if (LIKELY(entry.rest.at == entry.rest.end && kind != KIND_NONE && kind <= KIND_INT64 &&
               is_plain_feature(entry.value, kind))) {
        tally->kind = kind;
        return take(kind, (Span){entry.value.at + 4, entry.value.end}, tally, sink);
    }
    Status status;
    do status = read_feature(entry.value, tally, sink);
    while (status == OK && next_part(&entry));
    return status;
}

/* Find a feature list's next step. At the end, or on bad input, return false and say which. */
INLINE bool next_step(Entry *entry, Span *step, Status *status) {
    do {
        for (Field field; entry->value.at < entry->value.end;) {
            if (!read_field(&entry->value, &field)) {
                *status = MALFORMED;
                return false;
            }
            if (field.tag == TAG(1, DELIMITED)) {
                *step = field.body;
                return true;
            }
        }
    } while (next_part(entry));
    return false;
}

#endif
