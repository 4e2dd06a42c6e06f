/* One image's way from its stored value, or the cache, to its place in the batch. */
#include "render.h"

#include <sys/param.h>

#include "jpeg.h"

#define MAX_SIDE (1 << 22) /* Beyond this, float32 cannot count half pixels. */

/* A whole stored image: rows of pixels, or else a JPEG, whose samples may be decoded already. */
typedef struct {
    size_t height, width;
    const uint8_t *pixels;
    const Jpeg *jpeg;
    const uint8_t *samples;
} Source;

typedef struct {
    const int64_t *cursor;
    uint8_t *out;
    double *transform;
} Request;

/* A window of the source, and the part of the result that it fills; by taps, unless it is copied. */
typedef struct {
    Window window;
    Picture target;
    Taps down, across;
    bool flipped;
} Placement;

static uint8_t *scratch(Buffer *buffer, size_t size) {
    return buffer_reserve(buffer, size) ? buffer->data : NULL;
}

static Picture picture_of(const uint8_t *data, size_t height, size_t width, size_t channels) {
    return (Picture){(uint8_t *)data, height, width, channels, width * channels, false};
}

static Picture part_of(Picture whole, Window window) {
    whole.data += window.top * whole.stride + window.left * whole.channels;
    whole.height = window.height, whole.width = window.width;
    return whole;
}

/* Also clears the padding. If only padding shows, the target has no rows. */
static bool place(Renderer *renderer, const Geometry *geometry, Picture out, Placement *placement) {
    Axis y = geometry->down, x = geometry->across;
    if (MAX(MAX(y.length, y.resized), MAX(x.length, x.resized)) > MAX_SIDE) return false;
    int64_t top = MAX(y.offset, 0), height = MIN(y.offset + y.size, y.resized) - top;
    int64_t left = MAX(x.offset, 0), width = MIN(x.offset + x.size, x.resized) - left;
    if (height != y.size || width != x.size) memset(out.data, 0, out.height * out.stride);
    *placement = (Placement){{0, 0, 1, 1}, .flipped = geometry->flipped};
    if (height <= 0 || width <= 0) return true;

    int64_t column = geometry->flipped ? x.size - (left + width - x.offset) : left - x.offset;
    placement->target = part_of(out, (Window){top - y.offset, column, height, width});
    if (y.length == y.resized && x.length == x.resized) {
        placement->window = (Window){y.start + top, x.start + left, height, width};
        return true;
    }
    placement->window = (Window){y.start, x.start, y.length, x.length};
    Method method = renderer->recipe->method;
    return taps_make(&placement->down, &renderer->taps[0], y.length, y.resized, top, height, false,
                     method) &&
           taps_make(&placement->across, &renderer->taps[1], x.length, x.resized, left, width,
                     geometry->flipped, method);
}

static bool fill_from_pixels(Method method, Picture region, const Placement *placement) {
    if (placement->down.count)
        return (is_plain(method) ? bilinear : resample)(&region, placement->down, placement->across,
                                                        &placement->target);
    copy_pixels(&region, placement->flipped, &placement->target);
    return true;
}

static bool fill_from_jpeg(Renderer *renderer, const Source *source, const Placement *placement) {
    const Recipe *recipe = renderer->recipe;
    Window window = placement->window;
    if (placement->down.count && is_plain(recipe->method)) { /* In one pass. */
        Blender blender;
        bool is_done = blender_open(&blender, window.height, window.width, placement->down,
                                    placement->across, &placement->target) &&
                       jpeg_decode(source->jpeg, source->samples, window, &blender, blender.out);
        blender_close(&blender);
        return is_done;
    }
    uint8_t *pixels = scratch(&renderer->region, window.height * window.width * recipe->channels);
    Picture region = picture_of(pixels, window.height, window.width, recipe->channels);
    return pixels && jpeg_decode(source->jpeg, source->samples, window, NULL, &region) &&
           fill_from_pixels(recipe->method, region, placement);
}

static Geometry choose(const Recipe *recipe, size_t height, size_t width, const Request *request) {
    Geometry geometry = geometry_choose(&recipe->cropping, height, width, request->cursor);
    geometry_transform(&geometry, height, width, request->transform);
    return geometry;
}

static bool render_source(Renderer *renderer, Source source, const Request *request) {
    const Recipe *recipe = renderer->recipe;
    size_t height = recipe->cropping.size[0], width = recipe->cropping.size[1];
    size_t channels = recipe->channels;
    Geometry geometry = choose(recipe, source.height, source.width, request);
    uint8_t *out = request->out;
    if (recipe->is_planar) out = scratch(&renderer->interleaved, image_bytes(recipe));
    Placement placement;
    if (!out || !place(renderer, &geometry, picture_of(out, height, width, channels), &placement))
        return false;
    Picture whole = picture_of(source.pixels, source.height, source.width, channels);
    if (source.jpeg ? !fill_from_jpeg(renderer, &source, &placement)
                    : !fill_from_pixels(recipe->method, part_of(whole, placement.window), &placement))
        return false;
    if (recipe->is_planar) transpose_pixels(out, height * width, channels, true, request->out);
    return true;
}

