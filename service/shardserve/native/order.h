/* The shuffle. pipeline/order.py is the readable twin, and explains it. */
#ifndef SHARDSERVE_ORDER_H
#define SHARDSERVE_ORDER_H

#include "base.h"

#define ORDER_ROUNDS 10

INLINE uint64_t order_mix(uint64_t word) {
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9u;
    word = (word ^ word >> 27) * 0x94d049bb133111ebu;
    return word ^ word >> 31;
}

/* Replace each position, which is below `size`, by its record number. */
static inline void order_permute(uint64_t *positions, size_t count, uint64_t size, int bits,
                                 const uint64_t keys[ORDER_ROUNDS]) {
    enum { LANES = 64 }; /* One position's rounds depend on each other; many overlap. */
    int low_bits = bits / 2;
    uint64_t low_mask = ((uint64_t)1 << low_bits) - 1;
    uint64_t high_mask = ((uint64_t)1 << (bits - low_bits)) - 1;
    uint64_t *lanes[LANES], low[LANES], high[LANES];
    for (size_t next = 0, busy = 0; busy || next < count;) {
        while (busy < LANES && next < count) lanes[busy++] = &positions[next++];
        for (size_t i = 0; i < busy; i++) {
            low[i] = *lanes[i] & low_mask;
            high[i] = *lanes[i] >> low_bits;
        }
        for (int round = 0; round < ORDER_ROUNDS; round += 2) {
            for (size_t i = 0; i < busy; i++)
                high[i] = (high[i] + order_mix(low[i] + keys[round])) & high_mask;
            for (size_t i = 0; i < busy; i++)
                low[i] = (low[i] + order_mix(high[i] + keys[round + 1])) & low_mask;
        }
        size_t outside = 0;
        for (size_t i = 0; i < busy; i++) {
            uint64_t value = *lanes[i] = high[i] << low_bits | low[i];
            lanes[outside] = lanes[i];
            outside += value >= size;
        }
        busy = outside;
    }
}

#endif
