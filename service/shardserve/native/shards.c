#define _GNU_SOURCE
#include "shards.h"

#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checksum.h"

#define COLD_BATCHES 4
#define PREFETCH_BYTES 4096
/* Linux cuts advice to the device's read-ahead, which may be this little. */
#define ADVICE_BYTES (128 << 10)
/* Asking for so much costs little beside copying it, and faulting it in page by page a lot. */
#define LARGE_RECORD_BYTES (1 << 20)
#define OFFSET_MASK 0x9E3779B97F4A7C15u /* See catalog/index.py. */
#define MAX_OFFSET ((uint64_t)1 << 50)
#define PAGE_BYTES 4096

static atomic_long maps_in_use;
static _Thread_local sigjmp_buf *volatile guard;
static struct sigaction displaced;

static void on_bus_error(int number) {
    if (guard) siglongjmp(*guard, 1);
    /* Not ours. The displaced handler gets one turn, in case it passes the signal back. */
    sigaction(number, &displaced, NULL);
    displaced = (struct sigaction){.sa_handler = SIG_DFL};
    raise(number);
}

void shards_install_guard(void) {
    /* SA_NODEFER leaves the signal mask alone, so sigsetjmp need not save it. */
    struct sigaction ours = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER}, before;
    if (!sigaction(SIGBUS, &ours, &before) && before.sa_handler != on_bus_error) displaced = before;
}

static bool copy_guarded(void *out, const uint8_t *mapped, size_t size) {
    sigjmp_buf landing;
    if (sigsetjmp(landing, 0)) {
        guard = NULL;
        return false;
    }
    guard = &landing;
    atomic_signal_fence(memory_order_seq_cst);
    memcpy(out, mapped, size);
    atomic_signal_fence(memory_order_seq_cst);
    guard = NULL;
    return true;
}

static bool copy_unmapped(uint8_t *out, const char *path, uint64_t offset, size_t size) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return false;
    size_t done = 0;
    while (done < size) {
        ssize_t got = pread(descriptor, out + done, size - done, (off_t)(offset + done));
        if (got > 0) done += (size_t)got;
        else if (got == 0 || errno != EINTR) break;
    }
    close(descriptor);
    return done == size;
}

INLINE bool is_mapped(const File *file, uint64_t offset, size_t size) {
    return file->map && offset <= file->size && size <= file->size - offset;
}

static bool file_read(const File *file, uint64_t offset, size_t size, void *out) {
    if (!file->map) return copy_unmapped(out, file->path, offset, size);
    return is_mapped(file, offset, size) && copy_guarded(out, file->map + offset, size);
}

