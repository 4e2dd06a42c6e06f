/* Huffman decoding of a JPEG's blocks (ITU-T T.81, annex F), which is most of its cost.
 *
 * Each look-up must wait for the one before, so the way to go faster is to make fewer: a Step
 * takes two coefficients at once where the first, and the code and sign of the second, fit in
 * STEP_BITS. The second's other bits need not fit, since adding a constant to all the bits taken
 * gives its value. Stuffed bytes are removed beforehand, so refilling needs no branch. */
#ifndef SHARDSERVE_JPEG_ENTROPY_H
#define SHARDSERVE_JPEG_ENTROPY_H

#include "base.h"

#define CODE_BITS 10
#define STEP_BITS 11
#define MAX_STEP_LENGTH 22 /* Two steps and the next one's index come from one refill. */

/* Readable bytes that must follow the data: more than one MCU can take. */
#define ENTROPY_SLACK 2048

/* A block's rows are this many coefficients apart. Those past its end go to a ninth row. */
#define BLOCK_STRIDE 16

/* Added to a block's last position. Positions from 64 to 127 are then those of bad runs. */
#define END_OF_BLOCK 128

typedef struct {
    uint8_t first_skip, second_skip;
    uint16_t unread; /* 64, less the bits that it takes. */
    int16_t first;
    uint16_t second_bias;
} Step;

typedef struct {
    uint8_t source[16 + 256];       /* What it was built from. */
    uint16_t quick[1 << CODE_BITS]; /* A code's length << 8 | its symbol; or 0, if it is longer. */
    uint32_t ends[17];              /* By length: the first 16 bits that lie past its codes. */
    int32_t offsets[17];            /* By length: from a code to its symbol in `source`. */
    bool is_built;
} Codes;

typedef struct {
    Codes dc, ac;
    Step steps[1 << STEP_BITS];
    uint8_t lengths[1 << STEP_BITS]; /* Apart, since each step waits for the last one's. */
} Huffman;

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* The first is the highest. */
    unsigned count;
} Bits;

/* From a position in zigzag order to its place in a block. */
extern uint8_t zigzag[END_OF_BLOCK + 64];
void zigzag_build(void);

/* Does nothing if it already has these tables, as it will for most files of a dataset. */
bool huffman_build(Huffman *huffman, const uint8_t *dc_table, const uint8_t *ac_table);

/* Copy coded bytes up to `marker`, without their stuffing, and move `scan` past it. Returns the
 * end of the copy, or NULL if another marker or none comes first. */
uint8_t *unstuff(Span *scan, int marker, uint8_t *out);

/* Leaves at least 56 bits. */
INLINE void bits_refill(Bits *in) {
    in->bits |= __builtin_bswap64(load64(in->next)) >> in->count;
    in->next += (in->count ^ 63) >> 3;
    in->count |= 56;
}

INLINE void bits_drop(Bits *in, unsigned count) {
    in->bits <<= count;
    in->count -= count;
}

/* Negative once more have been taken than there were. */
INLINE ptrdiff_t bits_left(const Bits *in, const uint8_t *end) {
    return (end - in->next) * 8 + in->count;
}

/* The number that `size` bits stand for: negative if the first is 0. */
INLINE int extend(unsigned bits, unsigned size) {
    int mask = (1 << size) - 1;
    return (int)bits - (mask & ((mask / 2 - (int)bits) >> 31 ^ -1));
}

/* One symbol, and the value that follows it. Returns -1 if no code matches. */
INLINE int read_symbol(Bits *in, const Codes *codes, int *value) {
    unsigned found = codes->quick[in->bits >> (64 - CODE_BITS)];
    unsigned length = found >> 8, symbol = found & 255;
    if (UNLIKELY(!found)) {
        for (length = CODE_BITS + 1; in->bits >> 48 >= codes->ends[length];)
            if (++length > 16) return -1;
        symbol = codes->source[(int32_t)(in->bits >> (64 - length)) + codes->offsets[length]];
    }
    unsigned size = symbol & 15;
    *value = extend((unsigned)(in->bits << length >> 1 >> (63 - size)), size);
    bits_drop(in, length + size);
    return (int)symbol;
}

/* How far an AC symbol moves the position. */
INLINE unsigned skip_of(unsigned symbol) {
    return symbol & 15 || symbol == 0xf0 ? (symbol >> 4) + 1 : END_OF_BLOCK;
}

/* Declines if the first coefficient may be the block's last, or the step is for a long code. */
INLINE bool take_step(Bits *in, const Huffman *huffman, size_t index, size_t *position,
                      int16_t *block) {
    unsigned length = huffman->lengths[index];
    const Step *step = &huffman->steps[index];
    size_t first = *position + step->first_skip;
    if (UNLIKELY(first >= 63)) return false;
    uint16_t second = (uint16_t)((in->bits >> step->unread) + step->second_bias);
    bits_drop(in, length);
    *position = first + step->second_skip;
    if (block) {
        block[zigzag[first]] = step->first;
        block[zigzag[*position]] = (int16_t)second;
    }
    return true;
}

/* Into a block of zeros, or with NULL, nowhere. `dc` is that of the component's previous block, and
 * is updated. */
INLINE bool read_block(Bits *in, const Huffman *huffman, uint16_t *dc, int16_t *block) {
    int value;
    bits_refill(in);
    if (UNLIKELY(read_symbol(in, &huffman->dc, &value) < 0)) return false;
    *dc += (uint16_t)value;
    if (block) block[0] = (int16_t)*dc;
    size_t position = 0;
    do {
        size_t index = in->bits >> (64 - STEP_BITS);
        bits_refill(in);
        if (take_step(in, huffman, index, &position, block)) {
            if (position >= 63) break;
            if (take_step(in, huffman, in->bits >> (64 - STEP_BITS), &position, block)) continue;
            bits_refill(in);
        }
        int symbol = read_symbol(in, &huffman->ac, &value);
        if (UNLIKELY(symbol < 0)) return false;
        position += skip_of((unsigned)symbol);
        if (block) block[zigzag[position]] = (int16_t)value;
    } while (position < 63);
    return !(position & 64);
}

#endif
