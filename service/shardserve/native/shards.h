/* Random access to the records of a dataset's shards. No other code touches a mapped file. */
#ifndef SHARDSERVE_SHARDS_H
#define SHARDSERVE_SHARDS_H

#include <stdatomic.h>

#include "base.h"

/* Without a map, while the process has too many, each read opens the file anew. */
typedef struct {
    char *path;
    const uint8_t *_Atomic map; /* Set once, after `size`. */
    size_t size;
    atomic_long max_maps; /* Zero once a thread has taken on mapping the file. */
} File;

typedef struct {
    File data, index;
} Shard;

typedef struct {
    Shard *shards;
    int64_t *starts; /* Each shard's first record number, then the total. */
    size_t count;
    atomic_int cold; /* Positive while batches have been waiting for the disk. */
} Shards;

typedef struct {
    const Shard *shard;
    IndexEntry entry;
    const uint8_t *copy; /* The payload, if it is to be read from memory and not from the file. */
} Place;

/* Map the file, holding no descriptor: now, or at a later read when fewer than `max_maps` are
 * mapped. Takes `path`. */
void file_open(File *file, char *path, long max_maps);

/* Turn the signal that a shortened file raises into a failed read. */
void shards_install_guard(void);

void shards_free(Shards *shards);

/* Look up record `number`. */
Status shards_locate(const Shards *shards, int64_t number, Place *place);

/* Bracket a batch's reads: ask the disk for them all at once if recent batches had to wait, and
 * for large records in any case. */
long shards_begin_reads(Shards *shards, const Place *places, size_t count);
void shards_end_reads(Shards *shards, long began);

/* Start loading both ends of each record. Finding a page's address stalls the processor, but it
 * finds several at once when they are asked for together. */
void places_prefetch_pages(const Place *places, size_t count);

/* Start loading what lies between the ends, or the first few thousand bytes of it. */
void place_prefetch(const Place *place);

/* Copy the payload to `out` and check the copy against the index, so that nothing done to the
 * file, before or after, can change what is parsed. */
Status place_read(const Place *place, uint8_t *out);

#endif
