/* The geometry of an image: its crop, resize, padding and flip. decode/augment.py is the twin, and
 * explains the fields. The two must agree in every operation and rounding. */
#ifndef SHARDSERVE_GEOMETRY_H
#define SHARDSERVE_GEOMETRY_H

#include "base.h"

#define TRANSFORM_FIELDS 8

typedef enum { STRETCH, CROP, PAD, RANDOM_CROP, RANDOM_RESIZED_CROP } Fit;

/* The options of a spec that decide geometry. Pairs of sizes are a height and a width. */
typedef struct {
    int fit, flip, size[2], short_side, padding;
    double area[2], aspect[2];
    Span draws_prefix; /* The start of the name that a row's draws are hashed from. */
} Cropping;

typedef struct {
    int64_t start, length, resized, offset, size;
} Axis;

typedef struct {
    Axis down, across;
    bool flipped;
} Geometry;

INLINE bool is_random(const Cropping *cropping) {
    return cropping->flip || cropping->fit >= RANDOM_CROP;
}

/* `cursor` is the row's epoch and position. */
Geometry geometry_choose(const Cropping *cropping, int64_t height, int64_t width,
                         const int64_t cursor[2]);

void geometry_transform(const Geometry *geometry, int64_t height, int64_t width,
                        double transform[TRANSFORM_FIELDS]);

#endif
