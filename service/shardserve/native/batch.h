/* Gather, verify and parse a batch into columns. formats/columns.py is the readable twin. */
#ifndef SHARDSERVE_BATCH_H
#define SHARDSERVE_BATCH_H

#include "example.h"
#include "shards.h"

enum { FROM_CONTEXT, FROM_LIST, FROM_RECORD };

/* Mirrors `Request` in formats/columns.py. `width` is -1 where any will do. */
typedef struct {
    Buffer key;
    int source, kind, keep_steps, required;
    int64_t width;
} Request;

/* Mirrors `Column` in the client. Sizes, counts and steps are int64 until narrowed. */
typedef struct {
    Sink sink;
    Buffer counts, steps, present;
    size_t padded_size; /* If not zero, each bytes value fills this many bytes, ending in zeros. */
} Column;

typedef struct {
    const int64_t *numbers;
    size_t rows;
    const Request *requests;
    Column *columns;
    size_t column_count;
    size_t failed_row;
} Batch;

/* Fill the batch's zeroed columns. On a fault, `failed_row` says where. */
Status batch_read(Batch *batch, Shards *shards);

/* Pad short bytes values to one size, if none ends in a zero: NumPy makes objects of those
 * fastest. Returns false when out of memory. */
bool column_pad_bytes(Column *column);

void column_free(Column *column);

#endif
