/* The taps of each interpolation. `_taps` in decode/resize.py is the twin, and each number here
 * has the precision that NumPy gives it there. */
#include <math.h>
#include <sys/param.h>

#include "resample.h"

#define CUBIC_TABLE_SIZE 1024

/* In NumPy's order: eight running sums, and halves above 128 terms. */
static double sum_of(const double *terms, size_t count) {
    size_t half = count / 2 / 8 * 8, i = 0;
    if (count > 128) return sum_of(terms, half) + sum_of(terms + half, count - half);
    double sum = 0, s[8] = {0};
    if (count >= 8) {
        for (; i < count / 8 * 8; i++) s[i % 8] += terms[i];
        sum = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
    }
    for (; i < count; i++) sum += terms[i];
    return sum;
}

INLINE double filter_weight(double x, bool is_cubic) {
    if (!is_cubic) return MAX(1 - x, 0);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* A triangle or Keys' cubic around `centre`. Returns the place of the first weight. */
INLINE int64_t filter(float centre, int64_t length, Method method, double stretch, size_t count,
                      double *weights) {
    centre -= 0.5f;
    int64_t below = (int64_t)centre - (centre < 0), first_step = 1 - (int64_t)count / 2;
    float fraction = centre - (float)below;
    if (method.interpolation == BICUBIC && !method.antialias)
        fraction = rintf(fraction * CUBIC_TABLE_SIZE) / CUBIC_TABLE_SIZE;
    for (size_t i = 0; i < count; i++) {
        int64_t step = first_step + (int64_t)i, place = below + step;
        double x = fabs((double)step - fraction) / stretch;
        weights[i] = filter_weight(x, method.interpolation == BICUBIC) * (0 <= place && place < length);
    }
    double sum = count == 2 ? weights[0] + weights[1] : sum_of(weights, count);
    for (size_t i = 0; sum != 1 && i < count; i++) weights[i] /= sum;
    return below + first_step;
}

/* How much of each source pixel lies from `start` to `stop`. */
static int64_t coverage(float start, float stop, float scale, size_t count, double *weights) {
    int64_t first = (int64_t)start;
    for (size_t i = 0; i < count; i++) {
        double place = (double)first + (double)i;
        weights[i] = MAX(MIN(place + 1, stop) - MAX(place, start), 0) / scale;
    }
    return first;
}

INLINE bool make(Taps *taps, Buffer *memory, int64_t length, int64_t resized, int64_t first,
                 size_t outputs, bool reversed, Method method) {
    float scale = (float)length / (float)resized;
    double stretch = method.antialias ? MAX(scale, 1) : 1;
    int kind = method.interpolation;
    size_t count = kind == NEAREST ? 1
                   : kind == AREA  ? (size_t)ceilf(scale) + 1
                                   : 2 * (size_t)ceil((kind == BICUBIC ? 2 : 1) * stretch);
    if (!buffer_reserve(memory, 8 * count * (1 + outputs))) return false;
    double *exact = (double *)memory->data;
    int32_t *places = (int32_t *)(exact + count);
    float *weights = (float *)(places + count * outputs);
    *taps = (Taps){places, weights, count};
    for (size_t i = 0; i < outputs; i++) {
        float output = (float)(first + (int64_t)(reversed ? outputs - 1 - i : i));
        float centre = (output + 0.5f) * scale;
        int64_t place = (int64_t)centre;
        if (kind == NEAREST) exact[0] = 1;
        else if (kind == AREA) place = coverage(output * scale, (output + 1) * scale, scale, count, exact);
        else place = filter(centre, length, method, stretch, count, exact);
        for (size_t tap = 0; tap < count; tap++, place++) {
            *places++ = (int32_t)MIN(MAX(place, 0), length - 1);
            *weights++ = (float)exact[tap];
        }
    }
    return true;
}

bool taps_make(Taps *taps, Buffer *memory, int64_t length, int64_t resized, int64_t first,
               size_t outputs, bool reversed, Method method) {
    if (is_plain(method)) /* With constants, the usual case loses its loops and divisions. */
        return make(taps, memory, length, resized, first, outputs, reversed, (Method){BILINEAR, 0});
    return make(taps, memory, length, resized, first, outputs, reversed, method);
}
