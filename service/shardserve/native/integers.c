#include "integers.h"

#include "protobuf.h"

#define HIGH_BITS 0x8080808080808080u

int64_t (*integers_decode)(Span, uint64_t *);
char (*integers_narrow)(Buffer *);

static int64_t decode_portable(Span packed, uint64_t *out) {
    int64_t count = 0;
    uint64_t unused;
    for (; packed.at < packed.end; count++)
        if (!read_varint(&packed, out ? out + count : &unused)) return -1;
    return count;
}

int64_t integers_count(Span packed) {
    /* A varint ends at each byte whose high bit is clear. One that is too long must fill four
     * aligned bytes, and only then is it worth reading them one by one. */
    int64_t count = 0;
    const uint8_t *at = packed.at;
    for (; packed.end - at >= 8; at += 8) {
        uint64_t ends = ~load64(at) & HIGH_BITS;
        if (UNLIKELY(!(uint32_t)ends || !(ends >> 32))) return decode_portable(packed, NULL);
        count += (int64_t)(((ends >> 7) * 0x0101010101010101u) >> 56);
    }
    if (at < packed.end || count) {
        if (packed.end[-1] & 0x80) return -1;
        for (; at < packed.end; at++) count += *at < 0x80;
    }
    return count;
}

/* Narrowing in place overlaps; passing through a block lets the compiler use vectors. */
#define NARROW_TO(type, code)                                                              \
    do {                                                                                   \
        for (size_t done = 0; done < count; done += 256) {                                 \
            type block[256];                                                               \
            size_t run = count - done < 256 ? count - done : 256;                          \
            for (size_t i = 0; i < run; i++) block[i] = (type)wide[done + i];              \
            memcpy(values->data + done * sizeof(type), block, run * sizeof(type));         \
        }                                                                                  \
        values->size = count * sizeof(type);                                               \
        return code;                                                                       \
    } while (0)

INLINE char narrow(Buffer *values) {
    const uint64_t *wide = (const uint64_t *)values->data;
    size_t count = values->size / 8;
    uint64_t bits = 0, magnitudes = 0;
    for (size_t i = 0; i < count; i++) bits |= wide[i];
    if (bits <= UINT8_MAX) NARROW_TO(uint8_t, 'B');
    if (bits <= UINT16_MAX) NARROW_TO(uint16_t, 'H');
    if (bits <= UINT32_MAX) NARROW_TO(uint32_t, 'I');
    for (size_t i = 0; i < count; i++) magnitudes |= wide[i] ^ (0 - (wide[i] >> 63));
    if (magnitudes <= INT8_MAX) NARROW_TO(int8_t, 'b');
    if (magnitudes <= INT16_MAX) NARROW_TO(int16_t, 'h');
    if (magnitudes <= INT32_MAX) NARROW_TO(int32_t, 'i');
    return 'q';
}

static char narrow_portable(Buffer *values) { return narrow(values); }

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

AVX2 static char narrow_avx2(Buffer *values) { return narrow(values); }

/* Lengths are unpredictable, so no branch may depend on one: a mask of 64 bytes' high bits
 * says where each varint ends, and one bit extraction drops the continuation bits. */
AVX2 static int64_t decode_avx2(Span packed, uint64_t *out) {
    uint64_t *next = out;
    while (packed.at < packed.end) {
        const uint8_t *block = packed.at;
        uint64_t low = (uint32_t)_mm256_movemask_epi8(_mm256_loadu_si256((const void *)block));
        uint64_t high =
            (uint32_t)_mm256_movemask_epi8(_mm256_loadu_si256((const void *)(block + 32)));
        unsigned size = span_size(packed) < 64 ? (unsigned)span_size(packed) : 64;
        uint64_t continues = _bzhi_u64(low | high << 32, size), ends = _bzhi_u64(~continues, size);

        uint64_t runs = continues & continues >> 1;
        runs &= runs >> 2;
        if (UNLIKELY(!ends || (runs & runs >> 4))) { /* Some varint does not fit in a word. */
            while (packed.at < block + size)
                if (!read_varint(&packed, next++)) return -1;
            continue;
        }

        packed.at += 64 - __builtin_clzll(ends);
        uint64_t *slot = next, start = 0;
        next += _mm_popcnt_u64(ends);
        do { /* Up to seven spare values land in the slack. */
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++) {
                uint64_t word = load64(block + start);
                slot[i] = _pext_u64(word & _blsmsk_u64(~word & HIGH_BITS), ~HIGH_BITS);
                start = _tzcnt_u64(ends) + 1;
                ends = _blsr_u64(ends);
            }
            slot += 8;
        } while (ends);
    }
    return next - out;
}
#endif

const char *integers_select(bool portable) {
    integers_decode = decode_portable;
    integers_narrow = narrow_portable;
#if defined(__x86_64__)
    /* AMD before Zen 3 runs bit extraction in microcode, slower than the portable loop. */
    if (!portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
        !__builtin_cpu_is("amdfam15h") && !__builtin_cpu_is("amdfam17h")) {
        integers_decode = decode_avx2;
        integers_narrow = narrow_avx2;
        return "AVX2";
    }
#endif
    (void)portable;
    return "portable";
}
