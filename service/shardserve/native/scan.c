#include "scan.h"

#include "checksum.h"

#define NO_RANGE ((Range){UINT64_MAX, 0})

INLINE void widen(Range *range, uint64_t least, uint64_t greatest) {
    if (least < range->least) range->least = least;
    if (greatest > range->greatest) range->greatest = greatest;
}

INLINE void add_tally(FeatureTally *feature, Tally tally) {
    (tally.count ? feature->filled : feature->empty)[tally.kind]++;
    widen(&feature->length, (uint64_t)tally.count, (uint64_t)tally.count);
    widen(&feature->size, tally.least_size, tally.greatest_size);
}

INLINE Status tally_context(FeatureTally *feature, const Entry *entry) {
    Tally tally = NEW_TALLY;
    Status status = read_context(*entry, &tally, NULL);
    if (status == OK && tally.kind != KIND_NONE) {
        feature->present++;
        add_tally(feature, tally);
    }
    return status;
}

static Status tally_list(FeatureTally *feature, Entry entry) {
    FeatureTally updated = *feature; /* A malformed list counts for nothing. */
    Status status = OK;
    uint64_t steps = 0;
    for (Span step; status == OK && next_step(&entry, &step, &status); steps++) {
        Tally tally = NEW_TALLY;
        status = read_feature(step, &tally, NULL);
        add_tally(&updated, tally);
    }
    updated.present++;
    widen(&updated.steps, steps, steps);
    if (status == OK) *feature = updated;
    return status;
}

static bool add_feature(Scanner *scanner, const Entry *entry) {
    if (!buffer_reserve(&scanner->features, sizeof(FeatureTally))) return false;
    const KeySlot *slot = keys_add(&scanner->keys, entry->key, entry->is_list);
    if (!slot) return false;
    FeatureTally feature = {.key_start = slot->start, .key_size = slot->size,
                            .is_list = entry->is_list,
                            .length = NO_RANGE, .steps = NO_RANGE, .size = NO_RANGE};
    return buffer_append(&scanner->features, &feature, sizeof feature);
}

INLINE bool collect(void *entries, const Entry *entry) {
    return buffer_append(entries, entry, sizeof *entry);
}

static Status tally_record(Scanner *scanner, Span record) {
    Outline outline;
    scanner->entries.size = 0;
    Status status = walk_example(record, &outline, collect, &scanner->entries);
    if (status != OK) return status;
    const Entry *entries = (const Entry *)scanner->entries.data;
    size_t count = scanner->entries.size / sizeof(Entry), valueless = 0;
    while (valueless < count && !entries[valueless].has_value) valueless++;
    scanner->with_lists += outline.has_lists;
    if (valueless == count) { /* Other protos often parse, but not into keys with values. */
        scanner->unfamiliar += count || outline.has_unknown;
        return OK;
    }

    scanner->examples++;
    while (count--) { /* Backwards, as the last of a repeated key wins. */
        const Entry *entry = &entries[count];
        int32_t number = keys_find(&scanner->keys, entry->key, entry->is_list);
        if (UNLIKELY(number < 0)) {
            if (scanner->keys.count == scanner->max_keys) {
                scanner->keys_overflowed = true;
                continue;
            }
            number = (int32_t)scanner->keys.count;
            if (!add_feature(scanner, entry)) return NO_MEMORY;
        }
        FeatureTally *feature = (FeatureTally *)scanner->features.data + number;
        if (feature->last_record == scanner->examples) continue;
        feature->last_record = scanner->examples;
        status = entry->is_list ? tally_list(feature, *entry) : tally_context(feature, entry);
        feature->malformed += status != OK;
    }
    return OK;
}

INLINE bool is_header(const uint8_t *at) {
    return load64(at) <= MAX_RECORD_SIZE && checksum_masked(at, 8) == load32(at + 8);
}

Stop scanner_scan(Scanner *scanner, Span *data, uint64_t offset, Buffer *index) {
    while (span_size(*data) >= HEADER_SIZE) {
        if (!is_header(data->at)) return STOP_HEADER;
        size_t length = load64(data->at);
        if (length + FRAMING_SIZE > span_size(*data)) break;
        Span record = {data->at + HEADER_SIZE, data->at + HEADER_SIZE + length};
        IndexEntry entry = {offset, (uint32_t)length, load32(record.end)};
        if (checksum_masked(record.at, length) != entry.checksum) return STOP_PAYLOAD;

        Status status = tally_record(scanner, record);
        if (status == MALFORMED && scanner->examples_only) return STOP_NOT_EXAMPLE;
        scanner->malformed += status == MALFORMED;
        if (status == NO_MEMORY || !buffer_append(index, &entry, sizeof entry))
            return STOP_NO_MEMORY;
        data->at += length + FRAMING_SIZE;
        offset += length + FRAMING_SIZE;
    }
    return STOP_NEED_MORE;
}

void scanner_free(Scanner *scanner) {
    keys_free(&scanner->keys);
    buffer_free(&scanner->features);
    buffer_free(&scanner->entries);
}

int64_t find_header(Span data) {
    for (const uint8_t *at = data.at; data.end - at >= HEADER_SIZE; at++)
        if (is_header(at)) return at - data.at;
    return -1;
}
