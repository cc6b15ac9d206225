/* CUPTI's life cycle, its link to the driver, and the stateless calls that NVIDIA's library answers. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

#include "tool.h"

void *sim_real(const char *name) {
    Dl_info self;
    char path[PATH_MAX];
    dladdr(sim_real, &self);
    snprintf(path, sizeof path, "%.*s/nvidia-cupti.so", (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname);
    void *library = dlopen(path, RTLD_NOW), *function = library ? dlsym(library, name) : NULL;
    SIM_REQUIRE(function, "cannot load %s: %s", name, dlerror());
    return function;
}

CUptiResult sim_check_driver(void) {
    return sim_driver_version() / 1000 < CUDA_VERSION / 1000 ? CUPTI_ERROR_NOT_INITIALIZED : CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    SIM_CUPTI_CALL();
    *version = CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *timestamp) {
    SIM_CUPTI_CALL();
    *timestamp = sim_now();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    SIM_CUPTI_CALL();
    return SIM_REAL(cuptiGetResultString)(result, text);
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    SIM_CUPTI_CALL();
    return SIM_REAL(cuptiGetCallbackName)(domain, id, name);
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t size, CUpti_Activity **record) {
    SIM_CUPTI_CALL();
    return SIM_REAL(cuptiActivityGetNextRecord)(buffer, size, record);
}

CUptiResult cuptiGetContextId(CUcontext context, uint32_t *id) {
    SIM_CUPTI_CALL();
    if (!SIM_ALIVE(context)) return CUPTI_ERROR_INVALID_CONTEXT;
    *id = context->id;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetDeviceId(CUcontext context, uint32_t *id) {
    SIM_CUPTI_CALL();
    context = context ?: sim_current();
    if (!SIM_ALIVE(context)) return CUPTI_ERROR_INVALID_DEVICE;
    *id = context->device;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t per_thread, uint32_t *id) {
    SIM_CUPTI_CALL();
    if (sim_resolve(context, &stream, per_thread) || (context && stream->context != context)) return CUPTI_ERROR_INVALID_STREAM;
    *id = stream->id;
    return CUPTI_SUCCESS;
}
