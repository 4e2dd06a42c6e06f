/* The decode cache's index and allocator.
 *
 * The memory is divided into blocks, the unit of eviction. Each workload appends entries, which
 * may span blocks, at a cursor of its own. A clock ticks whenever blocks are claimed, and a
 * reference is an offset with the time of its writing, so it is valid while no block under it has
 * been claimed since. Readers take no lock: they check that before and after reading.
 *
 * A process may be killed at any instruction. An entry becomes visible by one store, after its
 * bytes. The lock, held only to allocate, and the record of each write in progress, which keeps
 * its blocks from being claimed, hold a process id and are void once that process is gone. */
#include "pixel_cache.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#include "shake.h"

#define BLOCKS 256
#define WORKLOADS 1024
#define WRITERS 256
#define PROBES 16
#define MIN_SLOTS 1024
#define BYTES_PER_SLOT 1024 /* Of the budget. */
#define ALIGNMENT 64        /* Of entries, and the room for each one's header. */
#define OFFSET_BITS 34
#define LAST_TIME ((1u << (64 - OFFSET_BITS)) - 1)
#define SECRET_BYTES 4096
#define LOCK_TRIES 500
#define IDLE_SECONDS 3600
#define EAGER_BYTES (16 << 20)

/* Its ages are counted in look-ups. Batches may race to update them, which only blurs them. */
typedef struct {
    _Atomic uint64_t name, cursor;
    _Atomic int64_t last_lookup, last_second, longest_absence;
    _Atomic size_t refused_size; /* The least that found no room, since its last batch began. */
} Workload;

typedef struct {
    _Atomic uint32_t claimed_at, owner; /* A time of zero is never. */
    uint32_t images;
} Block;

typedef struct {
    _Atomic pid_t process;
    uint32_t first_block, end_block;
} Writer;

struct CacheTables {
    uint64_t secret[SECRET_BYTES / 8];
    Block blocks[BLOCKS];
    Workload workloads[WORKLOADS];
    Writer writers[WRITERS];
    _Atomic pid_t lock;
    _Atomic uint32_t clock;
    _Atomic int64_t lookups;
    _Atomic size_t bytes_stored;
};

typedef struct {
    CacheKey key;
    size_t size, height, width;
} Header;

_Static_assert(sizeof(CacheTables) + 10 * MIN_SLOTS + ALIGNMENT <= CACHE_TABLE_BYTES, "");

static size_t divide_up(size_t size, size_t unit) { return (size + unit - 1) / unit; }
static size_t aligned(size_t size) { return divide_up(size, ALIGNMENT) * ALIGNMENT; }

static uint64_t reference_to(size_t offset, uint64_t time) {
    return time << OFFSET_BITS | offset / ALIGNMENT;
}

static size_t offset_of(uint64_t reference) { return reference % (1ull << OFFSET_BITS) * ALIGNMENT; }

bool cache_open(Cache *cache, uint8_t *memory, size_t size, uint32_t workload, uint64_t form) {
    if (size <= CACHE_TABLE_BYTES || workload >= WORKLOADS || (uintptr_t)memory % 8) return false;
    size_t budget = MIN(size - CACHE_TABLE_BYTES, ((size_t)ALIGNMENT << OFFSET_BITS) - 1);
    size_t slots = MIN_SLOTS + budget / BYTES_PER_SLOT, room = budget - 10 * (slots - MIN_SLOTS);
    size_t block_size = aligned(divide_up(room, BLOCKS));
    uint8_t *index = memory + sizeof(CacheTables);
    *cache = (Cache){(CacheTables *)memory, (void *)index, (void *)(index + 8 * slots),
                     memory + aligned(sizeof(CacheTables) + 10 * slots),
                     slots, room / block_size, block_size, workload, form};
    return true;
}

/* Keys */

/* NH, the hash of UMAC: without the secret, no two inputs collide with a chance above 2^-64. */
static __uint128_t hash_part(const uint8_t *at, size_t size, const uint64_t *secret) {
    __uint128_t sum = 0;
    for (; size >= 16; at += 16, size -= 16, secret += 2)
        sum += (__uint128_t)(load64(at) + secret[0]) * (load64(at + 8) + secret[1]);
    uint8_t last[16] = {0};
    return size ? sum + hash_part(memcpy(last, at, size), 16, secret) : sum;
}

CacheKey cache_key(const Cache *cache, Span encoded) {
    size_t size = span_size(encoded);
    uint64_t opening[] = {cache->form, size, cache->tables->secret[0], cache->tables->secret[1]};
    Shake shake = {0};
    shake_absorb(&shake, opening, sizeof opening);
    for (size_t at = 0; at < size; at += SECRET_BYTES) {
        __uint128_t sum = hash_part(encoded.at + at, MIN(size - at, SECRET_BYTES), cache->tables->secret);
        shake_absorb(&shake, &sum, sizeof sum);
    }
    CacheKey key;
    shake_digest(&shake, &key, sizeof key);
    return key;
}

