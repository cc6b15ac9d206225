/* Activity buffers: asking for them, filling them, and giving them back.
 *
 * A full buffer goes back from a thread of CUPTI's own once its work has ended, the newest first. A flush gives
 * back the rest from the caller's thread. Either way the records are put out of order. */
#include <signal.h>
#include <stdlib.h>
#include <sys/param.h>

#include "tool.h"

enum { MAX_RECORD = 512, SHUFFLED_RUN = 8, GUARD = 16 };

typedef struct {
    uint32_t size;
    uint64_t ready;
} Entry;

typedef struct Buffer {
    struct Buffer *next;
    uint8_t *bytes;
    size_t size, used, max_records, count, capacity;
    Entry *entries;
    uint64_t ready;
    /* The thread that fills it, or 0 for every thread. */
    uint64_t owner;
    bool full;
    /* The first bytes as written. Freeing the buffer overwrites them there. */
    uint8_t guard[GUARD];
} Buffer;

/* Held while a buffer is asked for, as the real lock is. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
/* Held while buffers are given back, so that a flush waits for those already on their way. */
static pthread_mutex_t delivery = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t filled = PTHREAD_COND_INITIALIZER;

static CUpti_BuffersCallbackRequestFunc _Atomic request;
static CUpti_BuffersCallbackCompleteFunc complete;
static Buffer *held;
static size_t full_count, dropped, to_drop;
static uint8_t zeroed, per_thread = CUDA_VERSION >= 13000;

bool sim_has_buffers(void) { return request; }

static Buffer *ask(uint64_t owner) {
    uint8_t *bytes = NULL;
    size_t size = 0, max_records = SIZE_MAX;
    sim_no_flush++;
    request(&bytes, &size, &max_records);
    sim_no_flush--;
    if (!bytes || !size) {
        SIM_REQUIRE(CUDA_VERSION >= 12090, "a request for a buffer was declined, which can crash CUPTI before 12.9");
        return NULL;
    }
    SIM_REQUIRE((uintptr_t)bytes % 8 == 0, "an activity buffer is not aligned to 8 bytes");
    SIM_REQUIRE(max_records != SIZE_MAX, "maxNumRecords was not written");
    for (Buffer *other = held; other; other = other->next)
        SIM_REQUIRE(bytes + size <= other->bytes || other->bytes + other->size <= bytes, "CUPTI was given a buffer that it still holds");
    Buffer *buffer = malloc(sizeof *buffer);
    *buffer = (Buffer){held, bytes, size, .max_records = max_records ?: SIZE_MAX, .owner = owner};
    sim_live("activity buffer", 1);
    return held = buffer;
}

static void close_buffer(Buffer *buffer) {
    buffer->full = true;
    full_count++;
    pthread_cond_signal(&filled);
}

/* This thread's buffer, if it has or can get one with room. */
static Buffer *with_room(size_t size) {
    static _Atomic uint64_t threads;
    static _Thread_local uint64_t thread;
    uint64_t owner = per_thread ? thread ?: (thread = ++threads) : 0;
    Buffer *buffer = held;
    while (buffer && (buffer->full || buffer->owner != owner)) buffer = buffer->next;
    if (buffer && buffer->used + size <= buffer->size && buffer->count < buffer->max_records) return buffer;
    if (buffer) close_buffer(buffer);
    buffer = ask(owner);
    if (!buffer || size <= buffer->size) return buffer;
    close_buffer(buffer);
    return NULL;
}

void sim_record(const void *record, size_t size, uint64_t ready) {
    static const uint8_t ZEROES[MAX_RECORD];
    SIM_LOCK(lock);
    if (!request) return;
    Buffer *buffer = to_drop ? NULL : with_room(size);
    if (!buffer) {
        to_drop -= to_drop > 0;
        dropped++;
        return;
    }
    uint8_t *at = buffer->bytes + buffer->used;
    SIM_REQUIRE(!zeroed || !memcmp(at, ZEROES, size), "buffers were declared zeroed, and one is not");
    memcpy(at, record, size);
    if (!buffer->used) memcpy(buffer->guard, at, GUARD);
    if (buffer->count == buffer->capacity)
        buffer->entries = reallocarray(buffer->entries, buffer->capacity = 2 * buffer->capacity + 64, sizeof(Entry));
    buffer->entries[buffer->count++] = (Entry){size, ready};
    buffer->used += size;
    buffer->ready = MAX(buffer->ready, ready);
}

void sim_strand_records(void) {
    SIM_LOCK(lock);
    uint64_t now = sim_now();
    for (Buffer *buffer = held; buffer; buffer = buffer->next)
        for (Entry *entry = buffer->entries; entry < buffer->entries + buffer->count; entry++)
            if (entry->ready > now) buffer->ready = entry->ready = SIM_NEVER;
}

