/* CRC32C: by table, or by the processor's own instruction where it has one. */
#include "checksum.h"

#define POLYNOMIAL 0x82f63b78u

static uint32_t tables[8][256];
static uint32_t (*update)(uint32_t, const uint8_t *, size_t);

/* Multiply by x to the `power`, modulo the polynomial. Bit 31 is the constant term. */
static uint32_t times_x(uint32_t value, int power) {
    while (power--) value = (value >> 1) ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

static uint32_t update_portable(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load64(data) ^ crc;
        crc = 0;
        for (int byte = 0; byte < 8; byte++) crc ^= tables[7 - byte][(word >> 8 * byte) & 0xff];
    }
    while (size--) crc = (crc >> 8) ^ tables[0][(crc ^ *data++) & 0xff];
    return crc;
}

#if defined(__x86_64__)
#include <immintrin.h>

#define LANE_WORDS 256

/* shifts[n] carries a checksum over n words of zeros. */
static uint32_t shifts[2 * LANE_WORDS + 1];

/* The instruction takes three cycles but can start on every one, so three lanes run abreast
 * and a carry-less multiplication joins them. */
__attribute__((target("sse4.2,pclmul")))
static uint32_t update_x86(uint32_t start, const uint8_t *data, size_t size) {
    uint64_t crc = start;
    while (size >= 3 * 32) {
        size_t words = size / 24 < LANE_WORDS ? size / 24 : LANE_WORDS, lane = 8 * words;
        uint64_t second = 0, third = 0;
        for (size_t at = 0; at < lane; at += 8) {
            crc = _mm_crc32_u64(crc, load64(data + at));
            second = _mm_crc32_u64(second, load64(data + lane + at));
            third = _mm_crc32_u64(third, load64(data + 2 * lane + at));
        }
        __m128i lanes = _mm_set_epi64x((long long)second, (long long)crc);
        __m128i by = _mm_set_epi64x(shifts[words], shifts[2 * words]);
        __m128i sum = _mm_xor_si128(_mm_clmulepi64_si128(lanes, by, 0x00),
                                    _mm_clmulepi64_si128(lanes, by, 0x11));
        crc = _mm_crc32_u64(0, (uint64_t)_mm_cvtsi128_si64(sum)) ^ third;
        data += 3 * lane;
        size -= 3 * lane;
    }
    for (; size >= 8; data += 8, size -= 8) crc = _mm_crc32_u64(crc, load64(data));
    while (size--) crc = _mm_crc32_u8((uint32_t)crc, *data++);
    return (uint32_t)crc;
}

static const char *select_hardware(void) {
    if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("pclmul")) return NULL;
    /* The multiplication and the final reduction contribute 33 powers of x themselves. */
    shifts[1] = times_x(0x80000000u, 64 - 33);
    for (int words = 2; words <= 2 * LANE_WORDS; words++)
        shifts[words] = times_x(shifts[words - 1], 64);
    update = update_x86;
    return "SSE4.2";
}

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#ifdef __linux__
#include <sys/auxv.h>
#endif

static uint32_t update_arm(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8)
        __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(load64(data)));
    return update_portable(crc, data, size);
}

static const char *select_hardware(void) {
#ifdef __linux__
    if (!(getauxval(AT_HWCAP) & HWCAP_CRC32)) return NULL;
#endif
    update = update_arm;
    return "ARMv8";
}

#else
static const char *select_hardware(void) { return NULL; }
#endif

const char *checksum_select(bool portable) {
    for (uint32_t byte = 0; byte < 256; byte++)
        for (int table = 0; table < 8; table++) tables[table][byte] = times_x(byte, 8 * table + 8);
    update = update_portable;
    const char *hardware = portable ? NULL : select_hardware();
    return hardware ? hardware : "portable";
}

uint32_t checksum_extend(uint32_t crc, const uint8_t *data, size_t size) {
    return ~update(~crc, data, size);
}
