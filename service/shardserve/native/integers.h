/* Packed varints in, and the narrowest lossless integers out. */
#ifndef SHARDSERVE_INTEGERS_H
#define SHARDSERVE_INTEGERS_H

#include "base.h"

/* Choose an implementation and return its name. Call it before any other thread needs one. */
const char *integers_select(bool portable);

/* How many varints fill `packed`, or -1 if one is cut short or longer than ten bytes. */
int64_t integers_count(Span packed);

/* The same, also storing them. `out` has room for one per byte of `packed`, and SLACK. */
extern int64_t (*integers_decode)(Span packed, uint64_t *out);

/* Rewrite a buffer of int64 in the narrowest type that holds them, and return NumPy's code
 * for that type. */
extern char (*integers_narrow)(Buffer *values);

#endif
