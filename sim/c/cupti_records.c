/* Activity records, in the layouts of the release being played. */
#include <unistd.h>

#include "tool.h"

#if CUDA_VERSION >= 13010
typedef CUpti_ActivityKernel11 Kernel;
#elif CUDA_VERSION >= 13000
typedef CUpti_ActivityKernel10 Kernel;
#elif CUDA_VERSION >= 12000
typedef CUpti_ActivityKernel9 Kernel;
#else
typedef CUpti_ActivityKernel8 Kernel;
#endif

#if CUDA_VERSION >= 13000
typedef CUpti_ActivityMemcpy6 Copy;
typedef CUpti_ActivitySynchronization2 Wait;
#else
typedef CUpti_ActivityMemcpy5 Copy;
typedef CUpti_ActivitySynchronization Wait;
#endif

#if CUDA_VERSION >= 12060
typedef CUpti_ActivityMemory4 Memory;
typedef CUpti_ActivityDevice5 Device;
#else
typedef CUpti_ActivityMemory3 Memory;
typedef CUpti_ActivityDevice4 Device;
#endif

#if CUDA_VERSION >= 13010
typedef CUpti_ActivityContext4 Context;
#elif CUDA_VERSION >= 12060
typedef CUpti_ActivityContext3 Context;
#else
typedef CUpti_ActivityContext Context;
#endif

typedef CUpti_ActivityMemset4 Fill;

