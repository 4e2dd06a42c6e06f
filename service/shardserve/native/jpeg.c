/* A JPEG's scan, a row of MCUs at a time, so that what is half done stays in the cache. */
#include "jpeg.h"

#if defined(__x86_64__)
#include <sys/param.h>

#include "jpeg_pixels.h"

enum { RST0 = 0xd0, EOI = 0xd9 };

#define MARGIN 64 /* On both sides of a row, for vectors that overhang. */

/* Two MCUs are read at a time, so that every block has a neighbour to share a tile with. */
typedef struct {
    Tile quantisers, tiles[2][2];
    size_t across, down;
    uint8_t *samples; /* The whole plane, or two rows of MCUs that are used in turn. */
    size_t stride, row_mask;
    uint16_t *sums;
    uint16_t dc;
} Plane;

/* Where one block of an MCU goes. */
typedef struct {
    const Huffman *huffman;
    uint16_t *dc;
    int16_t *block;
} Slot;

typedef struct {
    Plane planes[3];
    Slot slots[2][7]; /* For the left MCU of the two, and the right. Each ends with a blank. */
    const Jpeg *jpeg;
    const Picture *out;
    const Blender *blender;
    Window window;
    Span scan;
    uint8_t *coded, *coded_end; /* The present restart interval, unstuffed. */
    Bits bits;
    size_t mcus_left, interval_left, intervals_begun;
    uint8_t *lines[2];
    size_t rows_in_lines[2]; /* Counted from one. */
    size_t rows_written;
} Decoder;

static bool is_enabled;

static size_t divide_up(size_t size, size_t unit) { return (size + unit - 1) / unit; }

/* Less than a byte may be left over: libjpeg warns of more. */
static bool is_interval_spent(const Decoder *decoder) {
    return (size_t)bits_left(&decoder->bits, decoder->coded_end) < 8;
}

static bool begin_interval(Decoder *decoder) {
    if (!is_interval_spent(decoder)) return false;
    size_t interval = decoder->jpeg->restart_interval;
    decoder->interval_left = interval ? MIN(interval, decoder->mcus_left) : decoder->mcus_left;
    decoder->mcus_left -= decoder->interval_left;
    int marker = decoder->mcus_left ? RST0 + (int)(decoder->intervals_begun++ % 8) : EOI;
    decoder->coded_end = unstuff(&decoder->scan, marker, decoder->coded);
    decoder->bits = (Bits){.next = decoder->coded};
    for (int i = 0; i < 3; i++) decoder->planes[i].dc = 0;
    return decoder->coded_end;
}

AVX2 INLINE bool take_mcu(Decoder *decoder, const Slot *slot, bool is_wanted) {
    if (!decoder->interval_left && !begin_interval(decoder)) return false;
    decoder->interval_left--;
    Bits bits = decoder->bits;
    for (; slot->block; slot++)
        if (!read_block(&bits, slot->huffman, slot->dc, is_wanted ? slot->block : NULL)) return false;
    decoder->bits = bits;
    return bits_left(&bits, decoder->coded_end) >= 0;
}

AVX2 __attribute__((noinline)) static bool read_mcu(Decoder *decoder, const Slot *slots) {
    return take_mcu(decoder, slots, true);
}

AVX2 __attribute__((noinline)) static bool skip_mcu(Decoder *decoder, const Slot *slots) {
    return take_mcu(decoder, slots, false);
}

AVX2 INLINE uint8_t *row_of(const Plane *plane, size_t y) {
    return plane->samples + (y & plane->row_mask) * plane->stride;
}

/* Turn two MCUs into samples, if they are wanted, and clear their tiles for the next. */
AVX2 static void empty_tiles(Plane *plane, size_t mcu_row, size_t mcu_column, bool is_wanted) {
    for (size_t y = 0; y < plane->down; y++) {
        uint8_t *out = row_of(plane, (mcu_row * plane->down + y) * 8) + mcu_column * plane->across * 8;
        for (size_t x = 0; x < plane->across; x++) {
            Tile *tile = &plane->tiles[y][x];
            if (is_wanted) inverse_dct(tile, &plane->quantisers, out + 16 * x, plane->stride);
            Words zeros = {0};
            __asm__("" : "+x"(zeros)); /* Or the compiler would call memset, which is slower. */
            for (int i = 0; i < 8; i++) tile->rows[i] = zeros;
        }
    }
}

/* Whether `size` pixels from `start` meet the window, or hold chroma that is blended into it. */
static bool is_near(size_t start, size_t size, size_t window_start, size_t window_size) {
    return start <= window_start + window_size && window_start <= start + size;
}

AVX2 static bool read_mcu_row(Decoder *decoder, size_t row) {
    Window window = decoder->window;
    size_t width = 8 * decoder->planes->across, height = 8 * decoder->planes->down;
    size_t columns = divide_up(decoder->jpeg->width, width);
    bool is_row_near = is_near(row * height, height, window.top, window.height);
    for (size_t column = 0; column < columns; column += 2) {
        bool is_wanted[2] = {0};
        for (size_t i = 0; i < 2 && column + i < columns; i++) {
            size_t left = (column + i) * width;
            is_wanted[i] = is_row_near && is_near(left, width, window.left, window.width);
            if (!(is_wanted[i] ? read_mcu : skip_mcu)(decoder, decoder->slots[i])) return false;
        }
        for (size_t i = 0; (is_wanted[0] || is_wanted[1]) && i < decoder->jpeg->component_count; i++)
            empty_tiles(&decoder->planes[i], row, column, i < decoder->out->channels);
    }
    return true;
}

