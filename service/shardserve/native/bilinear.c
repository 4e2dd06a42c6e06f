/* Bilinear resampling of bytes in fixed point: the usual case, and several times quicker.
 * Weights have 14 bits, and 7 are dropped between the two passes so that both fit in 16. */
#include "resample.h"

#define ONE (1 << 14)
#define HALF_A_LEVEL (1 << 20)

static bool has_vectors;

static void blend_portable(const Blender *blender, Pair down, const uint8_t *upper,
                           const uint8_t *lower, uint8_t *level) {
    size_t channels = blender->out->channels;
    for (const Pair *pair = blender->across; pair < blender->across + blender->out->width; pair++) {
        size_t first = pair->first * channels, second = pair->second * channels;
        for (size_t c = 0; c < channels; c++) {
            int32_t a = upper[first + c] * pair->weights[0] + upper[second + c] * pair->weights[1];
            int32_t b = lower[first + c] * pair->weights[0] + lower[second + c] * pair->weights[1];
            int32_t sum = (a >> 7) * down.weights[0] + (b >> 7) * down.weights[1];
            *level++ = (uint8_t)((sum + HALF_A_LEVEL) >> 21);
        }
    }
}

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

/* Eight outputs, each a lane of four channels. Vector i holds outputs i and i + 4. */
typedef struct {
    uint32_t picks[4][2][4], weights[4][2][4];
    uint32_t starts[8]; /* Of the eight source bytes that each picks from. */
} Group;

/* A row is made in `line`, since the last group's stores overhang. */
struct Vectors {
    uint8_t close_up[32], *line;
    _Alignas(32) Group groups[];
};

static Vectors *plan_vectors(const Pair *across, size_t width, size_t channels, size_t row_size) {
    size_t count = (width + 7) / 8;
    Vectors *vectors = aligned_alloc(32, sizeof *vectors + count * (sizeof(Group) + 32) + 32);
    if (!vectors) return NULL;
    vectors->line = (uint8_t *)(vectors->groups + count);
    for (uint8_t i = 0, pixel = 0, channel = 0; i < 16; i++) {
        vectors->close_up[i] = vectors->close_up[16 + i] = 4 * pixel + channel;
        if (++channel == channels) channel = 0, pixel++;
    }
    for (size_t x = 0; x < 8 * count; x++) {
        Pair pair = across[x < width ? x : width - 1];
        Group *group = &vectors->groups[x / 8];
        size_t first = pair.first * channels, start = first + 8 <= row_size ? first : row_size - 8;
        uint32_t picks = (uint32_t)((first - start) | (pair.second * channels - start) << 16);
        group->starts[x % 8] = (uint32_t)start;
        for (uint32_t channel = 0; channel < 4; channel++) {
            group->picks[x % 4][x / 4 % 2][channel] = picks + 0x80008000 + channel * 0x00010001;
            group->weights[x % 4][x / 4 % 2][channel] = load32((const uint8_t *)pair.weights);
        }
    }
    return vectors;
}

AVX2 INLINE __m256i blend_across(const uint8_t *row, const Group *group, int i) {
    __m256i one = _mm256_set1_epi64x((long long)load64(row + group->starts[i]));
    __m256i other = _mm256_set1_epi64x((long long)load64(row + group->starts[i + 4]));
    __m256i side_by_side = _mm256_shuffle_epi8(_mm256_blend_epi32(one, other, 0xf0),
                                               _mm256_loadu_si256((const void *)group->picks[i]));
    return _mm256_madd_epi16(side_by_side, _mm256_loadu_si256((const void *)group->weights[i]));
}

