/* The decode cache: images by key, in memory that any number of processes may share.
 * decode/cache.py provides the memory, and describes which images are kept. */
#ifndef SHARDSERVE_PIXEL_CACHE_H
#define SHARDSERVE_PIXEL_CACHE_H

#include "base.h"

/* The memory has this much beyond the budget. It begins as 4,096 random bytes, and then zeros. */
#define CACHE_TABLE_BYTES (128 << 10)

typedef struct CacheTables CacheTables;

/* One workload's view of the memory. */
typedef struct {
    CacheTables *tables;
    _Atomic uint64_t *slots;
    _Atomic uint16_t *seen;
    uint8_t *blocks;
    size_t slot_count, block_count, block_size;
    uint32_t workload;
    uint64_t form; /* Stands for the options that the cached pixels depend on. */
    bool is_eager; /* Whether even a JPEG is kept the first time. */
} Cache;

typedef struct {
    uint64_t words[2];
} CacheKey;

typedef struct {
    const uint8_t *data;
    size_t size, height, width; /* The last two are those of the stored image. */
    uint64_t reference;
} CacheEntry;

bool cache_open(Cache *cache, uint8_t *memory, size_t size, uint32_t workload, uint64_t form);

/* Count a batch's look-ups. Returns the number of the workload that has this name. */
uint32_t cache_begin_batch(const Cache *cache, uint64_t name, int64_t lookups);

/* By content, so a hit is right for any dataset or view. */
CacheKey cache_key(const Cache *cache, Span encoded);

/* An entry may be overwritten at any time. What was read of it counts only if `cache_is_intact`
 * afterwards. */
bool cache_find(const Cache *cache, CacheKey key, CacheEntry *entry);
bool cache_is_intact(const Cache *cache, const CacheEntry *entry);

/* Whether to store `size` bytes for an image that was not found. If not, call `cache_note`. */
bool cache_wants(const Cache *cache, CacheKey key, Span encoded, size_t size);
void cache_note(const Cache *cache, CacheKey key);

/* Does nothing if there is no room. */
void cache_store(const Cache *cache, CacheKey key, const CacheEntry *entry);

#endif