/* Reading */

static bool is_valid(const Cache *cache, uint64_t reference, size_t size) {
    size_t start = offset_of(reference);
    atomic_thread_fence(memory_order_acquire);
    for (size_t i = start / cache->block_size; i * cache->block_size < start + size; i++)
        if (cache->tables->blocks[i].claimed_at > reference >> OFFSET_BITS) return false;
    return true;
}

static bool read_header(const Cache *cache, uint64_t reference, Header *header) {
    memcpy(header, cache->blocks + offset_of(reference), sizeof *header);
    return is_valid(cache, reference, ALIGNMENT) && is_valid(cache, reference, ALIGNMENT + header->size);
}

static _Atomic uint64_t *slot_of(const Cache *cache, CacheKey key, size_t probe) {
    return &cache->slots[(key.words[0] + probe) % cache->slot_count];
}

bool cache_find(const Cache *cache, CacheKey key, CacheEntry *entry) {
    Header header;
    uint64_t reference;
    for (size_t probe = 0; probe < PROBES && (reference = *slot_of(cache, key, probe)); probe++) {
        if (!read_header(cache, reference, &header) || memcmp(&header.key, &key, sizeof key)) continue;
        size_t start = offset_of(reference), end = start + ALIGNMENT + header.size;
        for (size_t i = start / cache->block_size; i * cache->block_size < end; i++) {
            Block *block = &cache->tables->blocks[i];
            if (block->owner != cache->workload) block->owner = cache->workload;
        }
        *entry = (CacheEntry){cache->blocks + start + ALIGNMENT, header.size, header.height,
                              header.width, reference};
        return true;
    }
    return false;
}

bool cache_is_intact(const Cache *cache, const CacheEntry *entry) {
    return is_valid(cache, entry->reference, ALIGNMENT + entry->size);
}

/* Workloads */

/* Counted so that zero is long ago. */
static int64_t present_second(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + IDLE_SECONDS;
}

/* A new one takes the place of the least recent among those probed. */
static Workload *find_workload(Workload *workloads, uint64_t name) {
    Workload *oldest = &workloads[name % WORKLOADS];
    for (size_t probe = 0; probe < PROBES; probe++) {
        Workload *workload = &workloads[(name + probe) % WORKLOADS];
        if (workload->name == name) return workload;
        if (workload->last_lookup < oldest->last_lookup) oldest = workload;
    }
    oldest->name = name;
    oldest->last_second = 0;
    return oldest;
}

uint32_t cache_begin_batch(const Cache *cache, uint64_t name, int64_t lookups) {
    CacheTables *tables = cache->tables;
    Workload *workload = find_workload(tables->workloads, name);
    int64_t before = atomic_fetch_add(&tables->lookups, lookups), now = present_second();
    int64_t absence = before - workload->last_lookup, longest = workload->longest_absence;
    workload->longest_absence = now - workload->last_second < IDLE_SECONDS ? MAX(absence, longest) : 0;
    workload->last_lookup = before + lookups;
    workload->last_second = now;
    workload->refused_size = SIZE_MAX;
    return (uint32_t)(workload - tables->workloads);
}

static bool is_idle(const CacheTables *tables, const Workload *workload, int64_t images, int64_t now) {
    int64_t absence = tables->lookups - workload->last_lookup;
    return now - workload->last_second >= IDLE_SECONDS ||
           (absence > images && absence > 2 * workload->longest_absence);
}

/* Admission */

static uint16_t tag_of(CacheKey key) { return (uint16_t)(key.words[1] % UINT16_MAX + 1); }

bool cache_wants(const Cache *cache, CacheKey key, Span encoded, size_t size) {
    bool is_jpeg = span_size(encoded) >= 2 && !memcmp(encoded.at, "\xff\xd8", 2);
    return size < cache->tables->workloads[cache->workload].refused_size &&
           (!is_jpeg || cache->is_eager || cache->tables->bytes_stored + size <= EAGER_BYTES ||
            cache->seen[key.words[0] % cache->slot_count] == tag_of(key));
}

void cache_note(const Cache *cache, CacheKey key) {
    cache->seen[key.words[0] % cache->slot_count] = tag_of(key);
}

/* Writing */

static bool is_gone(pid_t process) { return kill(process, 0) < 0 && errno == ESRCH; }

/* Gives up on a holder that has been stopped, since no image has to be stored. */
static bool lock(CacheTables *tables, pid_t self) {
    for (int try = 0; try < LOCK_TRIES; try++) {
        pid_t holder = 0;
        if (atomic_compare_exchange_strong(&tables->lock, &holder, self)) return true;
        if (is_gone(holder)) atomic_compare_exchange_strong(&tables->lock, &holder, 0);
        else nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
    }
    return false;
}

static bool is_writing(Writer *writer) {
    pid_t process = writer->process;
    if (process && is_gone(process)) writer->process = 0;
    return writer->process;
}

