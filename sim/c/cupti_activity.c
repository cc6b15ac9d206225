/* Which activities are traced, and the ids that tie their records together.
 *
 * Settings: STRAND makes turning kernels off strand the records of the work under way. */
#include <stdlib.h>
#include <unistd.h>

#include "tool.h"

enum { MAX_IDS = 1024, MAX_EXTERNAL_KINDS = 8 };

static _Atomic bool kinds[CUPTI_ACTIVITY_KIND_COUNT];
/* Indexed by the driver and runtime domains. */
static _Atomic bool functions[3][MAX_IDS], filtered;
static _Atomic unsigned trace_number;
static _Atomic uint32_t last_kernel_of_first_trace;
static _Atomic CUpti_ActivityThreadIdType thread_ids;

static _Thread_local struct {
    uint64_t *ids;
    size_t depth;
} external[MAX_EXTERNAL_KINDS];

bool sim_traces(CUpti_ActivityKind kind) { return kinds[kind]; }
bool sim_traces_api(CUpti_CallbackDomain domain, CUpti_CallbackId id) { return id < MAX_IDS && functions[domain][id]; }

static void set(CUpti_ActivityKind kind, bool on) {
    if (atomic_exchange(&kinds[kind], on) != on) {
        sim_live("activity kind", on ? 1 : -1);
        trace_number += on && kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    }
    if (kind != CUPTI_ACTIVITY_KIND_DRIVER && kind != CUPTI_ACTIVITY_KIND_RUNTIME) return;
    /* The whole kind overrides what was set for single functions. */
    CUpti_CallbackDomain domain = kind == CUPTI_ACTIVITY_KIND_DRIVER ? CUPTI_CB_DOMAIN_DRIVER_API : CUPTI_CB_DOMAIN_RUNTIME_API;
    for (int id = 0; id < MAX_IDS; id++) atomic_store_explicit(&functions[domain][id], on, memory_order_relaxed);
}

static CUptiResult enable(CUpti_ActivityKind kind) {
    SIM_TRY(sim_check_driver());
    if (!kind || kind >= CUPTI_ACTIVITY_KIND_COUNT) return CUPTI_ERROR_INVALID_KIND;
    if (sim_text_setting("SUBSCRIBER")) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    SIM_REQUIRE(kind != CUPTI_ACTIVITY_KIND_KERNEL, "KERNEL serialises kernels and mistimes graphs: use CONCURRENT_KERNEL");
    SIM_REQUIRE(kind != CUPTI_ACTIVITY_KIND_GRAPH_TRACE, "GRAPH_TRACE hides the records of a graph's kernels");
    SIM_REQUIRE(sim_has_buffers(), "an activity was enabled before the buffer callbacks were registered");
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && sim_profiles()) return CUPTI_ERROR_NOT_COMPATIBLE;
    set(kind, true);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    SIM_CUPTI_CALL();
    return enable(kind);
}

CUptiResult cuptiActivityEnableAndDump(CUpti_ActivityKind kind) {
    SIM_CUPTI_CALL();
    SIM_REQUIRE(sim_initialised, "a dump was asked for before the driver could answer");
    SIM_TRY(enable(kind));
    if (kind == CUPTI_ACTIVITY_KIND_DEVICE) sim_record_devices();
    if (kind == CUPTI_ACTIVITY_KIND_CONTEXT) SIM_EACH(CUcontext, context, sim_contexts) sim_record_context(context);
    if (kind == CUPTI_ACTIVITY_KIND_STREAM) SIM_EACH(CUstream, stream, sim_streams) sim_record_stream(stream);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    SIM_CUPTI_CALL();
    if (!kind || kind >= CUPTI_ACTIVITY_KIND_COUNT) return CUPTI_ERROR_INVALID_KIND;
    if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && sim_setting("STRAND", 0)) sim_strand_records();
    set(kind, false);
    return CUPTI_SUCCESS;
}

