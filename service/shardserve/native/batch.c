#include "batch.h"

#include <sys/param.h>

#include "integers.h"
#include "keys.h"

#define PREFETCH_ROWS 32
#define SAMPLE_ROWS 8
#define MAX_PADDED_SIZE 64

/* The latest entry under a requested key. A row is counted from one here, and zero is none. */
typedef struct {
    Entry entry;
    size_t row;
    Entry earlier; /* The latest that was not blank, where `entry` repeats a key. */
    size_t earlier_row;
} Found;

typedef struct {
    Keys keys;
    Found *found;
    int32_t *key_numbers; /* By column. */
    size_t row;
} Lookup;

static bool is_blank(Entry entry) {
    return entry.value.at == entry.value.end && !next_part(&entry);
}

INLINE bool note_entry(void *context, const Entry *entry) {
    Lookup *lookup = context;
    int32_t number = keys_find(&lookup->keys, entry->key, entry->is_list);
    if (number < 0) return true;
    Found *found = &lookup->found[number];
    if (UNLIKELY(found->row == lookup->row) && !is_blank(found->entry)) {
        found->earlier = found->entry;
        found->earlier_row = lookup->row;
    }
    found->entry = *entry;
    found->row = lookup->row;
    return true;
}

INLINE Status check_kind(Tally tally, const Request *request) {
    return tally.count && tally.kind != request->kind ? WRONG_KIND : OK;
}

/* A row without values still takes its place in a column of fixed width. */
INLINE bool leave_hole(Sink *sink, size_t width) {
    Buffer *buffer = sink->kind == KIND_BYTES ? &sink->sizes : &sink->values;
    size_t size = width * (sink->kind == KIND_FLOAT ? 4 : 8);
    if (!buffer_reserve(buffer, size)) return false;
    if (size <= 8) memset(buffer->data + buffer->size, 0, 8);
    else memset(buffer->data + buffer->size, 0, size);
    buffer->size += size;
    return true;
}

INLINE Status end_row(const Request *request, Column *column, int64_t count) {
    if (request->width < 0) return buffer_append(&column->counts, &count, 8) ? OK : NO_MEMORY;
    uint8_t present = count > 0;
    if (count != request->width) {
        if (present || request->required) return WRONG_COUNT;
        if (!leave_hole(&column->sink, (size_t)request->width)) return NO_MEMORY;
    }
    return request->required || buffer_append(&column->present, &present, 1) ? OK : NO_MEMORY;
}

static Status add_list(const Request *request, Column *column, const Entry *found) {
    Status status = OK;
    int64_t steps = 0, total = 0;
    Entry entry = found ? *found : (Entry){0};
    for (Span step; found && next_step(&entry, &step, &status); steps++) {
        Tally tally = NEW_TALLY;
        if ((status = read_feature(step, &tally, &column->sink)) != OK) return status;
        if ((status = check_kind(tally, request)) != OK) return status;
        total += tally.count;
        if (!request->keep_steps) continue;
        if (request->width >= 0 && tally.count != request->width) return WRONG_COUNT;
        if (request->width < 0 && !buffer_append(&column->counts, &tally.count, 8))
            return NO_MEMORY;
    }
    if (status != OK) return status;
    if (!request->keep_steps) return end_row(request, column, total);
    return buffer_append(&column->steps, &steps, 8) ? OK : NO_MEMORY;
}

static Status add_row(Batch *batch, Lookup *lookup, Span record) {
    Outline outline;
    Status status = lookup->keys.count ? walk_example(record, &outline, note_entry, lookup) : OK;
    for (size_t i = 0; status == OK && i < batch->column_count; i++) {
        const Request *request = &batch->requests[i];
        Column *column = &batch->columns[i];
        const Found *found = &lookup->found[lookup->key_numbers[i]];
        const Entry *entry = found->row == lookup->row ? &found->entry : NULL;
        Tally tally = NEW_TALLY;
        if (request->source == FROM_LIST) {
            status = add_list(request, column, entry);
            continue;
        }
        if (request->source == FROM_RECORD) {
            status = take_bytes(record, &tally, &column->sink);
        } else if (entry) {
            /* As in TensorFlow, a blank repeat does not hide a value from a fixed feature. */
            if (UNLIKELY(found->earlier_row == lookup->row) && request->width >= 0 &&
                is_blank(*entry))
                entry = &found->earlier;
            status = read_context(*entry, &tally, &column->sink);
            if (status == OK) status = check_kind(tally, request);
        }
        if (status == OK) status = end_row(request, column, tally.count);
    }
    return status;
}

static bool prepare_lookup(Lookup *lookup, const Batch *batch) {
    lookup->found = calloc(batch->column_count + 1, sizeof(Found));
    lookup->key_numbers = calloc(batch->column_count + 1, sizeof(int32_t));
    if (!lookup->found || !lookup->key_numbers) return false;
    for (size_t i = 0; i < batch->column_count; i++) {
        const Request *request = &batch->requests[i];
        batch->columns[i].sink.kind = request->kind;
        if (request->source == FROM_RECORD) continue;
        Span key = {request->key.data, request->key.data + request->key.size};
        bool is_list = request->source == FROM_LIST;
        if (keys_find(&lookup->keys, key, is_list) < 0 && !keys_add(&lookup->keys, key, is_list))
            return false;
        lookup->key_numbers[i] = keys_find(&lookup->keys, key, is_list);
    }
    return true;
}

