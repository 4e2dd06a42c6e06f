/* What every kernel shares: spans of bytes, growable buffers and unaligned loads. */
#ifndef SHARDSERVE_BASE_H
#define SHARDSERVE_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || SIZE_MAX < UINT64_MAX
#error "The native path needs a little-endian 64-bit machine."
#endif

#define INLINE static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Every parsed span is followed by this many readable bytes, so that a kernel may load whole
 * words at its end. It never lets their contents decide a result. */
#define SLACK 128

/* TFRecord framing: length and its checksum, payload, the payload's checksum. */
#define HEADER_SIZE 12
#define FRAMING_SIZE 16
#define MAX_RECORD_SIZE INT32_MAX

/* How a kernel ended. `Status` in __init__.py has the same numbers. */
typedef enum {
    OK,
    MALFORMED,    /* The record is not an Example. */
    WRONG_KIND,   /* A feature is not of the requested type. */
    WRONG_COUNT,  /* A feature has too few values, or too many. */
    NO_RECORD,    /* The record's number is out of range. */
    BAD_INDEX,    /* Its index entry cannot be read, or is impossible. */
    MISSING,      /* Its bytes are not in the file: they lie in a hole, or past the end. */
    BAD_CHECKSUM, /* They are there, and are not those that were indexed. */
    NO_MEMORY,
} Status;

typedef struct {
    const uint8_t *at, *end;
} Span;

/* One record, as the index file stores it. `offset` is where its framing starts. */
typedef struct {
    uint64_t offset;
    uint32_t length, checksum;
} IndexEntry;

typedef struct {
    uint8_t *data;
    size_t size, capacity;
} Buffer;

INLINE size_t span_size(Span span) { return (size_t)(span.end - span.at); }

INLINE uint32_t load32(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

INLINE uint64_t load64(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

/* Make room for `more` bytes, and SLACK after them. */
INLINE bool buffer_reserve(Buffer *buffer, size_t more) {
    if (LIKELY(more + SLACK <= buffer->capacity - buffer->size)) return true;
    size_t capacity = buffer->size + more + SLACK;
    if (capacity < 2 * buffer->capacity) capacity = 2 * buffer->capacity;
    uint8_t *data = realloc(buffer->data, capacity);
    if (!data) return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

INLINE bool buffer_append(Buffer *buffer, const void *data, size_t size) {
    if (!buffer_reserve(buffer, size)) return false;
    memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
    return true;
}

INLINE void buffer_free(Buffer *buffer) {
    free(buffer->data);
    *buffer = (Buffer){0};
}

#endif
