/* Modules and kernel launches.
 *
 * A module is PTX text, of which only the entry names are read. Three kernels have an effect:
 *   vector_add, vector_sub (const int *a, const int *b, int *c, int n)
 *   spin (uint64_t nanoseconds), which never ends if given the largest value
 * Any other kernel does nothing, for a time that grows with its threads.
 *
 * Settings: REUSE_NAMES puts a new kernel's name where an unloaded kernel's was. */
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "driver.h"

struct CUmod_st {
    SimObject object;
    uint32_t id;
    void *functions;
};

static SimPool modules, functions;

static int compare_names(const void *a, const void *b) { return strcmp(((CUfunction)a)->name, ((CUfunction)b)->name); }
static void delete_function(void *function) { sim_delete(&functions, function); }

static CUfunction new_function(const char *name, bool reuse_names) {
    CUfunction function = sim_new(&functions, sizeof *function);
    bool reuse = reuse_names && strlen(name) < sizeof function->reused_name;
    function->name = reuse ? strcpy(function->reused_name, name) : sim_intern(name);
    function->effect = !strcmp(name, "vector_add") ? SIM_ADD
                     : !strcmp(name, "vector_sub") ? SIM_SUBTRACT
                     : !strcmp(name, "spin")       ? SIM_SPIN
                                                   : SIM_IDLE;
    return function;
}

SIM_API(cuModuleLoadData, (CUmodule *module, const void *image), module, image) {
    static _Atomic uint32_t ids;
    if (!api->context) return CUDA_ERROR_INVALID_CONTEXT;
    if (!strstr(p->image, ".entry")) return CUDA_ERROR_INVALID_PTX;
    CUmodule module = *p->module = sim_new(&modules, sizeof *module);
    module->id = ++ids;
    bool reuse_names = sim_setting("REUSE_NAMES", 0);
    for (const char *at = p->image; (at = strstr(at, ".entry"));) {
        at += strlen(".entry");
        at += strspn(at, " \t\r\n");
        char *name = strndup(at, strcspn(at, "( \t\r\n"));
        tsearch(new_function(name, reuse_names), &module->functions, compare_names);
        free(name);
    }
    sim_resource(CUPTI_CBID_RESOURCE_MODULE_LOADED, api->context, NULL, &(CUpti_ModuleResourceData){module->id, strlen(p->image), p->image});
    return CUDA_SUCCESS;
}

SIM_API(cuModuleUnload, (CUmodule module), module) {
    if (!SIM_ALIVE(p->hmod)) return CUDA_ERROR_INVALID_HANDLE;
    sim_resource(CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING, api->context, NULL, &(CUpti_ModuleResourceData){p->hmod->id, 0, NULL});
    tdestroy(p->hmod->functions, delete_function);
    sim_delete(&modules, p->hmod);
    return CUDA_SUCCESS;
}

SIM_API(cuModuleGetFunction, (CUfunction *function, CUmodule module, const char *name), function, module, name) {
    if (!SIM_ALIVE(p->hmod)) return CUDA_ERROR_INVALID_HANDLE;
    CUfunction *found = tfind(&(struct CUfunc_st){.name = p->name}, &p->hmod->functions, compare_names);
    if (!found) return CUDA_ERROR_NOT_FOUND;
    *p->hfunc = *found;
    return CUDA_SUCCESS;
}

static uint64_t product(const unsigned sizes[3]) { return (uint64_t)sizes[0] * sizes[1] * sizes[2]; }

void sim_compute(const SimWork *work) {
    if (work->function->effect != SIM_ADD && work->function->effect != SIM_SUBTRACT) return;
    const unsigned *a = (unsigned *)work->arguments[0], *b = (unsigned *)work->arguments[1];
    unsigned *c = (unsigned *)work->arguments[2], sign = work->function->effect == SIM_ADD ? 1 : -1;
    int64_t count = MIN((int64_t)work->arguments[3], (int64_t)work->grid[0] * work->block[0]);
    for (int64_t i = 0; i < count; i++) c[i] = a[i] + sign * b[i];
}

static CUresult launch(const SimApi *api, CUfunction function, const CUlaunchConfig *config, void **arguments, bool per_thread) {
    if (!SIM_ALIVE(function)) return CUDA_ERROR_INVALID_HANDLE;
    SimWork work = {
        SIM_KERNEL, .function = function, .name = function->name, .shared_memory = config->sharedMemBytes, .registers = 16,
        .grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
        .block = {config->blockDimX, config->blockDimY, config->blockDimZ},
    };
    uint64_t threads = product(work.grid) * product(work.block);
    if (!threads || product(work.block) > 1024 || (function->effect != SIM_IDLE && !arguments)) return CUDA_ERROR_INVALID_VALUE;
    work.duration = 100 + threads / 32;
    if (function->effect == SIM_SPIN) {
        work.duration = MAX(work.duration, *(uint64_t *)arguments[0]);
    } else if (function->effect != SIM_IDLE) {
        for (int i = 0; i < 3; i++) work.arguments[i] = *(CUdeviceptr *)arguments[i];
        work.arguments[3] = *(int *)arguments[3];
    }
    return sim_submit(api, config->hStream, per_thread, work);
}

#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, CUstream stream
#define CONFIG &(CUlaunchConfig){p->gridDimX, p->gridDimY, p->gridDimZ, p->blockDimX, p->blockDimY, p->blockDimZ, p->sharedMemBytes, p->hStream, NULL, 0}

/* Defines the three ways to launch, for the legacy default stream or for the per-thread one. */
#define LAUNCHES(suffix, per_thread)                                                                           \
    SIM_LAUNCH_API(cuLaunchKernel##suffix, f, (CUfunction f, SHAPE, void **arguments, void **extra),           \
                   f, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra) {                              \
        return launch(api, p->f, CONFIG, p->kernelParams, per_thread);                                         \
    }                                                                                                          \
    SIM_LAUNCH_API(cuLaunchCooperativeKernel##suffix, f, (CUfunction f, SHAPE, void **arguments),              \
                   f, gx, gy, gz, bx, by, bz, shared, stream, arguments) {                                     \
        return launch(api, p->f, CONFIG, p->kernelParams, per_thread);                                         \
    }                                                                                                          \
    SIM_LAUNCH_API(cuLaunchKernelEx##suffix, f, (const CUlaunchConfig *config, CUfunction f, void **arguments, void **extra), \
                   config, f, arguments, extra) {                                                              \
        return p->config ? launch(api, p->f, p->config, p->kernelParams, per_thread) : CUDA_ERROR_INVALID_VALUE; \
    }

LAUNCHES(, false)
LAUNCHES(_ptsz, true)
