#ifndef SHARDSERVE_CHECKSUM_H
#define SHARDSERVE_CHECKSUM_H

#include "base.h"

/* Choose an implementation and return its name. Call it before any other thread needs one. */
const char *checksum_select(bool portable);

/* TFRecord's masked CRC32C. Reads exactly `size` bytes. */
uint32_t checksum_masked(const uint8_t *data, size_t size);

#endif
