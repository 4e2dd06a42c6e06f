#include "frame.h"

#include "checksum.h"

#define ALIGNMENT 64
#define COPIED_BYTES (16 << 10)
#define ENTRY_BYTES 160 /* The most that a tensor's entry takes, apart from its name. */

static size_t item_size(char code) {
    return code == 'q' ? 8 : strchr("Iif", code) ? 4 : strchr("Hh", code) ? 2 : 1;
}

static const char *type_name(char code) {
    static const char codes[] = "?BbHhIiqf";
    static const char *names[] = {"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "I64", "F32"};
    return names[strchr(codes, code) - codes];
}

/* The `put` functions write into room that has been reserved. */

static void put(Buffer *out, const void *data, size_t size) {
    memcpy(out->data + out->size, data, size);
    out->size += size;
}

INLINE void put_text(Buffer *out, const char *text) { put(out, text, strlen(text)); }

static void put_number(Buffer *out, const char *before, size_t number) {
    char digits[20], *first = digits + sizeof digits;
    do *--first = (char)('0' + number % 10);
    while (number /= 10);
    put_text(out, before);
    put(out, first, (size_t)(digits + sizeof digits - first));
}

static void put_entry(Buffer *out, const Tensor *tensor, size_t offset) {
    size_t size = tensor->data->size;
    put_text(out, ",\"");
    put(out, tensor->name.at, span_size(tensor->name));
    put_text(out, "\":{\"dtype\":\"");
    put_text(out, type_name(tensor->code));
    put_number(out, "\",\"shape\":[", size / (tensor->row_size ?: item_size(tensor->code)));
    if (tensor->row_size) put_number(out, ", ", tensor->row_size);
    put_number(out, "],\"data_offsets\":[", offset);
    put_number(out, ",", offset + size);
    put_text(out, "]}");
}

static bool add_piece(Pieces *pieces, Buffer *piece) {
    if (piece->size && piece->size < piece->capacity / 2) { /* Narrowed integers leave room. */
        Buffer copy = {0};
        if (!buffer_append(&copy, piece->data, piece->size)) return false;
        buffer_free(piece);
        *piece = copy;
    }
    if (piece->size && !buffer_append(&pieces->finished, piece, sizeof *piece)) return false;
    if (piece->size) *piece = (Buffer){0};
    return true;
}

bool pieces_finish(Pieces *pieces) { return add_piece(pieces, &pieces->tail); }

/* Safetensors allows no gaps, so only putting wider types first keeps each tensor aligned. */
#define FOR_WIDEST_FIRST(tensor)                                            \
    for (size_t width = 8; width; width /= 2)                               \
        for (const Tensor *tensor = tensors; tensor < tensors + count; tensor++) \
            if (item_size(tensor->code) == width)

bool frame_encode(Pieces *pieces, Span metadata, const Tensor *tensors, size_t count) {
    Buffer *out = &pieces->tail;
    size_t room = HEADER_SIZE + span_size(metadata) + 2 * ALIGNMENT, data_size = 0;
    for (size_t i = 0; i < count; i++) room += span_size(tensors[i].name) + ENTRY_BYTES;
    if (!buffer_reserve(out, room)) return false;

    size_t payload = out->size + HEADER_SIZE;
    out->size = payload + 8;
    put_text(out, "{\"__metadata__\":");
    put(out, metadata.at, span_size(metadata));
    FOR_WIDEST_FIRST(tensor) {
        put_entry(out, tensor, data_size);
        data_size += tensor->data->size;
    }
    put_text(out, "}");
    while ((out->size - payload) % ALIGNMENT) put_text(out, " ");

    uint64_t header_size = out->size - payload - 8, length = 8 + header_size + data_size;
    uint32_t crc = checksum_masked((const uint8_t *)&length, 8);
    memcpy(out->data + payload - HEADER_SIZE, &length, 8);
    memcpy(out->data + payload - 4, &crc, 4);
    memcpy(out->data + payload, &header_size, 8);

    crc = checksum_extend(0, out->data + payload, out->size - payload);
    FOR_WIDEST_FIRST(tensor) {
        Buffer *data = tensor->data;
        if (!data->size) continue;
        crc = checksum_extend(crc, data->data, data->size);
        if (data->size < COPIED_BYTES ? !buffer_append(out, data->data, data->size)
                                      : !pieces_finish(pieces) || !add_piece(pieces, data))
            return false;
    }
    crc = checksum_mask(crc);
    return buffer_append(out, &crc, 4);
}

void pieces_free(Pieces *pieces) {
    for (size_t at = 0; at < pieces->finished.size; at += sizeof(Buffer))
        buffer_free((Buffer *)(pieces->finished.data + at));
    buffer_free(&pieces->finished);
    buffer_free(&pieces->tail);
}