/* Blend chroma down the picture, for pixels `start` to `end` of row `y`. Edges are repeated. */
AVX2 INLINE void sum_chroma(const Jpeg *jpeg, Plane *plane, size_t y, size_t start, size_t end) {
    size_t own = y, other = y, width = divide_up(jpeg->width, 2);
    if (jpeg->components->down == 2) {
        own = y / 2;
        other = y % 2 ? MIN(own + 1, (jpeg->height - 1) / 2) : own - (own > 0);
    }
    const uint8_t *near = row_of(plane, own), *far = row_of(plane, other);
    uint16_t *sums = plane->sums;
    for (size_t x = start / 2 - (start > 0); x <= end / 2; x += 16) {
        Words samples = widen(near + x), sum = samples + samples + samples + widen(far + x);
        memcpy(sums + x, &sum, sizeof sum);
    }
    sums[-1] = sums[0];
    sums[width] = sums[width - 1];
}

/* The window's part of its row `number`. The last odd and even rows asked for stay at hand. */
AVX2 static const uint8_t *pixel_row(Decoder *decoder, size_t number) {
    Plane *planes = decoder->planes;
    size_t y = decoder->window.top + number, left = decoder->window.left;
    size_t start = left & ~(size_t)1, end = left + decoder->window.width;
    const uint8_t *luma = row_of(planes, y);
    if (decoder->out->channels == 1) return luma + left;
    uint8_t *line = decoder->lines[y % 2];
    if (decoder->rows_in_lines[y % 2] == y + 1) return line + 3 * left;
    decoder->rows_in_lines[y % 2] = y + 1;
    if (decoder->jpeg->component_count == 1) {
        Run grey = {(Words){0} + 128, (Words){0} + 128};
        for (size_t x = start; x < end; x += 32) write_rgb(run_at(luma + x), grey, grey, line + 3 * x);
    } else if (planes->across == 1) {
        const uint8_t *cb = row_of(&planes[1], y), *cr = row_of(&planes[2], y);
        for (size_t x = start; x < end; x += 32)
            write_rgb(run_at(luma + x), run_at(cb + x), run_at(cr + x), line + 3 * x);
    } else {
        sum_chroma(decoder->jpeg, &planes[1], y, start, end);
        sum_chroma(decoder->jpeg, &planes[2], y, start, end);
        const uint16_t *cb = planes[1].sums, *cr = planes[2].sums;
        uint16_t even = planes->down == 2 ? 8 : 4, odd = planes->down == 2 ? 7 : 8;
        for (size_t x = start; x < end; x += 32)
            write_rgb(run_at(luma + x), run_between(cb + x / 2, even, odd),
                      run_between(cr + x / 2, even, odd), line + 3 * x);
    }
    return line + 3 * left;
}

/* Go on with the output for as long as it needs only the picture's first `ready` rows. */
static void write_rows(Decoder *decoder, size_t ready) {
    const Picture *out = decoder->out;
    const Blender *blender = decoder->blender;
    for (size_t y; (y = decoder->rows_written) < out->height; decoder->rows_written++) {
        size_t last = blender ? blender->down[y].second : y;
        if (decoder->window.top + last >= ready) break;
        const uint8_t *lower = pixel_row(decoder, last);
        if (blender) blender_write(blender, y, pixel_row(decoder, blender->down[y].first), lower);
        else memcpy(out->data + y * out->stride, lower, out->width * out->channels);
    }
}

/* Whether all that is left is coded data with no marker in it, and the end of the file. libjpeg
 * would only warn of a fault there. */
static bool is_rest_harmless(const Decoder *decoder) {
    return !decoder->mcus_left && !span_size(decoder->scan);
}

static bool read_scan(Decoder *decoder) {
    size_t height = 8 * decoder->planes->down, rows = divide_up(decoder->jpeg->height, height);
    decoder->mcus_left = rows * divide_up(decoder->jpeg->width, 8 * decoder->planes->across);
    for (size_t row = 0; row < rows; row++) {
        if (!read_mcu_row(decoder, row)) return false;
        /* The last row of pixels waits for the chroma below it. */
        size_t ready = (row + 1) * height - (row + 1 < rows);
        write_rows(decoder, ready);
        if (row + 1 < rows && ready >= decoder->window.top + decoder->window.height &&
            is_rest_harmless(decoder))
            return true;
    }
    return is_interval_spent(decoder);
}

