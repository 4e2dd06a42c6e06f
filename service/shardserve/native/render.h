/* Rendering a batch of uint8 images: look up, decode, crop, resize and flip each one.
 * decode/renderer.py is the twin, and makes the images that this declines. */
#ifndef SHARDSERVE_RENDER_H
#define SHARDSERVE_RENDER_H

#include "geometry.h"
#include "pixel_cache.h"
#include "resample.h"

#define MAX_PIXELS (1 << 26)

/* What a spec asks for. */
typedef struct {
    Cropping cropping;
    Method method;
    int channels, is_planar;
    int raw_size[2], is_raw_planar; /* The size is zero for encoded images. */
    int decodes_jpeg;               /* If not, encoded images come only from the cache. */
} Recipe;

typedef enum { DECLINED, RENDERED, CACHE_HIT } Outcome;

/* One thread's state. The buffers begin empty, and are reused from one image to the next. */
typedef struct {
    const Recipe *recipe;
    const Cache *cache; /* Or NULL. */
    Buffer whole, region, interleaved, taps[2];
} Renderer;

INLINE size_t image_bytes(const Recipe *recipe) {
    return (size_t)recipe->cropping.size[0] * recipe->cropping.size[1] * recipe->channels;
}

/* `cursor` is the row's epoch and position. If it declines, `out` may hold anything. */
Outcome render_image(Renderer *renderer, Span value, const int64_t cursor[2], uint8_t *out,
                     double transform[TRANSFORM_FIELDS]);

void renderer_close(Renderer *renderer);

#endif
