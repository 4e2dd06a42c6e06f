/* Frames of the wire format. `encode_frame`, in the client's core/wire.py, is the readable twin. */
#ifndef SHARDSERVE_FRAME_H
#define SHARDSERVE_FRAME_H

#include "base.h"

typedef struct {
    Span name;
    char code;       /* NumPy's, for the type. */
    size_t row_size; /* If not zero, the tensor is a matrix with rows of so many bytes. */
    Buffer *data;
} Tensor;

/* Bytes to send in order. Small ones gather in `tail`; large buffers are moved, not copied. */
typedef struct {
    Buffer finished; /* An array of Buffer. */
    Buffer tail;
} Pieces;

/* Append a frame, taking the tensors' large buffers. `metadata` is a JSON object.
 * Returns false when out of memory. */
bool frame_encode(Pieces *pieces, Span metadata, const Tensor *tensors, size_t count);

/* Move the tail to the finished pieces. Returns false when out of memory. */
bool pieces_finish(Pieces *pieces);

void pieces_free(Pieces *pieces);

#endif
