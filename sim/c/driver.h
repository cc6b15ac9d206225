/* The simulated driver's objects, and how the simulated CUPTI sees what the driver does.
 *
 * Work is carried out when it is submitted, and is given times on its stream's own timeline. It counts as
 * finished once the wall clock has passed its end. */
#pragma once

#include <cupti.h>
#include <pthread.h>

#include "node.h"

#define SIM_NEVER UINT64_MAX

/* Handles stay readable for ever, so a stale one is refused. Their addresses are reused, as the driver's are. */
typedef struct SimObject {
    _Atomic bool alive;
    struct SimObject *next, *next_free;
} SimObject;

typedef struct {
    SimObject *_Atomic all, *free;
} SimPool;

#define SIM_ALIVE(handle) ((handle) && (handle)->object.alive)
#define SIM_EACH(type, each, pool) \
    for (type each = (type)(pool).all; each; each = (type)each->object.next) if (each->object.alive)

struct CUctx_st {
    SimObject object;
    uint32_t id;
    CUdevice device;
    CUstream null_stream;
    /* When all its work ends, and when that of the streams that wait for the null stream does. */
    uint64_t busy_until, blocking_until;
};

struct CUstream_st {
    SimObject object;
    uint32_t id;
    CUcontext context;
    bool blocking;
    uint64_t busy_until;
    CUgraph capture;
    CUstreamCaptureMode capture_mode;
    pthread_t capturer;
    bool invalidated;
};

struct CUfunc_st {
    SimObject object;
    const char *name;
    enum { SIM_IDLE, SIM_ADD, SIM_SUBTRACT, SIM_SPIN } effect;
    char reused_name[128];
};

typedef struct {
    enum { SIM_KERNEL, SIM_COPY, SIM_FILL } kind;
    uint64_t duration, start, end, graph_node;
    uint32_t device, context, stream, correlation, graph;
    /* Kernels. */
    CUfunction function;
    const char *name;
    unsigned grid[3], block[3], shared_memory, registers;
    uint64_t arguments[4];
    /* Copies and fills. */
    void *to;
    const void *from;
    uint64_t bytes;
    uint8_t copy_kind, from_kind, to_kind, value;
} SimWork;

/* One call of the driver or the runtime, from entry to exit. */
typedef struct {
    CUpti_CallbackDomain domain;
    CUpti_CallbackId id;
    const char *name, *symbol;
    const void *params;
    CUcontext context;
    uint32_t correlation;
    bool within_runtime;
    CUresult result;
    /* The tool's own. */
    uint64_t correlation_data, start;
    bool traced;
} SimApi;

typedef struct {
    void (*enter)(SimApi *api);
    void (*leave)(SimApi *api);
    /* An event of the resource or synchronise domain. */
    void (*notify)(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data);
    void (*work)(CUcontext context, const SimWork *work);
    void (*memory)(const SimApi *api, bool allocated, CUpti_ActivityMemoryKind kind, void *address, size_t bytes);
    void (*waited)(const SimApi *api, CUpti_ActivitySynchronizationType type, CUcontext context, CUstream stream);
} SimTool;

extern const SimTool *_Atomic sim_tool;
#define SIM_TELL(hook, ...) (sim_tool ? sim_tool->hook(__VA_ARGS__) : (void)0)

/* Guards the fields of every object. It is never held across a callback. */
extern pthread_mutex_t sim_driver_lock;
extern SimPool sim_contexts, sim_streams;
extern _Atomic bool sim_initialised, sim_forked;

static inline void sim_unlock(pthread_mutex_t **lock) { pthread_mutex_unlock(*lock); }
/* Holds a mutex to the end of the block. */
#define SIM_LOCK(mutex) \
    __attribute__((cleanup(sim_unlock))) pthread_mutex_t *held_ = (pthread_mutex_lock(&(mutex)), &(mutex))
#define SIM_TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)

/* Defines an exported driver function whose body reads its arguments from `p`. */
#define SIM_API(name, signature, ...) SIM_LAUNCH_API(name, NULL, signature, __VA_ARGS__)
#define SIM_LAUNCH_API(name, function, signature, ...)                                                  \
    static CUresult name##_body(SimApi *api, const name##_params *p);                                   \
    CUresult name signature {                                                                           \
        static SimCall *_Atomic call;                                                                   \
        name##_params params = {__VA_ARGS__};                                                           \
        SimApi api = {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_##name, #name, .params = &params}; \
        api.result = sim_enter(&api, &call, function) ?: (int)name##_body(&api, &params);               \
        SIM_TELL(leave, &api);                                                                          \
        return api.result;                                                                              \
    }                                                                                                   \
    static CUresult name##_body(SimApi *api, const name##_params *p)

/* Returns the status with which the call fails before it starts, if any. */
int sim_enter(SimApi *api, SimCall *_Atomic *call, CUfunction function);

void *sim_new(SimPool *pool, size_t size);
void sim_delete(SimPool *pool, void *object);
/* A copy of `text` that lives for ever. Equal texts share one. */
const char *sim_intern(const char *text);
uint64_t sim_now(void);
void sim_wait_until(uint64_t time);

typedef struct {
    unsigned gpu, instance;
} SimDevice;
/* Null if CUDA_VISIBLE_DEVICES leaves no such device. */
const SimDevice *sim_device(CUdevice device);
int sim_attribute(CUdevice device, CUdevice_attribute attribute);
int sim_driver_version(void);

CUcontext sim_current(void);
void sim_resource(CUpti_CallbackIdResource id, CUcontext context, CUstream stream, void *descriptor);
/* Waits for a context's work. It breaks every capture under way there. */
CUresult sim_synchronise(CUcontext context);

CUstream sim_new_stream(CUcontext context, bool blocking);
/* Replaces the null, legacy and per-thread handles with the streams that they stand for. */
CUresult sim_resolve(CUcontext context, CUstream *stream, bool per_thread);
/* Runs `work` on a stream, or adds it to the graph that the stream is capturing. */
CUresult sim_submit(const SimApi *api, CUstream stream, bool per_thread, SimWork work);
void sim_compute(const SimWork *work);

/* Each breaks the captures that forbid the call, and then returns the driver's error. */
CUresult sim_break_captures(CUcontext context);
CUresult sim_unsafe_in_capture(void);
CUresult sim_check_capture(CUstream stream);
CUresult sim_capture(CUstream stream, const SimWork *work);
