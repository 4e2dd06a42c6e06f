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

enum { COLUMN_PARTS = 5 };

/* Mirrors `Column` in the client. Sizes, counts and steps are int64 until narrowed. */
typedef struct {
    Sink sink;
    Buffer counts, steps, present;
    size_t padded_size; /* If not zero, each bytes value fills this many bytes, ending in zeros. */
    char codes[COLUMN_PARTS]; /* NumPy's for each part's type, or zero where it has none. */
} Column;

typedef struct {
    const int64_t *numbers;
    size_t rows;
    const Span *copies; /* If not null, for each row, its record in memory or an empty span. */
    const Request *requests;
    Column *columns;
    size_t column_count;
    size_t failed_row;
} Batch;

/* Fill the batch's zeroed columns. On a fault, `failed_row` says where. */
Status batch_read(Batch *batch, Shards *shards);

/* Set the codes; and with `compact`, narrow integers and pad short bytes values. Returns false
 * when out of memory. */
bool column_finish(Column *column, const Request *request, bool compact);

/* A part, in the order of the Python twin's fields. */
INLINE Buffer *column_part(Column *column, int part) {
    Buffer *parts[] = {&column->sink.values, &column->sink.sizes, &column->counts, &column->steps,
                       &column->present};
    return parts[part];
}

/* Free the column, and leave it zeroed. */
void column_free(Column *column);

#endif
