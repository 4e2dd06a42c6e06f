/* SHAKE-128 (FIPS 202), for outputs of at most one block. */
#ifndef SHARDSERVE_SHAKE_H
#define SHARDSERVE_SHAKE_H

#include "base.h"

#define SHAKE_BLOCK 168

/* It begins as zeros. */
typedef struct {
    uint64_t lanes[25];
    size_t filled;
} Shake;

void shake_absorb(Shake *shake, const void *data, size_t size);

/* Ends the message. `size` is at most SHAKE_BLOCK. */
void shake_digest(Shake *shake, void *digest, size_t size);

#endif