/* Grow each buffer once, to what the first rows suggest, rather than by repeated copying. */
static void extrapolate(Batch *batch, size_t bytes_read, size_t bytes_in_all) {
    double remaining = (double)(bytes_in_all - bytes_read) / (double)(bytes_read + 1);
    for (Column *column = batch->columns; column < batch->columns + batch->column_count; column++) {
        Buffer *values = &column->sink.values;
        buffer_reserve(values, (size_t)((double)values->size * remaining * 1.125) + 4096);
        Buffer *others[] = {&column->sink.sizes, &column->counts, &column->steps, &column->present};
        for (int i = 0; i < 4; i++)
            if (others[i]->size) buffer_reserve(others[i], batch->rows * (i < 3 ? 8 : 1));
    }
}

static Status read_places(Batch *batch, Lookup *lookup, const Place *places, size_t total) {
    Buffer record = {0};
    Status status = OK;
    for (size_t row = 0, done = 0; status == OK && row < batch->rows; row++) {
        size_t ahead = row + 2;
        if (ahead < batch->rows && row % PREFETCH_ROWS == 0)
            places_prefetch_pages(&places[ahead], MIN(PREFETCH_ROWS, batch->rows - ahead));
        if (ahead < batch->rows) place_prefetch(&places[ahead]);
        if (row == SAMPLE_ROWS) extrapolate(batch, done, total);
        size_t length = places[row].entry.length;
        batch->failed_row = row;
        lookup->row = row + 1;
        done += length + FRAMING_SIZE;
        if (!buffer_reserve(&record, length)) status = NO_MEMORY;
        else if ((status = place_read(&places[row], record.data)) == OK)
            status = add_row(batch, lookup, (Span){record.data, record.data + length});
    }
    buffer_free(&record);
    return status;
}

Status batch_read(Batch *batch, Shards *shards) {
    Lookup lookup = {0};
    Place *places = malloc((batch->rows + 1) * sizeof(Place));
    Status status = places && prepare_lookup(&lookup, batch) ? OK : NO_MEMORY;
    size_t total = 0;
    for (size_t row = 0; status == OK && row < batch->rows; row++) {
        batch->failed_row = row;
        status = shards_locate(shards, batch->numbers[row], &places[row]);
        if (status != OK) break;
        total += places[row].entry.length + FRAMING_SIZE;
        const Span *copy = batch->copies ? &batch->copies[row] : NULL;
        if (copy && copy->at && (size_t)(copy->end - copy->at) == places[row].entry.length)
            places[row].copy = copy->at;
    }
    if (status == OK) {
        long began = shards_begin_reads(shards, places, batch->rows);
        status = read_places(batch, &lookup, places, total);
        shards_end_reads(shards, began);
    }
    free(places);
    free(lookup.found);
    free(lookup.key_numbers);
    keys_free(&lookup.keys);
    return status;
}

/* Pad short bytes values to one size, if none ends in a zero: NumPy makes objects of those
 * fastest. */
static bool pad_bytes(Column *column) {
    Sink *sink = &column->sink;
    const uint64_t *sizes = (const uint64_t *)sink->sizes.data;
    size_t count = sink->sizes.size / 8, widest = 0, end = 0;
    for (size_t i = 0; i < count; i++) {
        end += sizes[i];
        if (sizes[i] > widest) widest = sizes[i];
        if (widest > MAX_PADDED_SIZE || (end && !sink->values.data[end - 1])) return true;
    }
    if (!widest) return true;
    if (count * widest != end) {
        Buffer padded = {0};
        if (!buffer_reserve(&padded, count * widest)) return false;
        const uint8_t *value = sink->values.data;
        /* Whole words, whose excess the next value or the slack absorbs. */
        for (size_t i = 0; i < count; value += sizes[i++], padded.size += widest) {
            for (size_t at = 0; at < widest; at += 8) {
                uint64_t left = sizes[i] > at ? sizes[i] - at : 0;
                uint64_t keep = left >= 8 ? UINT64_MAX : ((uint64_t)1 << 8 * left) - 1;
                uint64_t word = load64(value + at) & keep;
                memcpy(padded.data + padded.size + at, &word, 8);
            }
        }
        buffer_free(&sink->values);
        sink->values = padded;
    }
    column->padded_size = widest;
    return true;
}

bool column_finish(Column *column, const Request *request, bool compact) {
    bool is_bytes = request->kind == KIND_BYTES;
    bool has_steps = request->source == FROM_LIST && request->keep_steps;
    if (is_bytes && compact && !pad_bytes(column)) return false;
    bool has_integers[] = {request->kind == KIND_INT64, is_bytes && !column->padded_size,
                           request->width < 0, has_steps};
    char *codes = column->codes;
    codes[0] = is_bytes ? 'B' : 'f';
    for (int part = 0; part < 4; part++)
        if (has_integers[part])
            codes[part] = compact ? integers_narrow(column_part(column, part)) : 'q';
    codes[4] = request->width >= 0 && !request->required && !has_steps ? '?' : 0;
    return true;
}

void column_free(Column *column) {
    for (int part = 0; part < COLUMN_PARTS; part++) buffer_free(column_part(column, part));
    *column = (Column){0};
}
