/* Streams, their timelines, and events. */
#include <sys/param.h>

#include "driver.h"

struct CUevent_st {
    SimObject object;
    /* 0 until it is recorded. */
    _Atomic uint64_t time;
    bool timed;
};

SimPool sim_streams;
static SimPool events;

CUstream sim_new_stream(CUcontext context, bool blocking) {
    /* A real process's first null stream is number 7. */
    static uint32_t ids = 7;
    SIM_LOCK(sim_driver_lock);
    CUstream stream = sim_new(&sim_streams, sizeof *stream);
    stream->id = ids++;
    stream->context = context;
    stream->blocking = blocking;
    return stream;
}

CUresult sim_resolve(CUcontext context, CUstream *stream, bool per_thread) {
    static _Thread_local struct { CUstream stream; uint32_t context; } own[SIM_MAX_GPUS];
    if (*stream && *stream != CU_STREAM_LEGACY && *stream != CU_STREAM_PER_THREAD)
        return SIM_ALIVE(*stream) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    if (*stream == CU_STREAM_PER_THREAD || (!*stream && per_thread)) {
        if (own[context->device].context != context->id) own[context->device].stream = sim_new_stream(context, true);
        own[context->device].context = context->id;
        *stream = own[context->device].stream;
    } else {
        *stream = context->null_stream;
    }
    return CUDA_SUCCESS;
}

/* When work put on the stream now could start, were the host infinitely fast. */
static uint64_t ready_at(CUstream stream) {
    CUcontext context = stream->context;
    if (stream == context->null_stream) return context->blocking_until;
    return MAX(stream->busy_until, stream->blocking ? context->null_stream->busy_until : 0);
}

static void occupy(CUstream stream, uint64_t until) {
    CUcontext context = stream->context;
    stream->busy_until = MAX(stream->busy_until, until);
    context->busy_until = MAX(context->busy_until, until);
    if (stream->blocking) context->blocking_until = MAX(context->blocking_until, until);
}

static void schedule(CUstream stream, SimWork *work) {
    uint64_t now = sim_now();
    SIM_LOCK(sim_driver_lock);
    work->start = MAX(now, ready_at(stream));
    if (__builtin_add_overflow(work->start, work->duration, &work->end)) work->end = SIM_NEVER;
    occupy(stream, work->end);
}

CUresult sim_submit(const SimApi *api, CUstream stream, bool per_thread, SimWork work) {
    SIM_TRY(sim_resolve(api->context, &stream, per_thread));
    if (stream->capture) return sim_capture(stream, &work);
    SIM_TRY(sim_check_capture(stream));
    work.device = stream->context->device;
    work.context = stream->context->id;
    work.stream = stream->id;
    work.correlation = api->correlation;
    switch (work.kind) {
        case SIM_KERNEL: sim_compute(&work); break;
        case SIM_COPY: memmove(work.to, work.from, work.bytes); break;
        case SIM_FILL: memset(work.to, work.value, work.bytes); break;
    }
    schedule(stream, &work);
    SIM_TELL(work, stream->context, &work);
    return CUDA_SUCCESS;
}

static CUresult create(const SimApi *api, CUstream *out, unsigned flags) {
    if (!api->context) return CUDA_ERROR_INVALID_CONTEXT;
    *out = sim_new_stream(api->context, !(flags & CU_STREAM_NON_BLOCKING));
    sim_resource(CUPTI_CBID_RESOURCE_STREAM_CREATED, api->context, *out, NULL);
    return CUDA_SUCCESS;
}

SIM_API(cuStreamCreate, (CUstream *stream, unsigned flags), stream, flags) { return create(api, p->phStream, p->Flags); }

SIM_API(cuStreamCreateWithPriority, (CUstream *stream, unsigned flags, int priority), stream, flags, priority) {
    return create(api, p->phStream, p->flags);
}

SIM_API(cuStreamDestroy_v2, (CUstream stream), stream) {
    if (p->hStream <= CU_STREAM_PER_THREAD || !SIM_ALIVE(p->hStream)) return CUDA_ERROR_INVALID_HANDLE;
    sim_resource(CUPTI_CBID_RESOURCE_STREAM_DESTROY_STARTING, p->hStream->context, p->hStream, NULL);
    sim_delete(&sim_streams, p->hStream);
    return CUDA_SUCCESS;
}

