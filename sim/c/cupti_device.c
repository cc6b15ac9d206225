/* The profiler's view of devices, and who holds their counters.
 *
 * Settings: UNSUPPORTED names the field of cuptiProfilerDeviceSupported that rules the GPU out, such as vGpu. */
#include <dlfcn.h>

#include "counters.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool initialised;
static _Atomic unsigned reserved;
static int token;

bool sim_profiles(void) { return reserved; }

CUptiResult sim_reserve(CUdevice device) {
    SIM_LOCK(lock);
    if (reserved & 1u << device) return CUPTI_ERROR_HARDWARE_BUSY;
    if (!reserved) token = sim_take_counters();
    if (token < 0) return token == SIM_DENIED ? CUPTI_ERROR_INSUFFICIENT_PRIVILEGES : CUPTI_ERROR_HARDWARE_BUSY;
    reserved |= 1u << device;
    return CUPTI_SUCCESS;
}

void sim_unreserve(CUdevice device) {
    SIM_LOCK(lock);
    reserved &= ~(1u << device);
    if (!reserved) sim_release_counters(token);
}

void sim_require_profiler(const char *call) { SIM_REQUIRE(initialised, "%s was called before cuptiProfilerInitialize succeeded", call); }

CUptiResult cuptiProfilerInitialize(CUpti_Profiler_Initialize_Params *p) {
    SIM_PARAMS_CALL(CUpti_Profiler_Initialize_Params);
    SIM_TRY(sim_check_driver());
    /* The real library finds these only if the client has loaded them, or they are on the loader's path. */
    bool has_nvperf = dlopen("libnvperf_host.so", RTLD_LAZY | RTLD_NOLOAD) && dlopen("libnvperf_target.so", RTLD_LAZY | RTLD_NOLOAD);
    if (!sim_initialised || !has_nvperf) return CUPTI_ERROR_NOT_INITIALIZED;
    initialised = true;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiProfilerDeInitialize(CUpti_Profiler_DeInitialize_Params *p) {
    SIM_PARAMS_CALL(CUpti_Profiler_DeInitialize_Params);
    initialised = false;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiDeviceGetChipName(CUpti_Device_GetChipName_Params *p) {
    SIM_PARAMS_CALL(CUpti_Device_GetChipName_Params);
    sim_require_profiler(__func__);
    if (!sim_device(p->deviceIndex)) return CUPTI_ERROR_INVALID_PARAMETER;
    p->pChipName = sim_model(sim_device(p->deviceIndex)->gpu)->chip;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiProfilerDeviceSupported(CUpti_Profiler_DeviceSupported_Params *p) {
#if SIM_HAS_RANGE_PROFILER
    SIM_SIZED_CALL(CUPTI_PROFILER_STRUCT_SIZE(CUpti_Profiler_DeviceSupported_Params, api), CUpti_Profiler_DeviceSupported_Params_STRUCT_SIZE);
#else
    SIM_PARAMS_CALL(CUpti_Profiler_DeviceSupported_Params);
#endif
    sim_require_profiler(__func__);
    if (!sim_device(p->cuDevice)) return CUPTI_ERROR_INVALID_PARAMETER;
    const char *reason = sim_text_setting("UNSUPPORTED");
#define LEVEL(fails) ((fails) ? CUPTI_PROFILER_CONFIGURATION_UNSUPPORTED : CUPTI_PROFILER_CONFIGURATION_SUPPORTED)
#define ANSWER(field) p->field = LEVEL(reason && !strcmp(reason, #field))
    p->isSupported = LEVEL(reason);
    ANSWER(architecture);
    ANSWER(sli);
    ANSWER(vGpu);
    ANSWER(confidentialCompute);
    ANSWER(cmp);
#if SIM_HAS_RANGE_PROFILER
    ANSWER(wsl);
#endif
    return CUPTI_SUCCESS;
}

CUptiResult cuptiProfilerGetCounterAvailability(CUpti_Profiler_GetCounterAvailability_Params *p) {
    SIM_SIZED_CALL(CUPTI_PROFILER_STRUCT_SIZE(CUpti_Profiler_GetCounterAvailability_Params, pCounterAvailabilityImage),
                   CUpti_Profiler_GetCounterAvailability_Params_STRUCT_SIZE);
    sim_require_profiler(__func__);
    CUcontext context = p->ctx ?: sim_current();
    if (!SIM_ALIVE(context)) return CUPTI_ERROR_INVALID_CONTEXT;
    if (p->pCounterAvailabilityImage) {
        SIM_REQUIRE(p->counterAvailabilityImageSize >= sizeof SIM_AVAILABILITY, "the counter availability image is too small");
        SIM_TRY(sim_reserve(context->device));
        sim_unreserve(context->device);
        memcpy(p->pCounterAvailabilityImage, SIM_AVAILABILITY, sizeof SIM_AVAILABILITY);
    }
    p->counterAvailabilityImageSize = sizeof SIM_AVAILABILITY;
    return CUPTI_SUCCESS;
}