AVX2 INLINE __m256i blend_group(const uint8_t *upper, const uint8_t *lower, const Group *group,
                                __m256i weights) {
    __m256i levels[4];
    for (int i = 0; i < 4; i++) {
        __m256i low = _mm256_srli_epi32(blend_across(upper, group, i), 7);
        __m256i high = _mm256_slli_epi32(blend_across(lower, group, i), 16 - 7);
        __m256i sums = _mm256_madd_epi16(_mm256_blend_epi16(low, high, 0xaa), weights);
        levels[i] = _mm256_srli_epi32(_mm256_add_epi32(sums, _mm256_set1_epi32(HALF_A_LEVEL)), 21);
    }
    return _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                               _mm256_packs_epi32(levels[2], levels[3]));
}

AVX2 static void blend_avx2(const Blender *blender, Pair down, const uint8_t *upper,
                            const uint8_t *lower, uint8_t *out) {
    const Vectors *vectors = blender->vectors;
    size_t channels = blender->out->channels, size = blender->out->width * channels;
    __m256i close_up = _mm256_loadu_si256((const void *)vectors->close_up);
    __m256i weights = _mm256_set1_epi32((int)load32((const uint8_t *)down.weights));
    const Group *group = vectors->groups;
    for (uint8_t *at = vectors->line, *end = at + size; at < end; at += 8 * channels, group++) {
        __m256i levels = _mm256_shuffle_epi8(blend_group(upper, lower, group, weights), close_up);
        _mm_storeu_si128((void *)at, _mm256_castsi256_si128(levels));
        _mm_storeu_si128((void *)(at + 4 * channels), _mm256_extracti128_si256(levels, 1));
    }
    memcpy(out, vectors->line, size);
}

void bilinear_select(bool portable) { has_vectors = !portable && __builtin_cpu_supports("avx2"); }

#else
#define plan_vectors(...) NULL
#define blend_avx2 blend_portable
void bilinear_select(bool portable) {}
#endif

/* An output's taps must be neighbours, or one place twice. */
static bool make_pairs(Taps taps, size_t outputs, size_t limit, Pair *pairs) {
    if (taps.count != 2) return false;
    for (size_t i = 0; i < outputs; i++) {
        uint32_t first = (uint32_t)taps.places[2 * i], second = (uint32_t)taps.places[2 * i + 1];
        float weight = first == second ? 0 : taps.weights[2 * i + 1];
        if (first >= limit || second >= limit || second - first > 1 || !(weight >= 0 && weight <= 1))
            return false;
        int16_t fixed = (int16_t)(weight * ONE + 0.5f);
        pairs[i] = (Pair){first, second, {(int16_t)(ONE - fixed), fixed}};
    }
    return true;
}

bool blender_open(Blender *blender, size_t height, size_t width, Taps down, Taps across,
                  const Picture *out) {
    Pair *pairs = malloc((out->height + out->width + 1) * sizeof(Pair));
    *blender = (Blender){.down = pairs, .out = out};
    if (!pairs || out->is_float) return false;
    blender->across = pairs + out->height;
    if (!make_pairs(down, out->height, height, blender->down) ||
        !make_pairs(across, out->width, width, blender->across))
        return false;
    size_t row_size = width * out->channels;
    if (has_vectors && row_size >= 8 && row_size <= UINT32_MAX)
        blender->vectors = plan_vectors(blender->across, out->width, out->channels, row_size);
    return true;
}

void blender_write(const Blender *blender, size_t y, const uint8_t *upper, const uint8_t *lower) {
    uint8_t *out = blender->out->data + y * blender->out->stride;
    (blender->vectors ? blend_avx2 : blend_portable)(blender, blender->down[y], upper, lower, out);
}

void blender_close(Blender *blender) {
    free(blender->down);
    free(blender->vectors);
}

bool bilinear(const Picture *source, Taps down, Taps across, const Picture *out) {
    Blender blender;
    bool fits = blender_open(&blender, source->height, source->width, down, across, out);
    for (size_t y = 0; fits && y < out->height; y++)
        blender_write(&blender, y, source->data + blender.down[y].first * source->stride,
                      source->data + blender.down[y].second * source->stride);
    blender_close(&blender);
    return fits;
}
