#include "resample.h"

typedef float Pixel __attribute__((vector_size(16), aligned(4), may_alias));

bool (*resample)(const Picture *, Taps, Taps, const Picture *);

static bool find_extent(Taps taps, size_t outputs, size_t limit, size_t *first, size_t *end) {
    *first = limit, *end = 0;
    for (size_t i = 0; i < outputs * taps.count; i++) {
        size_t place = (size_t)taps.places[i];
        if (place >= limit) return false;
        if (place < *first) *first = place;
        if (place >= *end) *end = place + 1;
    }
    return *first < *end;
}

/* Blend source rows into `line`, from value `start` to `stop`. Two at a time halves the stores. */
#define DEFINE_BLEND(name, type)                                                                 \
    INLINE void name(float *restrict line, const Picture *source, Taps taps, size_t start,      \
                     size_t stop) {                                                             \
        for (size_t tap = 0; tap < taps.count; tap += 2) {                                      \
            size_t other = tap + 1 < taps.count ? tap + 1 : tap;                                \
            const type *a = (const type *)(source->data + taps.places[tap] * source->stride);   \
            const type *b = (const type *)(source->data + taps.places[other] * source->stride); \
            float u = taps.weights[tap], v = other > tap ? taps.weights[other] : 0;             \
            if (tap)                                                                            \
                for (size_t i = start; i < stop; i++) line[i] = line[i] + a[i] * u + b[i] * v;  \
            else                                                                                \
                for (size_t i = start; i < stop; i++) line[i] = a[i] * u + b[i] * v;            \
        }                                                                                       \
    }

DEFINE_BLEND(blend_bytes, uint8_t)
DEFINE_BLEND(blend_floats, float)

/* Each pixel is handled as four channels; the next one overwrites what is spare. */
INLINE void blend_across(float *out, const float *line, Taps taps, size_t width, size_t channels) {
    size_t count = taps.count;
    for (size_t x = 0; x < width; x++, taps.places += count, taps.weights += count) {
        Pixel sum = *(const Pixel *)(line + taps.places[0] * channels) * taps.weights[0];
        for (size_t tap = 1; tap < count; tap++)
            sum += *(const Pixel *)(line + taps.places[tap] * channels) * taps.weights[tap];
        *(Pixel *)(out + x * channels) = sum;
    }
}

INLINE void round_to_bytes(uint8_t *restrict out, const float *restrict values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int32_t level = (int32_t)(values[i] + 0.5f);
        out[i] = (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level);
    }
}

INLINE bool resample_rows(const Picture *source, Taps down, Taps across, const Picture *out) {
    size_t top, bottom, left, right, channels = source->channels, size = out->width * channels;
    if (!find_extent(down, out->height, source->height, &top, &bottom) ||
        !find_extent(across, out->width, source->width, &left, &right))
        return false;
    float *line = calloc(right * channels + 4 + size + 4, sizeof(float));
    if (!line) return false;
    float *row = line + right * channels + 4;
    for (size_t y = 0; y < out->height; y++) {
        if (source->is_float) blend_floats(line, source, down, left * channels, right * channels);
        else blend_bytes(line, source, down, left * channels, right * channels);
        down.places += down.count;
        down.weights += down.count;
        blend_across(row, line, across, out->width, channels);
        if (out->is_float) memcpy(out->data + y * out->stride, row, size * sizeof(float));
        else round_to_bytes(out->data + y * out->stride, row, size);
    }
    free(line);
    return true;
}

static bool resample_portable(const Picture *source, Taps down, Taps across, const Picture *out) {
    return resample_rows(source, down, across, out);
}

#if defined(__x86_64__)
__attribute__((target("avx2")))
static bool resample_avx2(const Picture *source, Taps down, Taps across, const Picture *out) {
    return resample_rows(source, down, across, out);
}
#endif

void resample_select(bool portable) {
    bilinear_select(portable);
    pixel_copy_select(portable);
    resample = resample_portable;
#if defined(__x86_64__)
    if (!portable && __builtin_cpu_supports("avx2")) resample = resample_avx2;
#endif
}
