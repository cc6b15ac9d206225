/* What every driver call goes through, and the helpers that the driver's files share. */
#include <search.h>
#include <stdlib.h>
#include <time.h>

#include "driver.h"

const SimTool *_Atomic sim_tool;
pthread_mutex_t sim_driver_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
_Atomic bool sim_initialised, sim_forked;

static _Atomic uint32_t correlations;
static _Thread_local SimApi runtime_call;

int sim_enter(SimApi *api, SimCall *_Atomic *call, CUfunction function) {
    if (sim_forked) return CUDA_ERROR_NOT_INITIALIZED;
    if (!*call) *call = sim_call(api->name);
    /* Outside kernel launches the real field has held garbage. */
    api->symbol = SIM_ALIVE(function) ? function->name : function ? NULL : (const char *)1;
    api->context = sim_current();
    api->within_runtime = runtime_call.name;
    api->correlation = api->within_runtime ? runtime_call.correlation : ++correlations;
    SIM_TELL(enter, api);
    SIM_TRY(sim_use(*call));
    bool needs_init = api->id != CUPTI_DRIVER_TRACE_CBID_cuInit && api->id != CUPTI_DRIVER_TRACE_CBID_cuDriverGetVersion;
    return needs_init && !sim_initialised ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

/* The driver calls that this thread makes until sim_leave_runtime are those of one runtime call. */
void sim_enter_runtime(const char *name, CUpti_CallbackId id) {
    static const uint64_t blank_params[32];
    runtime_call = (SimApi){CUPTI_CB_DOMAIN_RUNTIME_API, id, sim_intern(name), NULL, blank_params, sim_current(), ++correlations};
    SIM_TELL(enter, &runtime_call);
}

void sim_leave_runtime(void) {
    SIM_TELL(leave, &runtime_call);
    runtime_call.name = NULL;
}

void *sim_new(SimPool *pool, size_t size) {
    SIM_LOCK(sim_driver_lock);
    SimObject *object = pool->free;
    if (object) {
        pool->free = object->next_free;
        memset(object + 1, 0, size - sizeof *object);
    } else {
        object = calloc(1, size);
        object->next = pool->all;
        pool->all = object;
    }
    object->alive = true;
    return object;
}

void sim_delete(SimPool *pool, void *handle) {
    SIM_LOCK(sim_driver_lock);
    SimObject *object = handle;
    object->alive = false;
    object->next_free = pool->free;
    pool->free = object;
}

static int compare_text(const void *a, const void *b) { return strcmp(a, b); }

const char *sim_intern(const char *text) {
    static void *texts;
    SIM_LOCK(sim_driver_lock);
    const char **found = tfind(text, &texts, compare_text) ?: tsearch(strdup(text), &texts, compare_text);
    return *found;
}

uint64_t sim_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void sim_wait_until(uint64_t time) {
    enum { NAP = 200000 };
    for (uint64_t now; (now = sim_now()) < time;)
        if (time - now > 2 * NAP) nanosleep(&(struct timespec){0, NAP}, NULL);
}

static void in_child(void) { sim_forked = sim_initialised || sim_tool; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

#define ERRORS(X)                                                                                       \
    X(SUCCESS) X(ERROR_INVALID_VALUE) X(ERROR_OUT_OF_MEMORY) X(ERROR_NOT_INITIALIZED)                   \
    X(ERROR_DEINITIALIZED) X(ERROR_STUB_LIBRARY) X(ERROR_NO_DEVICE) X(ERROR_INVALID_DEVICE)             \
    X(ERROR_INVALID_CONTEXT) X(ERROR_INVALID_PTX) X(ERROR_INVALID_HANDLE) X(ERROR_ILLEGAL_STATE)        \
    X(ERROR_NOT_FOUND) X(ERROR_NOT_READY) X(ERROR_ILLEGAL_ADDRESS) X(ERROR_LAUNCH_FAILED)               \
    X(ERROR_SYSTEM_DRIVER_MISMATCH) X(ERROR_STREAM_CAPTURE_UNSUPPORTED)                                 \
    X(ERROR_STREAM_CAPTURE_INVALIDATED) X(ERROR_STREAM_CAPTURE_IMPLICIT) X(ERROR_UNKNOWN)

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(suffix) case CUDA_##suffix: *name = "CUDA_" #suffix; return CUDA_SUCCESS;
    switch ((int)error) { ERRORS(NAME) }
    *name = NULL;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }
