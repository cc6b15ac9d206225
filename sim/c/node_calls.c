/* Counts calls and live objects, and injects failures. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "node.h"

enum { CAPACITY = 512 };

struct SimCall {
    char name[96];
    _Atomic uint64_t uses;
    _Atomic int status;
    /* The use that fails, or 0 for all. */
    _Atomic uint64_t failing_use;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static SimCall calls[CAPACITY];
static _Atomic unsigned call_count;

SimCall *sim_call(const char *name) {
    pthread_mutex_lock(&lock);
    SimCall *call = calls;
    while (call < calls + call_count && strcmp(call->name, name)) call++;
    if (call == calls + call_count) {
        SIM_REQUIRE(call_count < CAPACITY, "too many distinct calls");
        snprintf(call->name, sizeof call->name, "%s", name);
        call_count++;
    }
    pthread_mutex_unlock(&lock);
    return call;
}

int sim_use(SimCall *call) {
    uint64_t use = ++call->uses;
    return call->status && (!call->failing_use || call->failing_use == use) ? call->status : 0;
}

void sim_fail(const char *name, int status, unsigned nth) {
    SimCall *call = sim_call(name);
    call->failing_use = nth ? call->uses + nth : 0;
    call->status = status;
}

void sim_heal(void) {
    for (unsigned i = 0; i < call_count; i++) calls[i].status = 0;
}

uint64_t sim_calls(const char *name) { return sim_call(name)->uses; }

const char *sim_called(unsigned index) {
    for (unsigned i = 0; i < call_count; i++)
        if (calls[i].uses && !index--) return calls[i].name;
    return NULL;
}

int64_t sim_live(const char *kind, int change) {
    static struct { char *kind; int64_t count; } kinds[CAPACITY];
    pthread_mutex_lock(&lock);
    int i = 0;
    while (kinds[i].kind && strcmp(kinds[i].kind, kind)) i++;
    if (!kinds[i].kind) kinds[i].kind = strdup(kind);
    int64_t count = kinds[i].count += change;
    pthread_mutex_unlock(&lock);
    return count;
}

__attribute__((constructor)) static void read_failures(void) {
    char name[96];
    int status, length;
    unsigned nth;
    for (const char *rest = sim_text_setting("FAIL"); rest && *rest; rest += length + (rest[length] == ',')) {
        SIM_REQUIRE(sscanf(rest, "%95[^:]:%d:%u%n", name, &status, &nth, &length) == 3, "cannot read the failure %s", rest);
        sim_fail(name, status, nth);
    }
}
