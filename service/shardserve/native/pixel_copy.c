/* Copies of uint8 pixels that change their order: flipped, or between planes and rows. */
#include "resample.h"

/* With a constant number of channels, a compiler can use words and vectors. */
#define BY_CHANNELS(channels, function, ...)    \
    ((channels) == 3   ? function(3, __VA_ARGS__) \
     : (channels) == 1 ? function(1, __VA_ARGS__) \
                       : function(4, __VA_ARGS__))

INLINE void flip_row(size_t channels, const uint8_t *restrict row, size_t width,
                     uint8_t *restrict out) {
    const uint8_t *last = row + (width - 1) * channels;
    size_t x = 0;
    if (channels == 3) /* Two pixels at once; the spare bytes are read and written within the row. */
        for (; x + 3 <= width; x += 2) {
            uint64_t word = load64(last - 3 * x - 5);
            word = word >> 40 | (word >> 16) << 24;
            memcpy(out + 3 * x, &word, sizeof word);
        }
    for (; x < width; x++) memcpy(out + x * channels, last - x * channels, channels);
}

void copy_pixels(const Picture *source, bool flipped, const Picture *out) {
    size_t width = out->width, channels = out->channels;
    for (size_t y = 0; y < out->height; y++) {
        const uint8_t *row = source->data + y * source->stride;
        if (flipped) BY_CHANNELS(channels, flip_row, row, width, out->data + y * out->stride);
        else memcpy(out->data + y * out->stride, row, width * channels);
    }
}

INLINE void transpose(size_t channels, const uint8_t *restrict in, size_t count, bool to_planes,
                      uint8_t *restrict out) {
    if (to_planes)
        for (size_t i = 0; i < count; i++)
            for (size_t c = 0; c < channels; c++) out[c * count + i] = in[i * channels + c];
    else
        for (size_t i = 0; i < count; i++)
            for (size_t c = 0; c < channels; c++) out[i * channels + c] = in[c * count + i];
}

static void transpose_portable(const uint8_t *in, size_t count, size_t channels, bool to_planes,
                               uint8_t *out) {
    BY_CHANNELS(channels, transpose, in, count, to_planes, out);
}

#if defined(__x86_64__)
__attribute__((target("avx2")))
static void transpose_avx2(const uint8_t *in, size_t count, size_t channels, bool to_planes,
                           uint8_t *out) {
    BY_CHANNELS(channels, transpose, in, count, to_planes, out);
}
#endif

void (*transpose_pixels)(const uint8_t *, size_t, size_t, bool, uint8_t *);

void pixel_copy_select(bool portable) {
    transpose_pixels = transpose_portable;
#if defined(__x86_64__)
    if (!portable && __builtin_cpu_supports("avx2")) transpose_pixels = transpose_avx2;
#endif
}