void sim_end_activities(void) {
    for (int kind = 1; kind < CUPTI_ACTIVITY_KIND_COUNT; kind++) set(kind, false);
    filtered = false;
}

#if CUDA_VERSION >= 12060
static CUptiResult filter(CUpti_CallbackDomain domain, CUpti_CallbackId id, uint32_t limit, bool on) {
    if (id >= limit) return CUPTI_ERROR_INVALID_PARAMETER;
    functions[domain][id] = on;
    filtered |= on;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t on) {
    SIM_CUPTI_CALL();
    return filter(CUPTI_CB_DOMAIN_DRIVER_API, id, CUPTI_DRIVER_TRACE_CBID_SIZE, on);
}

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t on) {
    SIM_CUPTI_CALL();
    return filter(CUPTI_CB_DOMAIN_RUNTIME_API, id, CUPTI_RUNTIME_TRACE_CBID_SIZE, on);
}
#endif

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
    SIM_CUPTI_CALL();
    thread_ids = type;
    return CUPTI_SUCCESS;
}

uint32_t sim_thread_id(void) {
    static _Thread_local uint32_t system_id;
    return thread_ids == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM ? system_id ?: (system_id = gettid()) : (uint32_t)pthread_self();
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
    SIM_CUPTI_CALL();
    if (!kind || kind >= CUPTI_EXTERNAL_CORRELATION_KIND_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
    external[kind].ids = reallocarray(external[kind].ids, external[kind].depth + 1, sizeof id);
    external[kind].ids[external[kind].depth++] = id;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t *id) {
    SIM_CUPTI_CALL();
    if (!kind || kind >= CUPTI_EXTERNAL_CORRELATION_KIND_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
    if (!external[kind].depth) return CUPTI_ERROR_QUEUE_EMPTY;
    external[kind].depth--;
    if (id) *id = external[kind].ids[external[kind].depth];
    if (!external[kind].depth) {
        free(external[kind].ids);
        external[kind].ids = NULL;
    }
    return CUPTI_SUCCESS;
}

void sim_trace_enter(SimApi *api) {
    /* A call that begins in a trace leaves its record, even if it outlasts the trace. */
    bool traced = api->traced = sim_traces_api(api->domain, api->id);
    api->start = traced || kinds[CUPTI_ACTIVITY_KIND_SYNCHRONIZATION] ? sim_now() : 0;
    /* From 12.8, a function that a filter leaves out has no external ids either. */
    bool has_ids = traced || (CUDA_VERSION < 12080 && filtered);
    if (!has_ids || !kinds[CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION] || api->within_runtime || sim_replaying) return;
    for (int kind = 0; kind < MAX_EXTERNAL_KINDS; kind++)
        if (external[kind].depth)
            SIM_RECORD(0, CUpti_ActivityExternalCorrelation, CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, kind,
                       external[kind].ids[external[kind].depth - 1], api->correlation, 0);
}

void sim_trace_leave(const SimApi *api) {
    if (!api->traced || api->within_runtime || sim_replaying) return;
    sim_record_api(api->domain, (CUpti_ActivityAPI){
        .cbid = api->id, .start = api->start, .end = sim_now(), .threadId = sim_thread_id(),
        .correlationId = api->correlation, .returnValue = api->result,
    });
}

void sim_trace_work(const SimWork *work) {
    bool traced_kernel = work->kind == SIM_KERNEL && kinds[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL];
    if (sim_replaying) {
        if (traced_kernel) sim_replay();
        return;
    }
    if (traced_kernel && trace_number == 1) last_kernel_of_first_trace = work->correlation;
    /* Before 13.1.1, a graph's kernels have wrong ids in every trace but the first. */
    if (CUDA_VERSION < 13010 && traced_kernel && work->graph && trace_number > 1) {
        SimWork wrong = *work;
        wrong.correlation = last_kernel_of_first_trace;
        sim_record_work(&wrong);
    } else {
        sim_record_work(work);
    }
}
