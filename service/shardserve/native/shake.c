/* SHAKE-128: the Keccak permutation, and the sponge around it. */
#include "shake.h"

/* Unrolled, every index is a constant and the lanes can live in registers. */
#define EACH(i, count) _Pragma("GCC unroll 25") for (int i = 0; i < count; i++)

static const uint64_t round_constants[24] = {
    0x0000000000000001, 0x0000000000008082, 0x800000000000808a, 0x8000000080008000,
    0x000000000000808b, 0x0000000080000001, 0x8000000080008081, 0x8000000000008009,
    0x000000000000008a, 0x0000000000000088, 0x0000000080008009, 0x000000008000000a,
    0x000000008000808b, 0x800000000000008b, 0x8000000000008089, 0x8000000000008003,
    0x8000000000008002, 0x8000000000000080, 0x000000000000800a, 0x800000008000000a,
    0x8000000080008081, 0x8000000000008080, 0x0000000080000001, 0x8000000080008008};

static const uint8_t rotations[25] = {0,  1,  62, 28, 27, 36, 44, 6,  55, 20, 3,  10, 43,
                                      25, 39, 41, 45, 15, 21, 8,  18, 2,  61, 56, 14};

INLINE uint64_t rotate(uint64_t lane, unsigned bits) { return lane << bits | lane >> (-bits & 63); }

/* Lane (x, y) is number x + 5y. */
INLINE void run_round(const uint64_t *restrict in, uint64_t *restrict out, uint64_t constant) {
    uint64_t parity[5], theta[5], row[5];
    EACH(x, 5) parity[x] = in[x] ^ in[x + 5] ^ in[x + 10] ^ in[x + 15] ^ in[x + 20];
    EACH(x, 5) theta[x] = parity[(x + 4) % 5] ^ rotate(parity[(x + 1) % 5], 1);
    EACH(y, 5) {
        EACH(x, 5) {
            int column = (x + 3 * y) % 5, lane = column + 5 * x;
            row[x] = rotate(in[lane] ^ theta[column], rotations[lane]);
        }
        EACH(x, 5) out[x + 5 * y] = row[x] ^ (~row[(x + 1) % 5] & row[(x + 2) % 5]);
    }
    out[0] ^= constant;
}

static void permute_lanes(uint64_t lanes[25]) {
    uint64_t between[25];
    for (int round = 0; round < 24; round += 2) {
        run_round(lanes, between, round_constants[round]);
        run_round(between, lanes, round_constants[round + 1]);
    }
}

void shake_absorb(Shake *shake, const void *data, size_t size) {
    for (const uint8_t *at = data; size;) {
        uint8_t *restrict state = (uint8_t *)shake->lanes + shake->filled;
        size_t part = size < SHAKE_BLOCK - shake->filled ? size : SHAKE_BLOCK - shake->filled;
        for (size_t i = 0; i < part; i++) state[i] ^= at[i];
        at += part, size -= part;
        if ((shake->filled += part) == SHAKE_BLOCK) {
            permute_lanes(shake->lanes);
            shake->filled = 0;
        }
    }
}

void shake_digest(Shake *shake, void *digest, size_t size) {
    uint8_t *state = (uint8_t *)shake->lanes;
    state[shake->filled] ^= 0x1f;
    state[SHAKE_BLOCK - 1] ^= 0x80;
    permute_lanes(shake->lanes);
    memcpy(digest, state, size);
}
