/* What Huffman decoding needs beforehand: its tables, and data without stuffing. */
#include "jpeg_entropy.h"

#define MAX_DC_SIZE 11

uint8_t zigzag[END_OF_BLOCK + 64];

void zigzag_build(void) {
    memset(zigzag, 8 * BLOCK_STRIDE, sizeof zigzag);
    for (int diagonal = 0, position = 0; diagonal < 15; diagonal++)
        for (int along = 0; along <= diagonal; along++) {
            int row = diagonal % 2 ? along : diagonal - along, column = diagonal - row;
            if (row < 8 && column < 8) zigzag[position++] = (uint8_t)(row * BLOCK_STRIDE + column);
        }
}

static size_t table_size(const uint8_t *table) {
    size_t size = 16;
    for (int i = 0; i < 16; i++) size += table[i];
    return size;
}

static bool is_built_from(const Codes *codes, const uint8_t *table) {
    return codes->is_built && !memcmp(codes->source, table, table_size(table));
}

static bool build_codes(Codes *codes, const uint8_t *table, unsigned greatest_symbol) {
    *codes = (Codes){0};
    memcpy(codes->source, table, table_size(table));
    uint32_t code = 0, at = 16;
    for (unsigned length = 1; length <= 16; length++, code <<= 1) {
        unsigned count = table[length - 1];
        if (code + count >= 1u << length) return false; /* No code may be all ones. */
        codes->offsets[length] = (int32_t)at - (int32_t)code;
        for (; count--; code++, at++) {
            if (table[at] > greatest_symbol) return false;
            if (length > CODE_BITS) continue;
            unsigned spare = CODE_BITS - length;
            for (unsigned i = code << spare; i < (code + 1) << spare; i++)
                codes->quick[i] = (uint16_t)(length << 8 | table[at]);
        }
        codes->ends[length] = code << (16 - length);
    }
    return codes->is_built = true;
}

/* A coefficient as far as an index shows it, taking the bits beyond to be zeros. */
typedef struct {
    unsigned end, skip;
    int value;
} Glimpse;

/* Fails unless the code, and the sign if there is one, lie within the index. */
INLINE bool glimpse(const Codes *codes, uint64_t index, unsigned start, Glimpse *seen) {
    unsigned found = codes->quick[index << start >> (64 - CODE_BITS)];
    unsigned size = found & 15, code_end = start + (found >> 8);
    *seen = (Glimpse){code_end + size, skip_of(found & 255),
                      extend((unsigned)(index << code_end >> 1 >> (63 - size)), size)};
    return found && code_end + (size > 0) <= STEP_BITS && seen->end <= MAX_STEP_LENGTH;
}

static Step build_step(const Codes *codes, uint64_t index) {
    Glimpse first, second;
    if (!glimpse(codes, index, 0, &first)) return (Step){.first_skip = 63};
    if (first.skip == END_OF_BLOCK) { /* The first slot rewrites the zero that comes next. */
        second = first;
        first.skip = 1;
    } else if (first.end >= STEP_BITS || !glimpse(codes, index, first.end, &second)) {
        second = first; /* The second slot overwrites the first. */
        second.skip = 0;
    }
    unsigned unread = 64 - second.end;
    return (Step){(uint8_t)first.skip, (uint8_t)second.skip, (uint16_t)unread,
                  (int16_t)first.value, (uint16_t)((uint64_t)second.value - (index >> unread))};
}

bool huffman_build(Huffman *huffman, const uint8_t *dc_table, const uint8_t *ac_table) {
    if (!is_built_from(&huffman->dc, dc_table) && !build_codes(&huffman->dc, dc_table, MAX_DC_SIZE))
        return false;
    if (is_built_from(&huffman->ac, ac_table)) return true;
    if (!build_codes(&huffman->ac, ac_table, 255)) return false;
    for (uint64_t index = 0; index < 1 << STEP_BITS; index++) {
        huffman->steps[index] = build_step(&huffman->ac, index << (64 - STEP_BITS));
        huffman->lengths[index] = (uint8_t)(64 - huffman->steps[index].unread);
    }
    return true;
}

uint8_t *unstuff(Span *scan, int marker, uint8_t *out) {
    for (;;) {
        const uint8_t *found = memchr(scan->at, 0xff, span_size(*scan));
        if (!found || found + 1 == scan->end) return NULL;
        size_t size = (size_t)(found - scan->at);
        memcpy(out, scan->at, size + 1);
        scan->at = found + 2;
        if (found[1]) return found[1] == marker ? out + size : NULL;
        out += size + 1;
    }
}
