/* DCGM's profiling module, which the real libdcgm loads for GPUs older than Hopper.
 *
 * It holds the node's counters while anything is watched and it is not paused. NVIDIA's module is closed, so where its
 * behaviour is unknown this one is harsh: an unwatch ends every watch of that connection. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "dcgm_core.h"
#include "nvml_load.h"

enum { MAX_WATCHES = 16384, NOT_HELD = -100, TICK_US = 5000 };

typedef struct {
    unsigned connection, field;
    Entity entity;
    int64_t interval_us, due_us;
} Watch;

typedef struct {
    Core core;
    pthread_mutex_t lock;
    pthread_t sampler;
    bool paused, ending;
    int counters;
    unsigned count;
    Watch watches[MAX_WATCHES];
    Value values[MAX_WATCHES];
} Module;

/* libdcgm shows MIG instances to root alone. Preloading this library gives it the simulated user instead. */
uid_t geteuid(void) { return sim_setting("DENIED", 0) ? 65534 : 0; }

static int64_t now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000ll + now.tv_nsec / 1000;
}

static unsigned gpu_of(Entity entity) { return entity.kind == GPU ? entity.id : entity.id / SIM_MIG_SLOTS; }

static Value measure(const Watch *watch, bool paused, double load, int64_t now) {
    Entity entity = watch->entity;
    bool is_rate = watch->field >= SIM_FIRST_RATE && watch->field <= SIM_LAST_RATE;
    bool blank = paused || watch->field - SIM_FIRST_FIELD >= SIM_FIELD_COUNT || (is_rate && entity.kind != GPU);
    unsigned instance = entity.kind == GPU ? 0 : SIM_FIRST_INSTANCE + entity.id % SIM_MIG_SLOTS;
    double amount = blank ? 0 : SIM_FIELDS[watch->field - SIM_FIRST_FIELD].full * load * sim_share(gpu_of(entity), instance);
    Value value = {sizeof value, 1, is_rate ? 'i' : 'd', 0, entity.kind, watch->field, now, entity.id, 0, {0}};
    if (is_rate) value.integer = blank ? 0x7ffffffffffffff0 : (int64_t)(amount * (1 << 20));
    else value.real = blank ? 0x1p47 : amount / 100;
    return value;
}

static void *sample(void *argument) {
    Module *module = argument;
    for (bool ending = false; !ending; usleep(TICK_US)) {
        pthread_mutex_lock(&module->lock);
        int64_t now = now_us();
        double load = -1;
        unsigned count = 0;
        for (Watch *watch = module->watches; watch < module->watches + module->count; watch++) {
            if (watch->due_us > now) continue;
            if (load < 0) load = sim_load();
            watch->due_us = now + watch->interval_us;
            module->values[count++] = measure(watch, module->paused, load, now);
        }
        Header header = {sizeof(AppendSamples), CORE_MODULE, APPEND_SAMPLES, 0, 0, TAG(AppendSamples, 1)};
        AppendSamples append = {header, module->values, count * sizeof(Value), 0};
        if (count) SIM_REQUIRE(!module->core.post(&append.header, module->core.poster), "libdcgm refused samples");
        ending = module->ending;
        pthread_mutex_unlock(&module->lock);
    }
    return NULL;
}

/* Takes or releases the counters to suit the module's state. */
static int settle(Module *module) {
    bool wanted = module->count && !module->paused;
    if (!wanted && module->counters != NOT_HELD) {
        sim_release_counters(module->counters);
        module->counters = NOT_HELD;
    }
    if (!wanted || module->counters != NOT_HELD) return 0;
    int token = sim_take_counters();
    if (token == SIM_DENIED) return NEEDS_ROOT;
    if (token == SIM_BUSY) return sim_setting("BUSY", 0) ? IN_USE : LIBRARY_ERROR;
    module->counters = token;
    return 0;
}

static GroupEntities4 entities_of(Module *module, unsigned group) {
    GroupEntities3 old = {{sizeof old, CORE_MODULE, GROUP_ENTITIES, 0, 0, TAG(old, 1)}, .group = group};
    GroupEntities4 new = {{sizeof new, CORE_MODULE, GROUP_ENTITIES, 0, 0, TAG(new, 3)}, .group = group};
    if (module->core.post(&old.header, module->core.poster)) {
        SIM_REQUIRE(!module->core.post(&new.header, module->core.poster), "this release of libdcgm is unknown");
        return new;
    }
    memcpy(new.entities, old.entities, sizeof old.entities);
    new.count = old.count;
    return new;
}

static int add(Module *module, WatchMessage *message) {
    SIM_CALL_AS("profilingWatch");
    sim_stall();
    SIM_REQUIRE(message->interval_us >= 100000, "an interval under 100 ms gives invalid values");
    GroupEntities4 group = entities_of(module, message->group);
    for (unsigned i = 0; i < group.count; i++)
        if (sim_model(gpu_of(group.entities[i])) != sim_model(gpu_of(group.entities[0]))) return MIXED_MODELS;
    int64_t due = now_us() + message->interval_us;
    for (unsigned i = 0; i < group.count * message->field_count; i++) {
        Watch added = {message->header.connection, message->fields[i % message->field_count],
                       group.entities[i / message->field_count], message->interval_us, due};
        Watch *slot = module->watches, *end = module->watches + module->count;
        while (slot < end && memcmp(slot, &added, offsetof(Watch, interval_us))) slot++;
        if (slot == end) SIM_REQUIRE(++module->count <= MAX_WATCHES, "too many watches");
        else if (slot->due_us < due) added.due_us = slot->due_us;
        *slot = added;
    }
    return settle(module);
}

static int forget(Module *module, unsigned connection) {
    for (unsigned i = 0; i < module->count;)
        if (module->watches[i].connection == connection) module->watches[i] = module->watches[--module->count];
        else i++;
    return settle(module);
}

static int pause_or_resume(Module *module, bool pause) {
    module->paused = pause;
    int status = settle(module);
    if (status) module->paused = true;
    return status;
}

static int handle(Module *module, Header *message) {
    if (message->module != PROFILING_MODULE)
        return message->command == CLIENT_LEFT ? forget(module, ((ClientLeftMessage *)message)->connection) : 0;
    switch (message->command) {
    case WATCH: return add(module, (WatchMessage *)message);
    case UNWATCH: return forget(module, message->connection);
    case PAUSE_OR_RESUME: return pause_or_resume(module, ((PauseMessage *)message)->pause);
    default: return 0;
    }
}

int dcgm_module_process_message(Module *module, Header *message) {
    pthread_mutex_lock(&module->lock);
    int status = handle(module, message);
    pthread_mutex_unlock(&module->lock);
    return status;
}

Module *dcgm_alloc_module_instance(Core *core) {
    Module *module = calloc(1, sizeof *module);
    module->core = *core;
    module->counters = NOT_HELD;
    pthread_mutex_init(&module->lock, NULL);
    SIM_REQUIRE(!pthread_create(&module->sampler, NULL, sample, module), "cannot start a thread");
    return module;
}

void dcgm_free_module_instance(Module *module) {
    pthread_mutex_lock(&module->lock);
    module->ending = true;
    module->count = 0;
    settle(module);
    pthread_mutex_unlock(&module->lock);
    pthread_join(module->sampler, NULL);
    free(module);
}