/* Reverses each run of records, and blanks the times of those whose work has not ended. */
static void finish(Buffer *buffer, uint64_t now) {
    _Alignas(8) uint8_t run[SHUFFLED_RUN * MAX_RECORD];
    uint8_t *at = buffer->bytes;
    for (size_t first = 0; first < buffer->count; first += SHUFFLED_RUN) {
        size_t length = 0;
        for (Entry *entry = buffer->entries + first; entry < buffer->entries + MIN(first + SHUFFLED_RUN, buffer->count); entry++) {
            uint8_t *copy = memcpy(run + sizeof run - length - entry->size, at + length, entry->size);
            if (entry->ready > now) sim_blank_times((CUpti_Activity *)copy);
            length += entry->size;
        }
        at = mempcpy(at, run + sizeof run - length, length);
    }
}

typedef enum { FULL, FINISHED, ALL } Which;

static Buffer *take(Which which, uint64_t now) {
    SIM_LOCK(lock);
    Buffer *taken = NULL, **last = &taken;
    for (Buffer **link = &held, *buffer; (buffer = *link);) {
        if (which == ALL || (buffer->ready <= now && (buffer->full || which == FINISHED))) {
            *link = buffer->next;
            buffer->next = NULL;
            full_count -= buffer->full;
            *last = buffer;
            last = &buffer->next;
        } else {
            link = &buffer->next;
        }
    }
    return taken;
}

static void give_back(Which which, bool deliver) {
    SIM_LOCK(delivery);
    uint64_t now = sim_now();
    for (Buffer *buffer = take(which, now), *next; buffer; buffer = next) {
        next = buffer->next;
        sim_live("activity buffer", -1);
        if (deliver) {
            SIM_REQUIRE(!buffer->used || !memcmp(buffer->bytes, buffer->guard, GUARD), "a buffer was freed or changed while CUPTI held it");
            finish(buffer, now);
            sim_no_flush++;
            complete(NULL, 0, buffer->bytes, buffer->size, buffer->used);
            sim_no_flush--;
        }
        free(buffer->entries);
        free(buffer);
    }
}

static void *work(void *unused) {
    for (;;) {
        pthread_mutex_lock(&lock);
        while (!full_count) pthread_cond_wait(&filled, &lock);
        pthread_mutex_unlock(&lock);
        give_back(FULL, true);
        nanosleep(&(struct timespec){0, 200000}, NULL);
    }
    return NULL;
}

static void start_worker(void) {
    pthread_t worker;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    SIM_REQUIRE(!pthread_create(&worker, NULL, work, NULL), "cannot start CUPTI's thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(worker);
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc on_request, CUpti_BuffersCallbackCompleteFunc on_complete) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    SIM_CUPTI_CALL();
    if (!on_request || !on_complete) return CUPTI_ERROR_INVALID_PARAMETER;
    SIM_TRY(sim_check_driver());
    pthread_once(&once, start_worker);
    SIM_LOCK(lock);
    complete = on_complete;
    request = on_request;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    SIM_CUPTI_CALL();
    SIM_REQUIRE(!sim_no_flush, "a flush was made from a buffer, resource or synchronise callback");
    if (!request) return CUPTI_ERROR_INVALID_OPERATION;
    give_back(flag & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED ? ALL : FINISHED, true);
    return CUPTI_SUCCESS;
}

/* A periodic flush gives back only full buffers, and those are never kept waiting here. */
CUptiResult cuptiActivityFlushPeriod(uint32_t milliseconds) {
    SIM_CUPTI_CALL();
    return CUPTI_SUCCESS;
}

void sim_end_buffers(bool deliver) {
    pthread_mutex_lock(&lock);
    request = NULL;
    pthread_mutex_unlock(&lock);
    give_back(ALL, deliver);
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    SIM_CUPTI_CALL();
    SIM_LOCK(lock);
    *count = dropped;
    dropped = 0;
    return CUPTI_SUCCESS;
}

/* Loses the next records, as a full device buffer does. */
void sim_drop_records(size_t count) {
    SIM_LOCK(lock);
    to_drop += count;
}

static uint8_t *switch_for(CUpti_ActivityAttribute attribute) {
#if CUDA_VERSION >= 12060
    if (attribute == CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER) return &per_thread;
#endif
    return attribute == CUPTI_ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER ? &zeroed : NULL;
}

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t *size, void *value) {
    SIM_CUPTI_CALL();
    uint8_t *setting = switch_for(attribute);
    /* Device buffers are not simulated, so their sizes change nothing. */
    if (!setting) return attribute <= CUPTI_ACTIVITY_ATTR_MEM_ALLOCATION_TYPE_HOST_PINNED ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
    if (*size < sizeof *setting) return CUPTI_ERROR_PARAMETER_SIZE_NOT_SUFFICIENT;
    SIM_LOCK(lock);
    SIM_REQUIRE(setting != &per_thread || !request || per_thread == *(uint8_t *)value,
                "per-thread buffers were switched after the buffer callbacks were registered");
    *setting = *(uint8_t *)value;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetAttribute(CUpti_ActivityAttribute attribute, size_t *size, void *value) {
    SIM_CUPTI_CALL();
    uint8_t *setting = switch_for(attribute);
    if (!setting) return CUPTI_ERROR_INVALID_PARAMETER;
    if (*size < sizeof *setting) return CUPTI_ERROR_PARAMETER_SIZE_NOT_SUFFICIENT;
    *size = sizeof *setting;
    *(uint8_t *)value = *setting;
    return CUPTI_SUCCESS;
}