#define RECORD(KIND, ready, Type, ...) \
    if (sim_traces(CUPTI_ACTIVITY_KIND_##KIND)) SIM_RECORD(ready, Type, .kind = CUPTI_ACTIVITY_KIND_##KIND, __VA_ARGS__)

static uint32_t process_id(void) {
    static _Atomic uint32_t id;
    return id ?: (id = getpid());
}

void sim_record_api(CUpti_CallbackDomain domain, CUpti_ActivityAPI record) {
    record.kind = domain == CUPTI_CB_DOMAIN_DRIVER_API ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME;
    record.processId = process_id();
    sim_record(&record, sizeof record, 0);
}

void sim_record_work(const SimWork *w) {
#define PLACE                                                                                                \
    .start = w->start, .end = w->end, .deviceId = w->device, .contextId = w->context, .streamId = w->stream, \
    .correlationId = w->correlation, .graphId = w->graph, .graphNodeId = w->graph_node
    switch (w->kind) {
        case SIM_KERNEL:
            RECORD(CONCURRENT_KERNEL, w->end, Kernel, PLACE, .name = w->name, .registersPerThread = w->registers,
                   .gridX = w->grid[0], .gridY = w->grid[1], .gridZ = w->grid[2], .dynamicSharedMemory = w->shared_memory,
                   .blockX = w->block[0], .blockY = w->block[1], .blockZ = w->block[2]);
            break;
        case SIM_COPY:
            RECORD(MEMCPY, w->end, Copy, PLACE, .bytes = w->bytes, .copyKind = w->copy_kind, .srcKind = w->from_kind, .dstKind = w->to_kind);
            break;
        case SIM_FILL:
            RECORD(MEMSET, w->end, Fill, PLACE, .bytes = w->bytes, .value = w->value, .memoryKind = w->to_kind);
            break;
    }
}

void sim_blank_times(CUpti_Activity *record) {
#define BLANK(KIND, Type) if (record->kind == CUPTI_ACTIVITY_KIND_##KIND) ((Type *)record)->start = ((Type *)record)->end = 0
    BLANK(CONCURRENT_KERNEL, Kernel);
    BLANK(MEMCPY, Copy);
    BLANK(MEMSET, Fill);
}

void sim_record_memory(const SimApi *api, bool allocated, CUpti_ActivityMemoryKind kind, void *address, size_t bytes) {
    if (sim_replaying) return;
    RECORD(MEMORY2, 0, Memory, .memoryKind = kind, .correlationId = api->correlation, .address = (uintptr_t)address, .bytes = bytes,
           .memoryOperationType = allocated ? CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_ALLOCATION : CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_RELEASE,
           .timestamp = sim_now(), .processId = process_id(), .deviceId = api->context->device, .contextId = api->context->id,
           .streamId = CUPTI_INVALID_STREAM_ID);
}

void sim_record_wait(const SimApi *api, CUpti_ActivitySynchronizationType type, CUcontext context, CUstream stream) {
    if (sim_replaying || !api->start) return;
    RECORD(SYNCHRONIZATION, 0, Wait, .type = type, .start = api->start, .end = sim_now(), .correlationId = api->correlation,
           .contextId = context->id, .streamId = stream ? stream->id : (uint32_t)CUPTI_SYNCHRONIZATION_INVALID_VALUE,
           .cudaEventId = CUPTI_SYNCHRONIZATION_INVALID_VALUE);
}

void sim_record_marker(CUpti_ActivityFlag flag, uint32_t id, uint64_t time, uint32_t thread, const char *name, const char *domain) {
    RECORD(MARKER, 0, CUpti_ActivityMarker2, .flags = flag, .timestamp = time, .id = id, .name = name, .domain = domain,
           .objectKind = CUPTI_ACTIVITY_OBJECT_THREAD, .objectId.pt = {process_id(), thread});
}

void sim_record_devices(void) {
    if (!sim_traces(CUPTI_ACTIVITY_KIND_DEVICE)) return;
    const SimDevice *device;
    for (CUdevice id = 0; (device = sim_device(id)); id++) {
#define GET(name) sim_attribute(id, CU_DEVICE_ATTRIBUTE_##name)
        const SimModel *model = sim_model(device->gpu);
        Device record = {
            .kind = CUPTI_ACTIVITY_KIND_DEVICE, .id = id, .name = model->name, .globalMemorySize = model->memory, .isCudaVisible = true,
            .computeCapabilityMajor = model->major, .computeCapabilityMinor = model->minor,
            .numMultiprocessors = GET(MULTIPROCESSOR_COUNT), .l2CacheSize = GET(L2_CACHE_SIZE), .coreClockRate = GET(CLOCK_RATE),
            .numThreadsPerWarp = GET(WARP_SIZE), .maxWarpsPerMultiprocessor = GET(MAX_THREADS_PER_MULTIPROCESSOR) / GET(WARP_SIZE),
            .maxThreadsPerBlock = GET(MAX_THREADS_PER_BLOCK), .maxRegistersPerBlock = GET(MAX_REGISTERS_PER_BLOCK),
            .maxRegistersPerMultiprocessor = GET(MAX_REGISTERS_PER_MULTIPROCESSOR),
            .maxSharedMemoryPerBlock = GET(MAX_SHARED_MEMORY_PER_BLOCK),
            .maxSharedMemoryPerMultiprocessor = GET(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
            .isMigEnabled = device->instance > 0, .gpuInstanceId = device->instance ?: UINT32_MAX,
        };
        sim_uuid(device->gpu, 0, (uint8_t *)record.uuid.bytes);
        if (device->instance) sim_uuid(device->gpu, device->instance, (uint8_t *)record.migUuid.bytes);
        sim_record(&record, sizeof record, 0);
    }
}

void sim_record_context(CUcontext context) {
    RECORD(CONTEXT, 0, Context, .contextId = context->id, .deviceId = context->device,
           .computeApiKind = CUPTI_ACTIVITY_COMPUTE_API_CUDA, .nullStreamId = context->null_stream->id);
}

void sim_record_stream(CUstream stream) {
    RECORD(STREAM, 0, CUpti_ActivityStream, .contextId = stream->context->id, .streamId = stream->id,
           .flag = stream == stream->context->null_stream ? CUPTI_ACTIVITY_STREAM_CREATE_FLAG_NULL
                   : stream->blocking                     ? CUPTI_ACTIVITY_STREAM_CREATE_FLAG_DEFAULT
                                                          : CUPTI_ACTIVITY_STREAM_CREATE_FLAG_NON_BLOCKING);
}
