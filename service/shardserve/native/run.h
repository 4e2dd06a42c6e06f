/* A run of batches, from record numbers to frames. `Job.build` and its encoder are the twin. */
#ifndef SHARDSERVE_RUN_H
#define SHARDSERVE_RUN_H

#include "batch.h"
#include "frame.h"

typedef struct {
    const int64_t *numbers; /* `rows` for each batch. */
    size_t rows, batches;
    const Span *metadata; /* For each batch. */
    const Request *requests;
    size_t column_count;
    const Span *names; /* That of the record numbers, then COLUMN_PARTS for each column. */
    bool compact;
    size_t done; /* The batches that have been framed. */
    Pieces pieces;
} Run;

/* Read, verify, parse and frame each batch while it is in the processor's cache, up to the first
 * that has a fault. After NO_MEMORY the pieces may end within a frame. */
Status run_build(Run *run, Shards *shards);

#endif