SIM_API(cuStreamGetCtx, (CUstream stream, CUcontext *context), stream, context) {
    CUstream stream = p->hStream;
    SIM_TRY(sim_resolve(api->context, &stream, false));
    *p->pctx = stream->context;
    return CUDA_SUCCESS;
}

/* Resolves a stream that the host is about to ask about. */
static CUresult observe(const SimApi *api, CUstream *stream) {
    SIM_TRY(sim_resolve(api->context, stream, false));
    SIM_TRY(sim_check_capture(*stream));
    return sim_unsafe_in_capture();
}

SIM_API(cuStreamQuery, (CUstream stream), stream) {
    CUstream stream = p->hStream;
    SIM_TRY(observe(api, &stream));
    return ready_at(stream) <= sim_now() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

SIM_API(cuStreamSynchronize, (CUstream stream), stream) {
    CUstream stream = p->hStream;
    SIM_TRY(observe(api, &stream));
    sim_wait_until(ready_at(stream));
    SIM_TELL(waited, api, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE, stream->context, stream);
    SIM_TELL(notify, CUPTI_CB_DOMAIN_SYNCHRONIZE, CUPTI_CBID_SYNCHRONIZE_STREAM_SYNCHRONIZED, &(CUpti_SynchronizeData){stream->context, stream});
    return CUDA_SUCCESS;
}

SIM_API(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags), stream, event, flags) {
    CUstream stream = p->hStream;
    SIM_TRY(sim_resolve(api->context, &stream, false));
    if (!SIM_ALIVE(p->hEvent)) return CUDA_ERROR_INVALID_HANDLE;
    if (stream->capture) return CUDA_SUCCESS;
    SIM_TELL(waited, api, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT, stream->context, stream);
    SIM_LOCK(sim_driver_lock);
    occupy(stream, p->hEvent->time);
    return CUDA_SUCCESS;
}

SIM_API(cuEventCreate, (CUevent *event, unsigned flags), event, flags) {
    if (!api->context) return CUDA_ERROR_INVALID_CONTEXT;
    *p->phEvent = sim_new(&events, sizeof **p->phEvent);
    (*p->phEvent)->timed = !(p->Flags & CU_EVENT_DISABLE_TIMING);
    return CUDA_SUCCESS;
}

SIM_API(cuEventDestroy_v2, (CUevent event), event) {
    if (!SIM_ALIVE(p->hEvent)) return CUDA_ERROR_INVALID_HANDLE;
    sim_delete(&events, p->hEvent);
    return CUDA_SUCCESS;
}

SIM_API(cuEventRecord, (CUevent event, CUstream stream), event, stream) {
    CUstream stream = p->hStream;
    SIM_TRY(sim_resolve(api->context, &stream, false));
    if (!SIM_ALIVE(p->hEvent)) return CUDA_ERROR_INVALID_HANDLE;
    uint64_t now = sim_now();
    if (!stream->capture) p->hEvent->time = MAX(now, ready_at(stream));
    return CUDA_SUCCESS;
}

SIM_API(cuEventQuery, (CUevent event), event) {
    if (!SIM_ALIVE(p->hEvent)) return CUDA_ERROR_INVALID_HANDLE;
    SIM_TRY(sim_unsafe_in_capture());
    return p->hEvent->time <= sim_now() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

SIM_API(cuEventSynchronize, (CUevent event), event) {
    if (!SIM_ALIVE(p->hEvent)) return CUDA_ERROR_INVALID_HANDLE;
    SIM_TRY(sim_unsafe_in_capture());
    sim_wait_until(p->hEvent->time);
    if (api->context) SIM_TELL(waited, api, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE, api->context, NULL);
    return CUDA_SUCCESS;
}

#undef cuEventElapsedTime
SIM_API(cuEventElapsedTime, (float *milliseconds, CUevent start, CUevent end), milliseconds, start, end) {
    CUevent start = p->hStart, end = p->hEnd;
    if (!SIM_ALIVE(start) || !SIM_ALIVE(end) || !start->timed || !end->timed || !start->time || !end->time)
        return CUDA_ERROR_INVALID_HANDLE;
    if (MAX(start->time, end->time) > sim_now()) return CUDA_ERROR_NOT_READY;
    *p->pMilliseconds = (int64_t)(end->time - start->time) / 1e6;
    return CUDA_SUCCESS;
}