static Writer *free_writer(Writer *writers) {
    for (Writer *writer = writers; writer < writers + WRITERS; writer++)
        if (!writer->process) return writer;
    for (Writer *writer = writers; writer < writers + WRITERS; writer++)
        if (!is_writing(writer)) return writer;
    return NULL;
}

/* Which blocks may be claimed: those never used, and if `evicting`, those of idle workloads. */
static void find_available(const Cache *cache, bool evicting, bool available[BLOCKS]) {
    CacheTables *tables = cache->tables;
    int64_t images = 0, now = present_second();
    for (size_t i = 0; i < cache->block_count; i++) images += tables->blocks[i].images;
    for (size_t i = 0; i < cache->block_count; i++) {
        uint32_t owner = tables->blocks[i].owner;
        available[i] = !tables->blocks[i].claimed_at ||
                       (evicting && owner != cache->workload &&
                        is_idle(tables, &tables->workloads[owner], images, now));
    }
    for (Writer *writer = tables->writers; evicting && writer < tables->writers + WRITERS; writer++)
        if (is_writing(writer))
            for (size_t i = writer->first_block; i < writer->end_block; i++) available[i] = false;
}

/* A start within a block is a cursor's, and that block needs no claiming. */
static bool fits_at(const Cache *cache, const bool available[BLOCKS], size_t start, size_t size) {
    size_t end = divide_up(start + size, cache->block_size);
    for (size_t i = divide_up(start, cache->block_size); i < end; i++)
        if (i >= cache->block_count || !available[i]) return false;
    return true;
}

/* At the cursor, which `start` holds, if possible. */
static bool find_room(const Cache *cache, size_t size, size_t *start) {
    bool available[BLOCKS] = {0};
    if (fits_at(cache, available, *start, size)) return true;
    for (int evicting = 0; evicting < 2 && cache->tables->clock < LAST_TIME; evicting++) {
        find_available(cache, evicting, available);
        if (fits_at(cache, available, *start, size)) return true;
        for (size_t i = 0; i < cache->block_count; i++)
            if (fits_at(cache, available, i * cache->block_size, size)) {
                *start = i * cache->block_size;
                return true;
            }
    }
    return false;
}

/* With the lock held. Returns a reference to `size` bytes, or zero. */
static uint64_t allocate(const Cache *cache, size_t size, Writer *writer) {
    CacheTables *tables = cache->tables;
    Workload *workload = &tables->workloads[cache->workload];
    size_t block_size = cache->block_size, start = offset_of(workload->cursor);
    if (start % block_size && !is_valid(cache, workload->cursor, 1)) start = 0;
    if (!find_room(cache, size, &start)) {
        workload->refused_size = size - ALIGNMENT;
        return 0;
    }
    size_t first_claimed = divide_up(start, block_size), end = divide_up(start + size, block_size);
    if (first_claimed < end) atomic_fetch_add(&tables->clock, 1);
    uint32_t time = tables->clock;
    for (size_t i = first_claimed; i < end; i++) {
        tables->blocks[i].claimed_at = time;
        tables->blocks[i].images = 0;
    }
    for (size_t i = start / block_size; i < end; i++) tables->blocks[i].owner = cache->workload;
    tables->blocks[start / block_size].images++;
    workload->cursor = reference_to(aligned(start + size), time);
    writer->first_block = (uint32_t)(start / block_size);
    writer->end_block = (uint32_t)end;
    return reference_to(start, time);
}

/* One that is empty or out of date; or NULL, as when the key has been stored meanwhile. */
static _Atomic uint64_t *free_slot(const Cache *cache, CacheKey key) {
    Header header;
    for (size_t probe = 0; probe < PROBES; probe++) {
        uint64_t reference = *slot_of(cache, key, probe);
        if (!reference || !read_header(cache, reference, &header)) return slot_of(cache, key, probe);
        if (!memcmp(&header.key, &key, sizeof key)) break;
    }
    return NULL;
}

void cache_store(const Cache *cache, CacheKey key, const CacheEntry *entry) {
    CacheTables *tables = cache->tables;
    pid_t self = getpid();
    if (!free_slot(cache, key) || !lock(tables, self)) return;
    Writer *writer = free_writer(tables->writers);
    uint64_t reference = writer ? allocate(cache, ALIGNMENT + entry->size, writer) : 0;
    if (reference) writer->process = self;
    tables->lock = 0;
    if (!reference) return;

    atomic_thread_fence(memory_order_seq_cst); /* Whoever sees these bytes must see the claims. */
    uint8_t *start = cache->blocks + offset_of(reference);
    memcpy(start, &(Header){key, entry->size, entry->height, entry->width}, sizeof(Header));
    memcpy(start + ALIGNMENT, entry->data, entry->size);
    _Atomic uint64_t *slot = free_slot(cache, key);
    if (slot) *slot = reference;
    writer->process = 0;
    atomic_fetch_add(&tables->bytes_stored, entry->size);
}
