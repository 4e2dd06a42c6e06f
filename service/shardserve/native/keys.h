/* A table that numbers feature keys 0, 1, 2... in order of arrival. */
#ifndef SHARDSERVE_KEYS_H
#define SHARDSERVE_KEYS_H

#include "base.h"

typedef struct {
    uint64_t hash;
    size_t start;  /* In `Keys.text`. */
    uint32_t size;
    int32_t taken; /* The key's number plus one; zero in a free slot. */
} KeySlot;

typedef struct {
    KeySlot *slots;
    size_t capacity, count;
    Buffer text;
} Keys;

/* Keys of up to seven bytes hash to distinct values, so they need no comparison. */
INLINE uint64_t key_hash(Span key, bool is_list) {
    uint64_t hash = 0;
    for (; span_size(key) >= 8; key.at += 8) {
        hash = (hash ^ load64(key.at)) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 32;
    }
    uint64_t tail = load64(key.at) & (((uint64_t)1 << 8 * span_size(key)) - 1);
    return (hash ^ tail ^ (uint64_t)is_list << 56) * 0x9e3779b97f4a7c15u;
}

INLINE KeySlot *keys_probe(const Keys *keys, Span key, uint64_t hash) {
    size_t size = span_size(key);
    for (size_t at = hash >> (__builtin_clzll(keys->capacity) + 1);; at++) {
        KeySlot *slot = &keys->slots[at & (keys->capacity - 1)];
        if (slot->hash == hash && slot->size == size &&
            (size < 8 || !memcmp(keys->text.data + slot->start, key.at, size)))
            return slot;
        if (!slot->taken) return slot;
    }
}

/* The key's number, or -1. */
INLINE int32_t keys_find(const Keys *keys, Span key, bool is_list) {
    return keys->count ? keys_probe(keys, key, key_hash(key, is_list))->taken - 1 : -1;
}

/* Number a key that is not there yet. Returns its slot, or NULL when out of memory. */
static inline const KeySlot *keys_add(Keys *keys, Span key, bool is_list) {
    if (8 * keys->count >= keys->capacity) { /* Sparse, as each collision is a missed branch. */
        Keys grown = *keys;
        grown.capacity = keys->capacity ? 2 * keys->capacity : 64;
        if (!(grown.slots = calloc(grown.capacity, sizeof(KeySlot)))) return NULL;
        for (size_t i = 0; i < keys->capacity; i++) {
            KeySlot old = keys->slots[i];
            if (!old.taken) continue;
            const uint8_t *text = keys->text.data + old.start;
            *keys_probe(&grown, (Span){text, text + old.size}, old.hash) = old;
        }
        free(keys->slots);
        *keys = grown;
    }
    uint64_t hash = key_hash(key, is_list);
    size_t start = keys->text.size;
    if (!buffer_append(&keys->text, key.at, span_size(key))) return NULL;
    KeySlot *slot = keys_probe(keys, key, hash);
    *slot = (KeySlot){hash, start, (uint32_t)span_size(key), (int32_t)++keys->count};
    return slot;
}

static inline void keys_free(Keys *keys) {
    free(keys->slots);
    buffer_free(&keys->text);
}

#endif
