/* The random draws of a row, and the geometry that they choose. */
#include "geometry.h"

#include <math.h>
#include <sys/param.h>

#include "shake.h"

#define TRIES 10

/* Each stands for a share of 2^32. */
typedef struct {
    uint32_t flip, time, places[2], tries[TRIES][2];
} Draws;

static double share(uint32_t draw) { return draw * 0x1p-32; }

/* Write a space and the number in decimal, so that they stop at `end`. Returns their start. */
static char *prepend_number(char *end, uint64_t number) {
    do *--end = (char)('0' + number % 10);
    while (number /= 10);
    *--end = ' ';
    return end;
}

static void draw(Span prefix, const int64_t cursor[2], Draws *draws) {
    char text[48], *end = text + sizeof text;
    char *start = prepend_number(prepend_number(end, (uint64_t)cursor[1]), (uint64_t)cursor[0]);
    Shake shake = {0};
    shake_absorb(&shake, prefix.at, span_size(prefix));
    shake_absorb(&shake, start, (size_t)(end - start));
    shake_digest(&shake, draws, sizeof *draws);
}

/* Halves go to the even number, as in Python. */
static int64_t rounded(double number) { return llrint(number); }

static int64_t pick(int64_t end, uint32_t draw) {
    return MIN(end, 0) + (int64_t)(share(draw) * (double)(llabs(end) + 1));
}

static void scale(Axis axes[2], int short_side) {
    double factor = short_side ? (double)short_side / MIN(axes[0].length, axes[1].length)
                               : MAX((double)axes[0].size / axes[0].length,
                                     (double)axes[1].size / axes[1].length);
    for (int i = 0; i < 2; i++) axes[i].resized = MAX(1, rounded(axes[i].length * factor));
}

static void pad(Axis axes[2]) {
    float ratio = MAX((float)axes[0].length / (float)axes[0].size,
                      (float)axes[1].length / (float)axes[1].size);
    for (int i = 0; i < 2; i++) {
        float exact = (float)axes[i].length / ratio;
        axes[i].resized = (int64_t)MAX(exact, 1);
        axes[i].offset = -(int64_t)MAX(((float)axes[i].size - exact) / 2, 0);
    }
}

static void choose_region(Axis axes[2], const Cropping *cropping, const Draws *draws) {
    int64_t height = axes[0].length, width = axes[1].length;
    double least = cropping->area[0], most = cropping->area[1];
    double narrowest = cropping->aspect[0], widest = cropping->aspect[1];
    for (int i = 0; i < TRIES; i++) {
        double area = height * width * (least + (most - least) * share(draws->tries[i][0]));
        double aspect = narrowest * pow(widest / narrowest, share(draws->tries[i][1]));
        double rows = rint(sqrt(area / aspect)), columns = rint(sqrt(area * aspect));
        if (0 < rows && rows <= height && 0 < columns && columns <= width) {
            axes[0].length = (int64_t)rows, axes[1].length = (int64_t)columns;
            return;
        }
    }
    double aspect = MIN(MAX((double)width / height, narrowest), widest);
    axes[0].length = MAX(1, rounded(MIN(height, width / aspect)));
    axes[1].length = MAX(1, rounded(MIN(width, height * aspect)));
}

Geometry geometry_choose(const Cropping *cropping, int64_t height, int64_t width,
                         const int64_t cursor[2]) {
    const int *size = cropping->size;
    int64_t stored[2] = {height, width}, padding = cropping->padding;
    Axis axes[2] = {{0, height, size[0], 0, size[0]}, {0, width, size[1], 0, size[1]}};
    Draws draws = {0};
    if (is_random(cropping)) draw(cropping->draws_prefix, cursor, &draws);
    switch (cropping->fit) {
    case RANDOM_RESIZED_CROP:
        choose_region(axes, cropping, &draws);
        for (int i = 0; i < 2; i++) axes[i].start = pick(stored[i] - axes[i].length, draws.places[i]);
        break;
    case PAD: pad(axes); break;
    case CROP:
        scale(axes, cropping->short_side);
        for (int i = 0; i < 2; i++) axes[i].offset = (axes[i].resized - size[i]) >> 1;
        break;
    case RANDOM_CROP:
        axes[0].resized = height, axes[1].resized = width;
        if (cropping->short_side) scale(axes, cropping->short_side);
        for (int i = 0; i < 2; i++)
            axes[i].offset = pick(axes[i].resized + 2 * padding - size[i], draws.places[i]) - padding;
    }
    return (Geometry){axes[0], axes[1], cropping->flip && share(draws.flip) < 0.5};
}

void geometry_transform(const Geometry *geometry, int64_t height, int64_t width,
                        double transform[TRANSFORM_FIELDS]) {
    Axis y = geometry->down, x = geometry->across;
    double x_scale = (double)x.resized / x.length, y_scale = (double)y.resized / y.length;
    double x_shift = (double)(-x.start * x.resized) / x.length - x.offset;
    double y_shift = (double)(-y.start * y.resized) / y.length - y.offset;
    if (geometry->flipped) x_scale = -x_scale, x_shift = x.size - x_shift;
    double fields[] = {x_scale, x_shift, y_scale, y_shift, height, width, y.size, x.size};
    memcpy(transform, fields, sizeof fields);
}
