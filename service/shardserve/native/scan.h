/* The index pass: verify records, note where they lie, and tally their features. */
#ifndef SHARDSERVE_SCAN_H
#define SHARDSERVE_SCAN_H

#include "example.h"
#include "keys.h"

/* Mirrors `Stop` in formats/scanner.py. */
typedef enum { STOP_NEED_MORE, STOP_HEADER, STOP_PAYLOAD, STOP_NOT_EXAMPLE, STOP_NO_MEMORY } Stop;

typedef struct {
    uint64_t least, greatest;
} Range;

/* Mirrors `FeatureTally` in formats/tally.py. */
typedef struct {
    size_t key_start, key_size;
    bool is_list;
    uint64_t last_record, present, malformed;
    uint64_t empty[4], filled[4]; /* Features, by kind. */
    Range length, steps, size;
} FeatureTally;

typedef struct {
    bool examples_only;
    size_t max_keys;
    uint64_t examples, unfamiliar, malformed, with_lists;
    bool keys_overflowed;
    Keys keys;
    Buffer features; /* FeatureTally, by key number. */
    Buffer entries;  /* Entry, for the record at hand. */
} Scanner;

/* Scan whole records from `data`, which lies at `offset` in its file, adding an IndexEntry for
 * each to `index`. Leaves `data` at the first record it did not take, and says why. */
Stop scanner_scan(Scanner *scanner, Span *data, uint64_t offset, Buffer *index);

void scanner_free(Scanner *scanner);

/* The offset of the first twelve bytes that form a record's header, or -1. */
int64_t find_header(Span data);

#endif
