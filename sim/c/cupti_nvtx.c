/* NVTX injection: ranges and marks become marker records, and callbacks of the NVTX domain. */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include "tool.h"
#include <generated_nvtx_meta.h>

enum { MAX_DEPTH = 4096 };

static _Atomic uint32_t ids;
/* One stack serves every domain. */
static _Thread_local uint32_t stack[MAX_DEPTH];
static _Thread_local int depth;

/* The handle of a domain or of a registered string is its text. */
static const char *message(const nvtxEventAttributes_t *event) {
    if (event->messageType == NVTX_MESSAGE_TYPE_REGISTERED) return (const char *)event->message.registered;
    return event->messageType == NVTX_MESSAGE_TYPE_ASCII ? event->message.ascii : NULL;
}

static uint32_t mark(CUpti_ActivityFlag flag, uint32_t id, const char *name, nvtxDomainHandle_t domain) {
    if (!sim_forked && !sim_replaying && sim_traces(CUPTI_ACTIVITY_KIND_MARKER))
        sim_record_marker(flag, id, sim_now(), sim_thread_id(), name ? sim_intern(name) : NULL, (const char *)domain);
    return id;
}

static int push(const char *name, nvtxDomainHandle_t domain) {
    SIM_REQUIRE(depth < MAX_DEPTH, "NVTX ranges are nested more than %d deep", MAX_DEPTH);
    stack[depth] = mark(CUPTI_ACTIVITY_FLAG_MARKER_START, ++ids, name, domain);
    return depth++;
}

static int pop(nvtxDomainHandle_t domain) {
    if (!depth) return -1;
    mark(CUPTI_ACTIVITY_FLAG_MARKER_END, stack[--depth], NULL, domain);
    return depth;
}

#define NOTIFY(name, params) sim_notify(CUPTI_CB_DOMAIN_NVTX, CUPTI_CBID_NVTX_##name, &(CUpti_NvtxData){.functionName = #name, .functionParams = params})

static void MarkA(const char *name) {
    NOTIFY(nvtxMarkA, &(nvtxMarkA_params){name});
    mark(CUPTI_ACTIVITY_FLAG_MARKER_INSTANTANEOUS, ++ids, name, NULL);
}

static nvtxRangeId_t RangeStartA(const char *name) {
    NOTIFY(nvtxRangeStartA, &(nvtxRangeStartA_params){name});
    return mark(CUPTI_ACTIVITY_FLAG_MARKER_START, ++ids, name, NULL);
}

static void RangeEnd(nvtxRangeId_t id) {
    NOTIFY(nvtxRangeEnd, &(nvtxRangeEnd_params){id});
    mark(CUPTI_ACTIVITY_FLAG_MARKER_END, id, NULL, NULL);
}

static int RangePushA(const char *name) {
    NOTIFY(nvtxRangePushA, &(nvtxRangePushA_params){name});
    return push(name, NULL);
}

static int RangePushEx(const nvtxEventAttributes_t *event) {
    NOTIFY(nvtxRangePushEx, &(nvtxRangePushEx_params){event});
    return push(message(event), NULL);
}

static int RangePop(void) {
    NOTIFY(nvtxRangePop, NULL);
    return pop(NULL);
}

static int DomainRangePushEx(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *event) {
    NOTIFY(nvtxDomainRangePushEx, (&(nvtxDomainRangePushEx_params){domain, {event}}));
    return push(message(event), domain);
}

static int DomainRangePop(nvtxDomainHandle_t domain) {
    NOTIFY(nvtxDomainRangePop, &(nvtxDomainRangePop_params){domain});
    return pop(domain);
}

static const char *DomainCreateA(const char *name) { return sim_intern(name); }
static const char *DomainRegisterStringA(nvtxDomainHandle_t domain, const char *text) { return sim_intern(text); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
    const NvtxExportTableCallbacks *callbacks = export_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable CORE, CORE2;
    unsigned size;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &CORE, &size)) return 0;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &CORE2, &size)) return 0;
#define HOOK(table, name) *table[NVTX_CBID_##table##_##name] = (NvtxFunctionPointer)name
    HOOK(CORE, MarkA);
    HOOK(CORE, RangeStartA);
    HOOK(CORE, RangeEnd);
    HOOK(CORE, RangePushA);
    HOOK(CORE, RangePushEx);
    HOOK(CORE, RangePop);
    HOOK(CORE2, DomainRangePushEx);
    HOOK(CORE2, DomainRangePop);
    HOOK(CORE2, DomainCreateA);
    HOOK(CORE2, DomainRegisterStringA);
    return 1;
}
