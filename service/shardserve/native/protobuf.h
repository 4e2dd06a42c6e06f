/* The protobuf wire format. Each function advances its span, and returns false on bad input. */
#ifndef SHARDSERVE_PROTOBUF_H
#define SHARDSERVE_PROTOBUF_H

#include "base.h"

enum { VARINT, FIXED64, DELIMITED, GROUP_START, GROUP_END, FIXED32 };

#define TAG(number, type) ((uint32_t)(number) << 3 | (type))
#define MAX_GROUP_DEPTH 100

typedef struct {
    uint32_t tag;
    Span body; /* The value's bytes, without the length that may precede them. */
} Field;

INLINE bool read_varint(Span *from, uint64_t *out) {
    uint64_t value = 0;
    for (int shift = 0; shift < 70 && from->at < from->end; shift += 7) {
        uint8_t byte = *from->at++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) {
            *out = value;
            return true;
        }
    }
    return false;
}

/* Tags and lengths take five bytes at most. */
INLINE bool read_short_varint(Span *from, uint64_t *out) {
    const uint8_t *start = from->at;
    return read_varint(from, out) && from->at - start <= 5 && *out <= UINT32_MAX;
}

/* A group's end is returned like any other field, for the enclosing call to match. */
static bool read_any_field(Span *from, Field *field, int depth) {
    uint64_t tag, size = 0;
    if (!read_short_varint(from, &tag) || tag < 8) return false;
    field->tag = (uint32_t)tag;
    field->body.at = from->at;
    switch (tag & 7) {
    case VARINT:
        if (!read_varint(from, &size)) return false;
        field->body.end = from->at;
        return true;
    case DELIMITED:
        if (!read_short_varint(from, &size)) return false;
        break;
    case FIXED64: size = 8; break;
    case FIXED32: size = 4; break;
    case GROUP_START:
        for (Field inner = {0}; inner.tag != tag + 1;) {
            if (depth == MAX_GROUP_DEPTH || !read_any_field(from, &inner, depth + 1)) return false;
            if ((inner.tag & 7) == GROUP_END && inner.tag != tag + 1) return false;
        }
        break;
    case GROUP_END:
        if (!depth) return false;
        break;
    default: return false;
    }
    if (size > span_size(*from)) return false;
    field->body = (Span){from->at, from->at + size};
    from->at += size;
    return true;
}

/* Nearly every field of an Example is delimited, has a small number and is under 16 KiB. */
INLINE bool read_field(Span *from, Field *field) {
    const uint8_t *at = from->at;
    uint32_t tag = at[0];
    size_t size = at[1], header = 2;
    if (size >= 0x80) {
        size = (size & 0x7f) | (size_t)at[2] << 7;
        header = 3;
    }
    if (LIKELY((tag & 0x87) == DELIMITED && tag >= 8 && size < 1 << 14 &&
               header + size <= span_size(*from))) {
        *field = (Field){tag, {at + header, at + header + size}};
        from->at = field->body.end;
        return true;
    }
    /* Copies, so that the caller's own can stay in registers. */
    Span rest = *from;
    Field other = {0};
    bool valid = read_any_field(&rest, &other, 0);
    *from = rest;
    *field = other;
    return valid;
}

#endif
