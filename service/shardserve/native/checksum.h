#ifndef SHARDSERVE_CHECKSUM_H
#define SHARDSERVE_CHECKSUM_H

#include "base.h"

/* Choose an implementation and return its name. Call it before any other thread needs one. */
const char *checksum_select(bool portable);

/* The CRC32C of the bytes that gave `crc`, or of none if it is 0, and then of these. */
uint32_t checksum_extend(uint32_t crc, const uint8_t *data, size_t size);

INLINE uint32_t checksum_mask(uint32_t crc) { return ((crc >> 15) | (crc << 17)) + 0xa282ead8u; }

/* TFRecord's masked CRC32C. Reads exactly `size` bytes. */
INLINE uint32_t checksum_masked(const uint8_t *data, size_t size) {
    return checksum_mask(checksum_extend(0, data, size));
}

#endif