static bool render_raw(Renderer *renderer, Span value, const Request *request) {
    const Recipe *recipe = renderer->recipe;
    Source source = {recipe->raw_size[0], recipe->raw_size[1], .pixels = value.at};
    size_t count = source.height * source.width;
    if (span_size(value) != count * recipe->channels) return false;
    if (recipe->is_raw_planar) {
        if (!(source.pixels = scratch(&renderer->whole, span_size(value)))) return false;
        transpose_pixels(value.at, count, recipe->channels, false, renderer->whole.data);
    }
    return render_source(renderer, source, request);
}

static bool read_jpeg(const Recipe *recipe, Span value, Jpeg *jpeg) {
    return recipe->decodes_jpeg && jpeg_is_enabled() && jpeg_read_header(value, jpeg) &&
           jpeg->height * jpeg->width <= MAX_PIXELS;
}

static bool render_jpeg(Renderer *renderer, const Jpeg *jpeg, const uint8_t *samples,
                        const Request *request) {
    return render_source(renderer, (Source){jpeg->height, jpeg->width, NULL, jpeg, samples}, request);
}

/* Without augmentation, the cache holds the finished image. */
static Outcome render_cached_result(Renderer *renderer, Span value, const Request *request) {
    const Cache *cache = renderer->cache;
    CacheKey key = cache_key(cache, value);
    CacheEntry entry;
    Jpeg jpeg;
    size_t size = image_bytes(renderer->recipe);
    if (cache_find(cache, key, &entry) && entry.size == size) {
        memcpy(request->out, entry.data, size);
        choose(renderer->recipe, entry.height, entry.width, request);
        if (cache_is_intact(cache, &entry)) return CACHE_HIT;
    }
    if (!read_jpeg(renderer->recipe, value, &jpeg) || !render_jpeg(renderer, &jpeg, NULL, request))
        return DECLINED;
    if (cache_wants(cache, key, value, size))
        cache_store(cache, key, &(CacheEntry){request->out, size, jpeg.height, jpeg.width});
    else cache_note(cache, key);
    return RENDERED;
}

/* With it, the whole image: a JPEG's samples, mostly half the size of its pixels; or else the
 * pixels that the twin stored. */
static Outcome render_cached_source(Renderer *renderer, Span value, const Request *request) {
    const Cache *cache = renderer->cache;
    size_t channels = renderer->recipe->channels;
    CacheKey key = cache_key(cache, value), samples_key = {{~key.words[0], key.words[1]}};
    CacheEntry entry;
    Jpeg jpeg;
    bool is_jpeg = read_jpeg(renderer->recipe, value, &jpeg);
    size_t size = is_jpeg ? jpeg_samples_size(&jpeg, channels) : 0;
    if (is_jpeg && cache_find(cache, samples_key, &entry) && entry.size == size &&
        render_jpeg(renderer, &jpeg, entry.data, request) && cache_is_intact(cache, &entry))
        return CACHE_HIT;
    if (cache_find(cache, key, &entry) && entry.size == entry.height * entry.width * channels &&
        render_source(renderer, (Source){entry.height, entry.width, .pixels = entry.data}, request) &&
        cache_is_intact(cache, &entry))
        return CACHE_HIT;
    if (!is_jpeg) return DECLINED;

    uint8_t *samples = NULL;
    if (cache_wants(cache, samples_key, value, size)) {
        samples = scratch(&renderer->whole, size);
        if (!samples || !jpeg_decode_samples(&jpeg, channels, samples)) return DECLINED;
        cache_store(cache, samples_key, &(CacheEntry){samples, size, jpeg.height, jpeg.width});
    }
    cache_note(cache, samples_key);
    return render_jpeg(renderer, &jpeg, samples, request) ? RENDERED : DECLINED;
}

Outcome render_image(Renderer *renderer, Span value, const int64_t cursor[2], uint8_t *out,
                     double transform[TRANSFORM_FIELDS]) {
    const Recipe *recipe = renderer->recipe;
    Request request = {cursor, out, transform};
    Jpeg jpeg;
    if (recipe->raw_size[0]) return render_raw(renderer, value, &request) ? RENDERED : DECLINED;
    if (!renderer->cache) {
        bool is_done = read_jpeg(recipe, value, &jpeg) && render_jpeg(renderer, &jpeg, NULL, &request);
        return is_done ? RENDERED : DECLINED;
    }
    return is_random(&recipe->cropping) ? render_cached_source(renderer, value, &request)
                                        : render_cached_result(renderer, value, &request);
}

void renderer_close(Renderer *renderer) {
    Buffer *buffers[] = {&renderer->whole, &renderer->region, &renderer->interleaved,
                         &renderer->taps[0], &renderer->taps[1]};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) buffer_free(buffers[i]);
}
