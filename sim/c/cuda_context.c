/* Contexts, and each thread's stack of them. */
#include "driver.h"

enum { STACK_DEPTH = 32 };

SimPool sim_contexts;

static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local int depth;

/* Held across the callbacks of creation and destruction, so that no thread sees half a primary context. */
static pthread_mutex_t primary_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct {
    CUcontext _Atomic context;
    unsigned users;
} primaries[SIM_MAX_GPUS];

CUcontext sim_current(void) { return depth && SIM_ALIVE(stack[depth - 1]) ? stack[depth - 1] : NULL; }

void sim_resource(CUpti_CallbackIdResource id, CUcontext context, CUstream stream, void *descriptor) {
    SIM_TELL(notify, CUPTI_CB_DOMAIN_RESOURCE, id, &(CUpti_ResourceData){context, {stream}, descriptor});
}

static CUcontext create(CUdevice device) {
    static _Atomic uint32_t ids;
    SIM_LOCK(sim_driver_lock);
    CUcontext context = sim_new(&sim_contexts, sizeof *context);
    context->id = ++ids;
    context->device = device;
    context->null_stream = sim_new_stream(context, true);
    return context;
}

static void destroy(CUcontext context) {
    sim_resource(CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING, context, NULL, NULL);
    if (context->busy_until != SIM_NEVER) sim_wait_until(context->busy_until);
    SIM_LOCK(sim_driver_lock);
    SIM_EACH(CUstream, stream, sim_streams)
        if (stream->context == context) sim_delete(&sim_streams, stream);
    sim_delete(&sim_contexts, context);
}

static CUresult push(CUcontext context) {
    if (!SIM_ALIVE(context)) return CUDA_ERROR_INVALID_CONTEXT;
    SIM_REQUIRE(depth < STACK_DEPTH, "contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

SIM_API(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), context, device) {
    if (!sim_device(p->dev)) return CUDA_ERROR_INVALID_DEVICE;
    SIM_LOCK(primary_lock);
    if (!primaries[p->dev].users++) {
        primaries[p->dev].context = create(p->dev);
        sim_resource(CUPTI_CBID_RESOURCE_CONTEXT_CREATED, primaries[p->dev].context, NULL, NULL);
    }
    *p->pctx = primaries[p->dev].context;
    return CUDA_SUCCESS;
}

SIM_API(cuDevicePrimaryCtxRelease_v2, (CUdevice device), device) {
    if (!sim_device(p->dev)) return CUDA_ERROR_INVALID_DEVICE;
    SIM_LOCK(primary_lock);
    if (!primaries[p->dev].users) return CUDA_ERROR_INVALID_CONTEXT;
    if (primaries[p->dev].users == 1) {
        destroy(primaries[p->dev].context);
        primaries[p->dev].context = NULL;
    }
    primaries[p->dev].users--;
    return CUDA_SUCCESS;
}

SIM_API(cuDevicePrimaryCtxGetState, (CUdevice device, unsigned *flags, int *active), device, flags, active) {
    if (!sim_device(p->dev)) return CUDA_ERROR_INVALID_DEVICE;
    *p->flags = 0;
    *p->active = primaries[p->dev].context != NULL;
    return CUDA_SUCCESS;
}

static CUresult create_current(CUcontext *out, CUdevice device) {
    if (!sim_device(device)) return CUDA_ERROR_INVALID_DEVICE;
    push(*out = create(device));
    sim_resource(CUPTI_CBID_RESOURCE_CONTEXT_CREATED, *out, NULL, NULL);
    return CUDA_SUCCESS;
}

SIM_API(cuCtxCreate_v2, (CUcontext *context, unsigned flags, CUdevice device), context, flags, device) {
    return create_current(p->pctx, p->dev);
}

SIM_API(cuCtxCreate_v3, (CUcontext *context, CUexecAffinityParam *affinity, int count, unsigned flags, CUdevice device),
        context, affinity, count, flags, device) {
    return create_current(p->pctx, p->dev);
}

SIM_API(cuCtxDestroy_v2, (CUcontext context), context) {
    if (!SIM_ALIVE(p->ctx) || p->ctx == primaries[p->ctx->device].context) return CUDA_ERROR_INVALID_CONTEXT;
    destroy(p->ctx);
    if (depth && stack[depth - 1] == p->ctx) depth--;
    return CUDA_SUCCESS;
}

SIM_API(cuCtxPushCurrent_v2, (CUcontext context), context) { return push(p->ctx); }

SIM_API(cuCtxPopCurrent_v2, (CUcontext *context), context) {
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (p->pctx) *p->pctx = stack[depth];
    return CUDA_SUCCESS;
}

SIM_API(cuCtxSetCurrent, (CUcontext context), context) {
    if (p->ctx && !SIM_ALIVE(p->ctx)) return CUDA_ERROR_INVALID_CONTEXT;
    if (depth) depth--;
    return p->ctx ? push(p->ctx) : CUDA_SUCCESS;
}

SIM_API(cuCtxGetCurrent, (CUcontext *context), context) {
    *p->pctx = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

SIM_API(cuCtxGetDevice, (CUdevice *device), device) {
    if (!api->context) return CUDA_ERROR_INVALID_CONTEXT;
    *p->device = api->context->device;
    return CUDA_SUCCESS;
}

CUresult sim_synchronise(CUcontext context) {
    SIM_TRY(sim_break_captures(context));
    sim_wait_until(context->busy_until);
    return CUDA_SUCCESS;
}

typedef struct {} cuCtxSynchronize_params;

SIM_API(cuCtxSynchronize, (void)) {
    if (!api->context) return CUDA_ERROR_INVALID_CONTEXT;
    SIM_TRY(sim_synchronise(api->context));
    SIM_TELL(waited, api, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_CONTEXT_SYNCHRONIZE, api->context, NULL);
    SIM_TELL(notify, CUPTI_CB_DOMAIN_SYNCHRONIZE, CUPTI_CBID_SYNCHRONIZE_CONTEXT_SYNCHRONIZED, &(CUpti_SynchronizeData){api->context, NULL});
    return CUDA_SUCCESS;
}