static void map_if_allowed(File *file) {
    if (maps_in_use >= file->max_maps || !atomic_exchange(&file->max_maps, 0)) return;
    int descriptor = open(file->path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return;
    struct stat status;
    if (!fstat(descriptor, &status) && status.st_size > 0) {
        void *map = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
        if (map != MAP_FAILED) {
            file->size = (size_t)status.st_size;
            madvise(map, file->size, MADV_RANDOM); /* Read-ahead would fetch mostly strangers. */
            file->map = map;
            maps_in_use++;
        }
    }
    close(descriptor);
}

void file_open(File *file, char *path, long max_maps) {
    *file = (File){.path = path, .max_maps = max_maps};
    map_if_allowed(file);
}

static void file_close(File *file) {
    if (file->map) {
        munmap((void *)file->map, file->size);
        maps_in_use--;
    }
    free(file->path);
}

void shards_free(Shards *shards) {
    for (size_t i = 0; i < shards->count; i++) {
        file_close(&shards->shards[i].data);
        file_close(&shards->shards[i].index);
    }
    free(shards->shards);
    free(shards->starts);
}

Status shards_locate(const Shards *shards, int64_t number, Place *place) {
    if (number < 0 || number >= shards->starts[shards->count]) return NO_RECORD;
    size_t first = 0;
    for (size_t count = shards->count; count > 1; count -= count / 2)
        first += shards->starts[first + count / 2] <= number ? count / 2 : 0;
    Shard *shard = &shards->shards[first];
    /* A dataset that has been opened anew gains the maps that its predecessor gives up. */
    if (UNLIKELY(!shard->index.map)) map_if_allowed(&shard->index);
    if (UNLIKELY(!shard->data.map)) map_if_allowed(&shard->data);
    place->shard = shard;
    place->copy = NULL;
    uint64_t own = (uint64_t)(number - shards->starts[first]);
    if (!file_read(&place->shard->index, own * sizeof(IndexEntry), sizeof(IndexEntry), &place->entry))
        return BAD_INDEX;
    place->entry.offset ^= (own + 1) * OFFSET_MASK;
    return place->entry.length <= MAX_RECORD_SIZE && place->entry.offset < MAX_OFFSET ? OK : BAD_INDEX;
}

static long disk_activity(void) {
    struct rusage usage;
#ifdef RUSAGE_THREAD
    if (getrusage(RUSAGE_THREAD, &usage)) return 0;
#else
    if (getrusage(RUSAGE_SELF, &usage)) return 0;
#endif
    return usage.ru_majflt + usage.ru_inblock;
}

static void advise(const File *file, uint64_t start, uint64_t end) {
    if (!is_mapped(file, start, end - start)) return;
    for (start -= start % (uint64_t)getpagesize(); start < end; start += ADVICE_BYTES)
        madvise((void *)(file->map + start), MIN(ADVICE_BYTES, end - start), MADV_WILLNEED);
}

INLINE bool adjoins_next(const Place *place) {
    return place[1].shard == place->shard &&
           place[1].entry.offset == place->entry.offset + place->entry.length + FRAMING_SIZE;
}

long shards_begin_reads(Shards *shards, const Place *places, size_t count) {
    long began = disk_activity();
    bool is_cold = shards->cold > 0;
    for (const Place *place = places, *end = places + count; place < end; place++) {
        if (place->copy || (!is_cold && place->entry.length < LARGE_RECORD_BYTES)) continue;
        uint64_t start = place->entry.offset;
        while (place + 1 < end && adjoins_next(place)) place++;
        advise(&place->shard->data, start, place->entry.offset + HEADER_SIZE + place->entry.length);
    }
    return began;
}

void shards_end_reads(Shards *shards, long began) {
    if (disk_activity() != began) shards->cold = COLD_BATCHES;
    else if (shards->cold > 0) shards->cold--;
}

/* Into the second-level cache, which can wait for more lines at once than the first. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)

void places_prefetch_pages(const Place *places, size_t count) {
    for (const Place *place = places; place < places + count; place++) {
        const File *file = &place->shard->data;
        if (!is_mapped(file, place->entry.offset, HEADER_SIZE + (size_t)place->entry.length)) continue;
        PREFETCH(file->map + place->entry.offset + HEADER_SIZE);
        PREFETCH(file->map + place->entry.offset + HEADER_SIZE + place->entry.length);
    }
}

void place_prefetch(const Place *place) {
    const File *file = &place->shard->data;
    size_t size = MIN(place->entry.length, PREFETCH_BYTES);
    if (!is_mapped(file, place->entry.offset, HEADER_SIZE + size)) return;
    const uint8_t *payload = file->map + place->entry.offset + HEADER_SIZE;
    for (size_t at = 64; at < size; at += 64) PREFETCH(payload + at);
}

/* Whether the bytes that lie at `offset` in their file are all zeros within some page of it. */
static bool has_hole(const uint8_t *data, size_t size, uint64_t offset) {
    static const uint8_t zeros[PAGE_BYTES];
    for (size_t at = 0, run; at < size; at += run) {
        run = MIN(size - at, PAGE_BYTES - (offset + at) % PAGE_BYTES);
        if (!memcmp(data + at, zeros, run)) return true;
    }
    return false;
}

Status place_read(const Place *place, uint8_t *out) {
    IndexEntry entry = place->entry;
    uint64_t start = entry.offset + HEADER_SIZE;
    if (UNLIKELY(place->copy != NULL)) memcpy(out, place->copy, entry.length);
    else if (!file_read(&place->shard->data, start, entry.length, out)) return MISSING;
    if (LIKELY(checksum_masked(out, entry.length) == entry.checksum)) return OK;
    return has_hole(out, entry.length, start) ? MISSING : BAD_CHECKSUM;
}
