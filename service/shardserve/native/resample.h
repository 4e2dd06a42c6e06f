/* Separable image resampling, and plain copies of pixels. decode/resize.py is the twin. */
#ifndef SHARDSERVE_RESAMPLE_H
#define SHARDSERVE_RESAMPLE_H

#include "base.h"

/* Rows of interleaved channels, uint8 or float. `stride` is the bytes from one to the next. */
typedef struct {
    uint8_t *data;
    size_t height, width, channels, stride;
    bool is_float;
} Picture;

/* For each output place along an axis, `count` source places and their weights. */
typedef struct {
    const int32_t *places;
    const float *weights;
    size_t count;
} Taps;

enum { BILINEAR, NEAREST, BICUBIC, AREA };

typedef struct {
    int interpolation, antialias;
} Method;

INLINE bool is_plain(Method method) { return method.interpolation == BILINEAR && !method.antialias; }

/* Those of `outputs` places from `first`, of the `resized` that `length` become. They lie in
 * `memory`, until its next use. */
bool taps_make(Taps *taps, Buffer *memory, int64_t length, int64_t resized, int64_t first,
               size_t outputs, bool reversed, Method method);

void resample_select(bool portable);
void bilinear_select(bool portable);
void pixel_copy_select(bool portable);

/* These two take bytes, of 1, 3 or 4 channels. `count` is in pixels. */
void copy_pixels(const Picture *source, bool flipped, const Picture *out);
extern void (*transpose_pixels)(const uint8_t *in, size_t count, size_t channels, bool to_planes,
                                uint8_t *out);

/* The pictures have one type and the same channels, four at most. Returns false if a tap lies
 * outside the source, or when out of memory. */
extern bool (*resample)(const Picture *source, Taps down, Taps across, const Picture *out);

/* The same for bytes and two taps that add up to one, in fixed point. */
bool bilinear(const Picture *source, Taps down, Taps across, const Picture *out);

/* An output's two source rows or columns, and their weights. */
typedef struct {
    uint32_t first, second;
    int16_t weights[2];
} Pair;

typedef struct Vectors Vectors;

/* `bilinear` a row at a time, for a source that is never held whole. */
typedef struct {
    Pair *down, *across;
    Vectors *vectors;
    const Picture *out;
} Blender;

/* `height` and `width` are the source's. It must be closed even if this fails. */
bool blender_open(Blender *blender, size_t height, size_t width, Taps down, Taps across,
                  const Picture *out);
/* Make row `y` from the source rows that `down[y]` names. */
void blender_write(const Blender *blender, size_t y, const uint8_t *upper, const uint8_t *lower);
void blender_close(Blender *blender);

#endif
