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
 * must go downwards. It is made of `samples`, or if they are NULL, of the scan.
 *
 * Rows below the window are left unread only where nothing in them could make libjpeg refuse the
 * file, so the window never decides whether an image is valid. */
bool jpeg_decode(const Jpeg *jpeg, const uint8_t *samples, Window window, const Blender *blender,
                 const Picture *out);

/* The samples of the whole picture: a plane for each component that `channels` need. */
size_t jpeg_samples_size(const Jpeg *jpeg, size_t channels);
bool jpeg_decode_samples(const Jpeg *jpeg, size_t channels, uint8_t *samples);

/* If not, every file is declined. */
bool jpeg_is_enabled(void);
void jpeg_select(bool portable);

#endif