static bool prepare_tables(Decoder *decoder) {
    static _Thread_local Huffman tables[3];
    const JpegComponent *components = decoder->jpeg->components;
    Slot *next_slots[2] = {decoder->slots[0], decoder->slots[1]};
    Huffman *huffman = NULL;
    for (size_t i = 0; i < decoder->jpeg->component_count; i++) {
        const JpegComponent *component = &components[i];
        Plane *plane = &decoder->planes[i];
        scale_quantisers(component->quantisers, &plane->quantisers);
        if (!i || component->dc_table != component[-1].dc_table ||
            component->ac_table != component[-1].ac_table)
            huffman = &tables[i];
        if (!huffman_build(huffman, component->dc_table, component->ac_table)) return false;
        for (size_t y = 0; y < plane->down; y++)
            for (size_t x = 0; x < 2 * plane->across; x++) {
                int16_t *block = plane->tiles[y][x / 2].coefficients + x % 2 * 8;
                *next_slots[x / plane->across]++ = (Slot){huffman, &plane->dc, block};
            }
    }
    return true;
}

/* A whole plane is as wide as its pairs of MCUs. */
static size_t plane_stride(const Jpeg *jpeg, size_t i) {
    return divide_up(jpeg->width, 16 * jpeg->components->across) * 16 * jpeg->components[i].across;
}

static size_t plane_size(const Jpeg *jpeg, size_t i) {
    size_t mcu_rows = divide_up(jpeg->height, 8 * jpeg->components->down);
    return mcu_rows * 8 * jpeg->components[i].down * plane_stride(jpeg, i);
}

size_t jpeg_samples_size(const Jpeg *jpeg, size_t channels) {
    size_t size = MARGIN;
    for (size_t i = 0; i < MIN(channels, jpeg->component_count); i++) size += plane_size(jpeg, i);
    return size;
}

/* One allocation holds each plane's samples and sums, then the lines, then the coded bytes. */
static uint8_t *allocate_rows(Decoder *decoder) {
    const JpegComponent *components = decoder->jpeg->components;
    size_t stride = divide_up(decoder->jpeg->width, 64) * 64 + MARGIN, rows = 6;
    for (size_t i = 0; i < 3; i++) rows += 16 * components[i].down + 2;
    uint8_t *memory = malloc(rows * stride + span_size(decoder->scan) + ENTROPY_SLACK), *at = memory;
    if (!memory) return NULL;
    for (size_t i = 0; i < 3; i++) {
        Plane *plane = &decoder->planes[i];
        plane->across = components[i].across;
        plane->down = components[i].down;
        plane->stride = stride;
        plane->row_mask = 16 * plane->down - 1;
        plane->samples = at;
        at += (16 * plane->down + 2) * stride;
        plane->sums = (uint16_t *)(at - 2 * stride + MARGIN);
    }
    decoder->lines[0] = at;
    decoder->lines[1] = at + 3 * stride;
    decoder->bits.next = decoder->coded = decoder->coded_end = at + 6 * stride;
    return memory;
}

static void use_whole_planes(Decoder *decoder, uint8_t *samples) {
    for (size_t i = 0; i < MIN(decoder->out->channels, decoder->jpeg->component_count); i++) {
        decoder->planes[i].samples = samples;
        decoder->planes[i].stride = plane_stride(decoder->jpeg, i);
        decoder->planes[i].row_mask = SIZE_MAX;
        samples += plane_size(decoder->jpeg, i);
    }
}

/* Without a scan to read, the samples must be complete. */
static bool run_decoder(Decoder *decoder, uint8_t *samples) {
    uint8_t *memory = is_enabled ? allocate_rows(decoder) : NULL;
    if (!memory) return false;
    if (samples) use_whole_planes(decoder, samples);
    bool is_done = true;
    if (decoder->scan.at) is_done = prepare_tables(decoder) && read_scan(decoder);
    else write_rows(decoder, SIZE_MAX);
    free(memory);
    return is_done;
}

bool jpeg_decode(const Jpeg *jpeg, const uint8_t *samples, Window window, const Blender *blender,
                 const Picture *out) {
    Decoder decoder = {.jpeg = jpeg, .out = out, .blender = blender, .window = window,
                       .scan = samples ? (Span){0} : jpeg->scan};
    return run_decoder(&decoder, (uint8_t *)samples);
}

bool jpeg_decode_samples(const Jpeg *jpeg, size_t channels, uint8_t *samples) {
    Decoder decoder = {.jpeg = jpeg, .out = &(Picture){.channels = channels}, .scan = jpeg->scan,
                       .window = {0, 0, jpeg->height, jpeg->width}};
    return run_decoder(&decoder, samples);
}

bool jpeg_is_enabled(void) { return is_enabled; }

void jpeg_select(bool portable) {
    zigzag_build();
    interleaving_build();
    is_enabled = !portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
}

#else
bool jpeg_decode(const Jpeg *jpeg, const uint8_t *samples, Window window, const Blender *blender,
                 const Picture *out) {
    return false;
}

size_t jpeg_samples_size(const Jpeg *jpeg, size_t channels) { return 0; }
bool jpeg_decode_samples(const Jpeg *jpeg, size_t channels, uint8_t *samples) { return false; }
bool jpeg_is_enabled(void) { return false; }
void jpeg_select(bool portable) {}
#endif
