/* From a JPEG's coefficients to RGB, in AVX2. Every constant, rounding and overflow is that of
 * libjpeg-turbo's vector code, since TensorFlow's pixels come from there. */
#ifndef SHARDSERVE_JPEG_PIXELS_H
#define SHARDSERVE_JPEG_PIXELS_H

#include <immintrin.h>

#include "jpeg_entropy.h"

#define AVX2 __attribute__((target("avx2,bmi2")))

/* Sixteen numbers of 16 bits. Unsigned, so that sums may wrap. */
typedef uint16_t Words __attribute__((vector_size(32)));

/* Two blocks that lie side by side, a row to a vector. */
typedef union {
    Words rows[9];
    int16_t coefficients[9 * BLOCK_STRIDE];
} Tile;

AVX2 INLINE Words words_at(const void *at) { return (Words)_mm256_loadu_si256(at); }
AVX2 INLINE Words widen(const uint8_t *at) {
    return (Words)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)at));
}

/* The inverse DCT */

/* The fast DCT leaves a scale for each frequency, sqrt(2) cos(k pi / 16), to the quantisers. */
static void scale_quantisers(const uint8_t *quantisers, Tile *scaled) {
    static const double scales[8] = {1, 1.387039845, 1.306562965, 1.175875602,
                                     1, 0.785694958, 0.541196100, 0.275899379};
    for (int position = 0; position < 64; position++) {
        int at = zigzag[position];
        int scale = (int)(16384 * scales[at / BLOCK_STRIDE] * scales[at % BLOCK_STRIDE] + 0.5);
        scaled->coefficients[at] = scaled->coefficients[at + 8] =
            (int16_t)((quantisers[position] * scale + 2048) >> 12);
    }
}

AVX2 INLINE Words times(Words x, int in_256ths) {
    return (Words)_mm256_mulhi_epi16((__m256i)(x << 2), _mm256_set1_epi16((short)(in_256ths * 64)));
}

/* Arai, Agui and Nakajima's transform, across the eight vectors. */
AVX2 INLINE void transform(Words v[8]) {
    Words sum04 = v[0] + v[4], gap04 = v[0] - v[4], sum26 = v[2] + v[6];
    Words turned26 = times(v[2] - v[6], 362) - sum26;
    Words even[4] = {sum04 + sum26, gap04 + turned26, gap04 - turned26, sum04 - sum26};

    Words sum17 = v[1] + v[7], gap17 = v[1] - v[7], sum53 = v[5] + v[3], gap53 = v[5] - v[3];
    Words shared = times(gap53 + gap17, 473), odd[4];
    odd[0] = sum17 + sum53;
    odd[1] = times(gap53, -413) - gap53 + shared - odd[0];
    odd[2] = times(sum17 - sum53, 362) - odd[1];
    odd[3] = shared - times(gap17, 277) - odd[2];

    for (int i = 0; i < 4; i++) {
        v[i] = even[i] + odd[i];
        v[7 - i] = even[i] - odd[i];
    }
}

/* Three perfect shuffles transpose each block. */
AVX2 INLINE void transpose(Words v[8]) {
    for (int round = 0; round < 3; round++) {
        Words mixed[8];
        for (int i = 0; i < 4; i++) {
            mixed[2 * i] = (Words)_mm256_unpacklo_epi16((__m256i)v[i], (__m256i)v[i + 4]);
            mixed[2 * i + 1] = (Words)_mm256_unpackhi_epi16((__m256i)v[i], (__m256i)v[i + 4]);
        }
        for (int i = 0; i < 8; i++) v[i] = mixed[i];
    }
}

