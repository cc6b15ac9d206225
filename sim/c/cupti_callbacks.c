/* The one subscriber, and the hooks through which the driver reaches CUPTI.
 *
 * Settings: SUBSCRIBER names another tool that has subscribed first. */
#include <stdio.h>

#include "tool.h"

enum { MAX_IDS = 1024, SLOTS = 64 };

struct CUpti_Subscriber_st {
    CUpti_CallbackFunc callback;
    void *data;
    char name[64];
    _Atomic bool enabled[CUPTI_CB_DOMAIN_SIZE][MAX_IDS];
};

_Thread_local int sim_no_flush;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Unsubscribing waits for no callback, so a slot is left alone for long after it. */
static struct CUpti_Subscriber_st slots[SLOTS];
static CUpti_SubscriberHandle _Atomic subscriber;

static CUptiResult subscribe(CUpti_SubscriberHandle *out, CUpti_CallbackFunc callback, void *data, const char *name, char *other, size_t size) {
    static unsigned next;
    if (!out) return CUPTI_ERROR_INVALID_PARAMETER;
    SIM_TRY(sim_check_driver());
    SIM_LOCK(lock);
    const char *first = subscriber ? subscriber->name : sim_text_setting("SUBSCRIBER");
    if (first) {
        if (other) snprintf(other, size, "%s", first);
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    }
    *out = &slots[next++ % SLOTS];
    **out = (struct CUpti_Subscriber_st){.callback = callback, .data = data};
    snprintf((*out)->name, sizeof (*out)->name, "%s", name ?: "");
    subscriber = *out;
    sim_live("subscriber", 1);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *out, CUpti_CallbackFunc callback, void *data) {
    SIM_CUPTI_CALL();
    return subscribe(out, callback, data, NULL, NULL, 0);
}

#if CUDA_VERSION >= 13000
CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle *out, CUpti_CallbackFunc callback, void *data, CUpti_SubscriberParams *p) {
    SIM_CUPTI_CALL();
    if (!p) return subscribe(out, callback, data, NULL, NULL, 0);
    SIM_REQUIRE(p->structSize == CUpti_SubscriberParams_STRUCT_SIZE ||
                    p->structSize == CUPTI_CALLBACK_STRUCT_SIZE(CUpti_SubscriberParams, oldSubscriberSize),
                "cuptiSubscribe_v2: structSize is %zu", p->structSize);
    return subscribe(out, callback, data, p->subscriberName, p->oldSubscriberName, p->oldSubscriberSize);
}
#endif

static bool unsubscribe(CUpti_SubscriberHandle handle) {
    bool was_current = handle && atomic_compare_exchange_strong(&subscriber, &handle, NULL);
    if (was_current) sim_live("subscriber", -1);
    return was_current;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    SIM_CUPTI_CALL();
    return unsubscribe(handle) ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

static CUptiResult enable(bool on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, uint32_t first, uint32_t last) {
    static _Atomic int callers;
    if (!handle || handle != subscriber || !domain || domain >= CUPTI_CB_DOMAIN_SIZE || last >= MAX_IDS)
        return CUPTI_ERROR_INVALID_PARAMETER;
    SIM_REQUIRE(!callers++, "two threads enabled callbacks at once");
    for (uint32_t id = first; id <= last; id++) atomic_store_explicit(&handle->enabled[domain][id], on, memory_order_release);
    callers--;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    SIM_CUPTI_CALL();
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API && id >= CUPTI_DRIVER_TRACE_CBID_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
    if (domain == CUPTI_CB_DOMAIN_RUNTIME_API && id >= CUPTI_RUNTIME_TRACE_CBID_SIZE) return CUPTI_ERROR_INVALID_PARAMETER;
    return enable(on, handle, domain, id, id);
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
    SIM_CUPTI_CALL();
    return enable(on, handle, domain, 0, MAX_IDS - 1);
}

static CUpti_SubscriberHandle listener(CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    CUpti_SubscriberHandle now = subscriber;
    return now && now->enabled[domain][id] && now->callback ? now : NULL;
}

void sim_notify(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
    CUpti_SubscriberHandle to = listener(domain, id);
    int forbids_flush = domain == CUPTI_CB_DOMAIN_RESOURCE || domain == CUPTI_CB_DOMAIN_SYNCHRONIZE;
    sim_no_flush += forbids_flush;
    if (to) to->callback(to->data, domain, id, data);
    sim_no_flush -= forbids_flush;
}

/* Entry and exit are decided apart, so a client that starts or stops during a call sees only one of them. */
static void call_back(SimApi *api, CUpti_ApiCallbackSite site) {
    CUpti_SubscriberHandle to = listener(api->domain, api->id);
    if (!to) return;
    CUcontext context = site == CUPTI_API_ENTER ? api->context : sim_current();
    CUpti_CallbackData data = {
        site, api->name, api->params, site == CUPTI_API_EXIT ? &api->result : (void *)1,
        api->symbol, context, context ? context->id : 0, &api->correlation_data, api->correlation,
    };
    to->callback(to->data, api->domain, api->id, &data);
    memset(&data, 0xdd, sizeof data);
    __asm__ volatile("" : : "r"(&data) : "memory");
}

static void on_enter(SimApi *api) {
    call_back(api, CUPTI_API_ENTER);
    sim_trace_enter(api);
}

static void on_leave(SimApi *api) {
    if (sim_forked) return;
    sim_trace_leave(api);
    call_back(api, CUPTI_API_EXIT);
}

static void on_event(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
    const CUpti_ResourceData *resource = data;
    if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
        if (id == CUPTI_CBID_RESOURCE_CU_INIT_FINISHED) sim_record_devices();
        if (id == CUPTI_CBID_RESOURCE_CONTEXT_CREATED) sim_record_context(resource->context);
        if (id == CUPTI_CBID_RESOURCE_STREAM_CREATED) sim_record_stream(resource->resourceHandle.stream);
    }
    sim_notify(domain, id, data);
}

static void on_work(CUcontext context, const SimWork *work) {
    /* As on an H100, a profiled kernel leaves no activity record, and no call says so. */
    if (!sim_profile_work(context, work)) sim_trace_work(work);
}

__attribute__((constructor)) static void attach(void) {
    static const SimTool TOOL = {on_enter, on_leave, on_event, on_work, sim_record_memory, sim_record_wait};
    sim_tool = &TOOL;
}

static void finalise(bool deliver) {
    sim_end_activities();
    sim_end_profilers();
    sim_end_buffers(deliver);
    unsubscribe(subscriber);
}

CUptiResult cuptiFinalize(void) {
    SIM_CUPTI_CALL();
    SIM_REQUIRE(!sim_no_flush, "cuptiFinalize was called from a buffer, resource or synchronise callback");
    finalise(true);
    return CUPTI_SUCCESS;
}

/* CUPTI gives up: it says so where it has the state domain, finalises itself, and returns no buffer. */
void sim_fatal_error(CUptiResult result, const char *message) {
#if CUDA_VERSION >= 12060
    sim_notify(CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, &(CUpti_StateData){.notification = {result, message}});
#endif
    finalise(false);
}
