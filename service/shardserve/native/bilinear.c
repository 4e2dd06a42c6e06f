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

/* `across` has a pair for each column of `out`, and `down` for each row. */
static bool (*blend)(const Picture *source, const Pair *down, const Pair *across, const Picture *out);

static bool blend_portable(const Picture *source, const Pair *down, const Pair *across,
                           const Picture *out) {
    for (size_t y = 0; y < out->height; y++) {
        uint8_t *level = out->data + y * out->stride;
        for (const Pair *pair = across; pair < across + out->width; pair++)
            for (size_t channel = 0; channel < out->channels; channel++) {
                const uint8_t *at = source->data + channel;
                const uint8_t *a = at + down[y].first, *b = at + down[y].second;
                int32_t upper = a[pair->first] * pair->weights[0] + a[pair->second] * pair->weights[1];
                int32_t lower = b[pair->first] * pair->weights[0] + b[pair->second] * pair->weights[1];
                int32_t sum = (upper >> 7) * down[y].weights[0] + (lower >> 7) * down[y].weights[1];
                *level++ = (uint8_t)((sum + HALF_A_LEVEL) >> 21);
            }
    }
    return true;
}

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

/* Eight outputs, each a lane of four channels. Vector i holds outputs i and i + 4. */
typedef struct {
    uint32_t picks[4][2][4], weights[4][2][4];
    uint32_t starts[8]; /* Of the eight source bytes that each picks from. */
} Group;

static void fill_groups(Group *groups, const Pair *across, size_t width, size_t row_size) {
    for (size_t x = 0; x < (width + 7) / 8 * 8; x++) {
        Pair pair = across[x < width ? x : width - 1];
        Group *group = &groups[x / 8];
        size_t start = pair.first + 8 <= row_size ? pair.first : row_size - 8;
        uint32_t picks = (uint32_t)((pair.first - start) | (pair.second - start) << 16) | 0x80008000;
        group->starts[x % 8] = (uint32_t)start;
        for (uint32_t channel = 0; channel < 4; channel++) {
            group->picks[x % 4][x / 4 % 2][channel] = picks + channel * 0x00010001;
            group->weights[x % 4][x / 4 % 2][channel] = load32((const uint8_t *)pair.weights);
        }
    }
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
        __m256i both = _mm256_blend_epi16(_mm256_srli_epi32(blend_across(upper, group, i), 7),
                                          _mm256_slli_epi32(blend_across(lower, group, i), 16 - 7), 0xaa);
        __m256i sums = _mm256_add_epi32(_mm256_madd_epi16(both, weights), _mm256_set1_epi32(HALF_A_LEVEL));
        levels[i] = _mm256_srli_epi32(sums, 21);
    }
    return _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                               _mm256_packs_epi32(levels[2], levels[3]));
}

/* Rows are made in a line of their own, since the last group's stores overhang. */
AVX2 static bool blend_avx2(const Picture *source, const Pair *down, const Pair *across,
                            const Picture *out) {
    size_t channels = out->channels, row_size = source->width * channels, count = (out->width + 7) / 8;
    if (row_size < 8 || row_size > UINT32_MAX) return blend_portable(source, down, across, out);
    Group *groups = aligned_alloc(32, count * (sizeof(Group) + 32) + 32);
    if (!groups) return false;
    fill_groups(groups, across, out->width, row_size);
    uint8_t *line = (uint8_t *)(groups + count), kept[16];
    for (size_t i = 0; i < 16; i++) kept[i] = (uint8_t)(i / channels * 4 + i % channels);
    __m256i close_up = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)kept));

    for (size_t y = 0; y < out->height; y++) {
        const uint8_t *upper = source->data + down[y].first, *lower = source->data + down[y].second;
        __m256i weights = _mm256_set1_epi32((int)load32((const uint8_t *)down[y].weights));
        uint8_t *at = line;
        for (const Group *group = groups; group < groups + count; group++, at += 8 * channels) {
            __m256i levels = _mm256_shuffle_epi8(blend_group(upper, lower, group, weights), close_up);
            _mm_storeu_si128((void *)at, _mm256_castsi256_si128(levels));
            _mm_storeu_si128((void *)(at + 4 * channels), _mm256_extracti128_si256(levels, 1));
        }
        memcpy(out->data + y * out->stride, line, out->width * channels);
    }
    free(groups);
    return true;
}
#endif

void bilinear_select(bool portable) {
    blend = blend_portable;
#if defined(__x86_64__)
    if (!portable && __builtin_cpu_supports("avx2")) blend = blend_avx2;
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
    Pair *pairs = malloc((out->width + out->height + 1) * sizeof(Pair));
    bool fits = pairs && down.count == 2 && across.count == 2 && !source->is_float;
    for (size_t x = 0; fits && x < out->width; x++)
        fits = make_pair(across, x, source->width, source->channels, &pairs[x]);
    for (size_t y = 0; fits && y < out->height; y++)
        fits = make_pair(down, y, source->height, source->stride, &pairs[out->width + y]);
    fits = fits && blend(source, pairs + out->width, pairs, out);
    free(pairs);
    return fits;
}
