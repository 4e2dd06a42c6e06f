/* Bilinear resampling of bytes in fixed point: the usual case, and several times quicker.
 * Weights have 14 bits, and 7 are dropped between the two passes so that both fit in 16. */
#include "resample.h"

#define ONE (1 << 14)
#define HALF_A_LEVEL (1 << 20)

/* Where an output's two source pixels start in a row, and their weights. */
typedef struct {
    size_t first, second;
    int16_t weights[2];
} Pair;

typedef struct {
    const uint8_t *upper, *lower;
    uint8_t *out;
    Pair down;
} Rows;

static void (*blend_row)(Rows, const Pair *, const Picture *, size_t);

/* Out of line, so that the vector loop keeps its registers. */
__attribute__((noinline))
static void blend_pixel(Rows rows, const Pair *across, size_t x, size_t channels) {
    Pair pair = across[x];
    for (size_t c = 0; c < channels; c++) {
        const uint8_t *a = rows.upper + c, *b = rows.lower + c;
        int32_t upper = (a[pair.first] * pair.weights[0] + a[pair.second] * pair.weights[1]) >> 7;
        int32_t lower = (b[pair.first] * pair.weights[0] + b[pair.second] * pair.weights[1]) >> 7;
        int32_t sum = upper * rows.down.weights[0] + lower * rows.down.weights[1];
        rows.out[x * channels + c] = (uint8_t)((sum + HALF_A_LEVEL) >> 21);
    }
}

static void blend_row_portable(Rows rows, const Pair *across, const Picture *source, size_t width) {
    for (size_t x = 0; x < width; x++) blend_pixel(rows, across, x, source->channels);
}

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

/* Eight bytes at each of two places, one to a lane. */
AVX2 INLINE __m256i load_two(const void *one, const void *other) {
    return _mm256_blend_epi32(_mm256_set1_epi64x((long long)load64(one)),
                              _mm256_set1_epi64x((long long)load64(other)), 0xf0);
}

AVX2 INLINE __m256i spread(const Pair *pair) {
    return _mm256_set1_epi32((int)load32((const uint8_t *)pair->weights));
}

/* Two outputs at a time, each as four channels; the next one overwrites what is spare. */
AVX2 static void blend_row_avx2(Rows rows, const Pair *across, const Picture *source, size_t width) {
    size_t channels = source->channels, row_size = source->width * channels, x = 0;
    char n = (char)channels;
    __m256i side_by_side = _mm256_broadcastsi128_si256(_mm_setr_epi8(
        0, -1, n, -1, 1, -1, n + 1, -1, 2, -1, n + 2, -1, 3, -1, n + 3, -1));
    __m256i down = spread(&rows.down), half = _mm256_set1_epi32(HALF_A_LEVEL);
    for (; (x + 1) * channels + 4 <= width * channels; x += 2) {
        size_t one = across[x].first, other = across[x + 1].first;
        if (UNLIKELY(one + 8 > row_size || other + 8 > row_size)) {
            blend_pixel(rows, across, x, channels);
            blend_pixel(rows, across, x + 1, channels);
            continue;
        }
        __m256i weights = _mm256_blend_epi32(spread(&across[x]), spread(&across[x + 1]), 0xf0);
        __m256i upper = _mm256_shuffle_epi8(load_two(rows.upper + one, rows.upper + other), side_by_side);
        __m256i lower = _mm256_shuffle_epi8(load_two(rows.lower + one, rows.lower + other), side_by_side);
        upper = _mm256_srli_epi32(_mm256_madd_epi16(upper, weights), 7);
        lower = _mm256_slli_epi32(_mm256_madd_epi16(lower, weights), 16 - 7);
        __m256i sums = _mm256_madd_epi16(_mm256_blend_epi16(upper, lower, 0xaa), down);
        __m256i levels = _mm256_srli_epi32(_mm256_add_epi32(sums, half), 21);
        levels = _mm256_shuffle_epi8(levels, _mm256_set1_epi32(0x0c080400));
        _mm_storeu_si32(rows.out + x * channels, _mm256_castsi256_si128(levels));
        _mm_storeu_si32(rows.out + (x + 1) * channels, _mm256_extracti128_si256(levels, 1));
    }
    for (; x < width; x++) blend_pixel(rows, across, x, channels);
}
#endif

void bilinear_select(bool portable) {
    blend_row = blend_row_portable;
#if defined(__x86_64__)
    if (!portable && __builtin_cpu_supports("avx2")) blend_row = blend_row_avx2;
#endif
    (void)portable;
}

/* An output's taps must be neighbours, or one place twice. */
static bool make_pair(Taps taps, size_t output, size_t limit, size_t step, Pair *pair) {
    size_t first = (size_t)taps.places[2 * output], second = (size_t)taps.places[2 * output + 1];
    float weight = first == second ? 0 : taps.weights[2 * output + 1];
    if (first >= limit || second >= limit || second - first > 1 || !(weight >= 0 && weight <= 1))
        return false;
    int16_t fixed = (int16_t)(weight * ONE + 0.5f);
    *pair = (Pair){first * step, second * step, {(int16_t)(ONE - fixed), fixed}};
    return true;
}

bool bilinear(const Picture *source, Taps down, Taps across, const Picture *out) {
    Pair *pairs = malloc((out->width + 1) * sizeof(Pair));
    bool fits = pairs && down.count == 2 && across.count == 2 && !source->is_float;
    for (size_t x = 0; fits && x < out->width; x++)
        fits = make_pair(across, x, source->width, source->channels, &pairs[x]);
    for (size_t y = 0; fits && y < out->height; y++) {
        Pair pair;
        if (!(fits = make_pair(down, y, source->height, source->stride, &pair))) break;
        Rows rows = {source->data + pair.first, source->data + pair.second,
                     out->data + y * out->stride, pair};
        blend_row(rows, pairs, source, out->width);
    }
    free(pairs);
    return fits;
}
