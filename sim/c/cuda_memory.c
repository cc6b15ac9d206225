/* Allocations, copies and fills. Device memory is host memory. */
#include <stdlib.h>

#include "driver.h"

#define DEVICE CUPTI_ACTIVITY_MEMORY_KIND_DEVICE
#define PAGEABLE CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
#define PINNED CUPTI_ACTIVITY_MEMORY_KIND_PINNED

/* Bytes a nanosecond. */
enum { BUS_SPEED = 25, MEMORY_SPEED = 1500, LATENCY = 1000 };

typedef struct {
    _Alignas(16) size_t bytes;
} Header;

static CUresult allocate(const SimApi *api, void *out, size_t bytes, CUpti_ActivityMemoryKind kind) {
    if (!api->context) return CUDA_ERROR_INVALID_CONTEXT;
    bool fits = bytes <= sim_model(sim_device(api->context->device)->gpu)->memory;
    Header *header = fits ? calloc(1, sizeof *header + bytes) : NULL;
    if (!header) return CUDA_ERROR_OUT_OF_MEMORY;
    header++->bytes = bytes;
    memcpy(out, &header, sizeof header);
    SIM_TELL(memory, api, true, kind, header, bytes);
    return CUDA_SUCCESS;
}

static CUresult release(const SimApi *api, void *address, CUpti_ActivityMemoryKind kind) {
    if (!address) return CUDA_SUCCESS;
    Header *header = (Header *)address - 1;
    if (api->context) SIM_TELL(memory, api, false, kind, address, header->bytes);
    free(header);
    return CUDA_SUCCESS;
}

SIM_API(cuMemAlloc_v2, (CUdeviceptr *address, size_t bytes), address, bytes) {
    return sim_unsafe_in_capture() ?: allocate(api, p->dptr, p->bytesize, DEVICE);
}

SIM_API(cuMemAllocAsync, (CUdeviceptr *address, size_t bytes, CUstream stream), address, bytes, stream) {
    return allocate(api, p->dptr, p->bytesize, DEVICE);
}

SIM_API(cuMemHostAlloc, (void **address, size_t bytes, unsigned flags), address, bytes, flags) {
    return sim_unsafe_in_capture() ?: allocate(api, p->pp, p->bytesize, PINNED);
}

SIM_API(cuMemFree_v2, (CUdeviceptr address), address) { return sim_unsafe_in_capture() ?: release(api, (void *)p->dptr, DEVICE); }
SIM_API(cuMemFreeAsync, (CUdeviceptr address, CUstream stream), address, stream) { return release(api, (void *)p->dptr, DEVICE); }
SIM_API(cuMemFreeHost, (void *address), address) { return sim_unsafe_in_capture() ?: release(api, p->p, PINNED); }

static CUresult copy(const SimApi *api, CUpti_ActivityMemcpyKind kind, uintptr_t to, uintptr_t from, size_t bytes, CUstream stream) {
    return sim_submit(api, stream, false, (SimWork){
        SIM_COPY, LATENCY + bytes / (kind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOD ? MEMORY_SPEED : BUS_SPEED),
        .to = (void *)to, .from = (void *)from, .bytes = bytes, .copy_kind = kind,
        .from_kind = kind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD ? PAGEABLE : DEVICE,
        .to_kind = kind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH ? PAGEABLE : DEVICE,
    });
}

/* Defines a copy and its asynchronous twin. */
#define COPIES(Name, KIND, To, target, From, source)                                                      \
    SIM_API(cuMemcpy##Name##_v2, (To to, From from, size_t bytes), to, from, bytes) {                     \
        SIM_TRY(copy(api, KIND, (uintptr_t)p->target, (uintptr_t)p->source, p->ByteCount, NULL));         \
        sim_wait_until(api->context->null_stream->busy_until);                                            \
        return CUDA_SUCCESS;                                                                              \
    }                                                                                                     \
    SIM_API(cuMemcpy##Name##Async_v2, (To to, From from, size_t bytes, CUstream stream), to, from, bytes, stream) { \
        return copy(api, KIND, (uintptr_t)p->target, (uintptr_t)p->source, p->ByteCount, p->hStream);     \
    }

COPIES(HtoD, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, CUdeviceptr, dstDevice, const void *, srcHost)
COPIES(DtoH, CUPTI_ACTIVITY_MEMCPY_KIND_DTOH, void *, dstHost, CUdeviceptr, srcDevice)
COPIES(DtoD, CUPTI_ACTIVITY_MEMCPY_KIND_DTOD, CUdeviceptr, dstDevice, CUdeviceptr, srcDevice)

static CUresult fill(const SimApi *api, CUdeviceptr to, uint8_t value, size_t bytes, CUstream stream) {
    SimWork work = {SIM_FILL, LATENCY + bytes / MEMORY_SPEED, .to = (void *)to, .bytes = bytes, .to_kind = DEVICE, .value = value};
    return sim_submit(api, stream, false, work);
}

SIM_API(cuMemsetD8_v2, (CUdeviceptr to, unsigned char value, size_t bytes), to, value, bytes) {
    return fill(api, p->dstDevice, p->uc, p->N, NULL);
}

SIM_API(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream), to, value, bytes, stream) {
    return fill(api, p->dstDevice, p->uc, p->N, p->hStream);
}
