/* The segments of a JPEG that come before its scan (ITU-T T.81, annex B). */
#include "jpeg.h"

enum { SOF0 = 0xc0, SOF1, DHT = 0xc4, SOS = 0xda, DQT, DRI = 0xdd, APP0 = 0xe0, APP14 = 0xee,
       APP15, COM = 0xfe };

#define MAX_SIDE 65500

typedef struct {
    const uint8_t *quantisers[4], *huffman[2][4];
    Span frame;
    bool is_not_ycbcr;
} Segments;

static size_t load_big16(const uint8_t *at) { return (size_t)at[0] << 8 | at[1]; }

static bool read_quantisers(Span body, Segments *segments) {
    for (; span_size(body) >= 65 && *body.at < 4; body.at += 65)
        segments->quantisers[*body.at] = body.at + 1;
    return body.at == body.end;
}

static bool read_huffman_tables(Span body, Segments *segments) {
    while (span_size(body) >= 17 && !(*body.at & ~0x13)) {
        size_t symbols = 0;
        for (int length = 1; length <= 16; length++) symbols += body.at[length];
        if (symbols > 256 || 17 + symbols > span_size(body)) return false;
        segments->huffman[*body.at >> 4][*body.at & 3] = body.at + 1;
        body.at += 17 + symbols;
    }
    return body.at == body.end;
}

static bool has_usual_sampling(Jpeg *jpeg) {
    JpegComponent *luma = jpeg->components;
    if (luma->down < 1 || luma->down > luma->across || luma->across > 2) return false;
    if (jpeg->component_count == 1) luma->across = luma->down = 1; /* Alone, it has no MCUs. */
    for (size_t i = 1; i < jpeg->component_count; i++)
        if (luma[i].across != 1 || luma[i].down != 1) return false;
    return luma->across == 1 || jpeg->width > 4; /* libjpeg does not smooth narrower chroma. */
}

/* The scan must hold every coefficient of every component, in the frame's order. */
static bool read_scan_header(Span scan, const Segments *segments, Jpeg *jpeg) {
    const uint8_t *frame = segments->frame.at;
    if (!frame || span_size(segments->frame) < 6) return false;
    size_t count = jpeg->component_count = frame[5];
    jpeg->height = load_big16(frame + 1);
    jpeg->width = load_big16(frame + 3);
    if (frame[0] != 8 || jpeg->height - 1 >= MAX_SIDE || jpeg->width - 1 >= MAX_SIDE ||
        (count != 1 && count != 3) || span_size(segments->frame) != 6 + 3 * count ||
        span_size(scan) != 4 + 2 * count || *scan.at != count || memcmp(scan.end - 3, "\0\77", 3))
        return false;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *declared = frame + 6 + 3 * i, *scanned = scan.at + 1 + 2 * i;
        /* Other names than 0, 1, 2 or 1, 2, 3 may mean other colours. */
        if (frame[6] > 1 || declared[0] != frame[6] + i || scanned[0] != declared[0] ||
            declared[2] > 3 || scanned[1] & ~0x33)
            return false;
        JpegComponent *component = &jpeg->components[i];
        *component = (JpegComponent){
            segments->quantisers[declared[2]], segments->huffman[0][scanned[1] >> 4],
            segments->huffman[1][scanned[1] & 3], declared[1] >> 4, declared[1] & 15};
        if (!component->quantisers || !component->dc_table || !component->ac_table) return false;
    }
    return (count == 1 || !segments->is_not_ycbcr) && has_usual_sampling(jpeg);
}

static bool read_segment(int marker, Span body, Segments *segments, Jpeg *jpeg) {
    switch (marker) {
    case SOF0:
    case SOF1:
        if (segments->frame.at) return false;
        segments->frame = body;
        return true;
    case DQT: return read_quantisers(body, segments);
    case DHT: return read_huffman_tables(body, segments);
    case DRI:
        if (span_size(body) != 2) return false;
        jpeg->restart_interval = load_big16(body.at);
        return true;
    case APP14:
        if (span_size(body) >= 12 && !memcmp(body.at, "Adobe", 5) && body.at[11] != 1)
            segments->is_not_ycbcr = true;
        return true;
    default: return marker == COM || (marker >= APP0 && marker <= APP15);
    }
}

bool jpeg_read_header(Span file, Jpeg *jpeg) {
    Segments segments = {0};
    *jpeg = (Jpeg){0};
    if (span_size(file) < 2 || memcmp(file.at, "\xff\xd8", 2)) return false;
    for (file.at += 2; span_size(file) >= 4 && file.at[0] == 0xff;) {
        int marker = file.at[1];
        size_t length = load_big16(file.at + 2);
        if (length < 2 || 2 + length > span_size(file)) return false;
        Span body = {file.at + 4, file.at + 2 + length};
        file.at = body.end;
        jpeg->scan = file;
        if (marker == SOS) return read_scan_header(body, &segments, jpeg);
        if (!read_segment(marker, body, &segments, jpeg)) return false;
    }
    return false;
}