/* Write 8 rows of 16 samples. */
AVX2 INLINE void inverse_dct(const Tile *tile, const Tile *quantisers, uint8_t *out, size_t stride) {
    Words v[8];
    for (int i = 0; i < 8; i++) v[i] = tile->rows[i] * quantisers->rows[i];
    transform(v);
    transpose(v);
    transform(v);

    __m256i bytes[4]; /* Two columns each, which the same shuffles turn into two rows. */
    for (int i = 0; i < 4; i++)
        bytes[i] = _mm256_packs_epi16(_mm256_srai_epi16((__m256i)v[2 * i], 5),
                                      _mm256_srai_epi16((__m256i)v[2 * i + 1], 5));
    for (int round = 0; round < 3; round++) {
        __m256i mixed[4];
        for (int i = 0; i < 2; i++) {
            mixed[2 * i] = _mm256_unpacklo_epi8(bytes[i], bytes[i + 2]);
            mixed[2 * i + 1] = _mm256_unpackhi_epi8(bytes[i], bytes[i + 2]);
        }
        for (int i = 0; i < 4; i++) bytes[i] = mixed[i];
    }
    for (int i = 0; i < 4; i++, out += 2 * stride) {
        __m256i rows = _mm256_permute4x64_epi64(bytes[i] ^ _mm256_set1_epi8(-128), 0xd8);
        _mm_storeu_si128((void *)out, _mm256_castsi256_si128(rows));
        _mm_storeu_si128((void *)(out + stride), _mm256_extracti128_si256(rows, 1));
    }
}

/* Colour. Pixels go 32 at a time, as the 16 even ones and the 16 odd ones. */

typedef struct {
    Words even, odd;
} Run;

AVX2 INLINE Run run_at(const uint8_t *samples) {
    Words both = words_at(samples);
    return (Run){both & 255, both >> 8};
}

/* Chroma at half the width: each pixel is 3/4 its own sample and 1/4 the nearest other. `sums`
 * have been blended so down the picture already, and are four times too large. */
AVX2 INLINE Run run_between(const uint16_t *sums, uint16_t even_bias, uint16_t odd_bias) {
    Words own = words_at(sums), thrice = own + own + own;
    return (Run){(thrice + words_at(sums - 1) + even_bias) >> 4,
                 (thrice + words_at(sums + 1) + odd_bias) >> 4};
}

/* x times a fraction, rounded. */
AVX2 INLINE Words share(Words x, short in_32768ths) {
    return (Words)_mm256_mulhrs_epi16((__m256i)x, _mm256_set1_epi16(in_32768ths));
}

AVX2 INLINE void to_rgb(Words luma, Words cb, Words cr, Words rgb[3]) {
    cb -= 128, cr -= 128;
    __m256i weights = _mm256_set1_epi32(18734 << 16 | (uint16_t)-22554);
    __m256i half = _mm256_set1_epi32(1 << 15);
    __m256i low = _mm256_madd_epi16(_mm256_unpacklo_epi16((__m256i)cb, (__m256i)cr), weights);
    __m256i high = _mm256_madd_epi16(_mm256_unpackhi_epi16((__m256i)cb, (__m256i)cr), weights);
    Words green = (Words)_mm256_packs_epi32(_mm256_srai_epi32(_mm256_add_epi32(low, half), 16),
                                            _mm256_srai_epi32(_mm256_add_epi32(high, half), 16));
    rgb[0] = luma + cr + share(cr, 13173);
    rgb[1] = luma - cr + green;
    rgb[2] = luma + cb + cb + share(cb, -7471);
}

/* For each third of 16 pixels' bytes, and each channel: where its bytes lie among the channel's
 * 8 even and 8 odd samples. */
static uint8_t interleaving[3][3][32] __attribute__((aligned(32)));

static void interleaving_build(void) {
    memset(interleaving, 0x80, sizeof interleaving);
    for (int byte = 0; byte < 48; byte++) {
        uint8_t *lane = &interleaving[byte / 16][byte % 3][byte % 16];
        lane[0] = lane[16] = (uint8_t)(byte / 3 / 2 + byte / 3 % 2 * 8);
    }
}

AVX2 INLINE void write_rgb(Run luma, Run cb, Run cr, uint8_t *out) {
    Words even[3], odd[3];
    to_rgb(luma.even, cb.even, cr.even, even);
    to_rgb(luma.odd, cb.odd, cr.odd, odd);
    __m256i thirds[3] = {0};
    for (int channel = 0; channel < 3; channel++) {
        __m256i levels = _mm256_packus_epi16((__m256i)even[channel], (__m256i)odd[channel]);
        for (int i = 0; i < 3; i++)
            thirds[i] |= _mm256_shuffle_epi8(levels, (__m256i)words_at(interleaving[i][channel]));
    }
    for (int i = 0; i < 3; i++)
        _mm256_storeu2_m128i((void *)(out + 48 + 16 * i), (void *)(out + 16 * i), thirds[i]);
}

#endif
