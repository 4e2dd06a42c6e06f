/* A decoder for the usual JPEG, whose pixels are those of libjpeg-turbo's fast DCT, to the bit.
 *
 * It is here for speed alone, and takes only whole, regular, baseline files: 8 bits, one scan,
 * grey or YCbCr at 4:4:4, 4:2:2 or 4:2:0, on a processor with AVX2. It declines all else, damage
 * included, so that libjpeg-turbo remains the judge of every doubtful file. */
#ifndef SHARDSERVE_JPEG_H
#define SHARDSERVE_JPEG_H

#include "resample.h"

/* The tables point into the file: quantisers in zigzag order, and Huffman tables as 16 counts
 * followed by their symbols. */
typedef struct {
    const uint8_t *quantisers, *dc_table, *ac_table;
    size_t across, down; /* Its blocks in each MCU. */
} JpegComponent;

typedef struct {
    size_t height, width, component_count, restart_interval;
    JpegComponent components[3];
    Span scan; /* From the first coded byte to the end of the file. */
} Jpeg;

bool jpeg_read_header(Span file, Jpeg *jpeg);

typedef struct {
    size_t top, left, height, width;
} Window;

/* Fill `out`, of 1 or 3 channels, with the window: as it is, or else through `blender`, whose rows
 * must go downwards. The whole scan is read, so the window never decides whether a file is taken. */
bool jpeg_decode(const Jpeg *jpeg, Window window, const Blender *blender, const Picture *out);

void jpeg_select(bool portable);

#endif
