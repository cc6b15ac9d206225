/* The profiler's host API. NVIDIA's library answers all of it but what reads a counter image. */
#include "counters.h"

#if SIM_HAS_RANGE_PROFILER
#include <cupti_profiler_host.h>
#include <stdlib.h>

struct CUpti_Profiler_Host_Object {
    SimObject object;
    CUpti_Profiler_Host_Object *real;
    const char *metrics;
};

typedef struct Config {
    struct Config *next;
    uint64_t hash;
    const char *metrics;
} Config;

static SimPool hosts;
static Config *configs;

/* Calls NVIDIA's function with its own host object in place of the simulator's. */
#define ON_REAL_HOST(name)                                                        \
    ({                                                                            \
        CUpti_Profiler_Host_Object *own_ = p->pHostObject;                        \
        SIM_REQUIRE(SIM_ALIVE(own_), #name " was given a dead host object");      \
        p->pHostObject = own_->real;                                              \
        CUptiResult result_ = SIM_REAL(name)(p);                                  \
        p->pHostObject = own_;                                                    \
        result_;                                                                  \
    })

#define HOST_CALL(Name, body)                                                         \
    CUptiResult cuptiProfilerHost##Name(CUpti_Profiler_Host_##Name##_Params *p) {     \
        SIM_PARAMS_CALL(CUpti_Profiler_Host_##Name##_Params);                         \
        return body;                                                                  \
    }

HOST_CALL(GetSupportedChips, SIM_REAL(cuptiProfilerHostGetSupportedChips)(p))
HOST_CALL(GetNumOfPasses, SIM_REAL(cuptiProfilerHostGetNumOfPasses)(p))
HOST_CALL(GetBaseMetrics, ON_REAL_HOST(cuptiProfilerHostGetBaseMetrics))
HOST_CALL(GetSubMetrics, ON_REAL_HOST(cuptiProfilerHostGetSubMetrics))
HOST_CALL(GetConfigImageSize, ON_REAL_HOST(cuptiProfilerHostGetConfigImageSize))

CUptiResult cuptiProfilerHostGetMetricProperties(CUpti_Profiler_Host_GetMetricProperties_Params *p) {
    SIM_SIZED_CALL(CUPTI_PROFILER_STRUCT_SIZE(CUpti_Profiler_Host_GetMetricProperties_Params, metricType),
                   CUpti_Profiler_Host_GetMetricProperties_Params_STRUCT_SIZE);
    return ON_REAL_HOST(cuptiProfilerHostGetMetricProperties);
}

CUptiResult cuptiProfilerHostInitialize(CUpti_Profiler_Host_Initialize_Params *p) {
    SIM_SIZED_CALL(CUPTI_PROFILER_STRUCT_SIZE(CUpti_Profiler_Host_Initialize_Params, pHostObject), CUpti_Profiler_Host_Initialize_Params_STRUCT_SIZE);
    const uint8_t *availability = p->pCounterAvailabilityImage;
    SIM_REQUIRE(!availability || !strcmp((const char *)availability, SIM_AVAILABILITY), "the counter availability image was not filled");
    p->pCounterAvailabilityImage = NULL;
    CUptiResult result = SIM_REAL(cuptiProfilerHostInitialize)(p);
    p->pCounterAvailabilityImage = availability;
    SIM_TRY(result);
    CUpti_Profiler_Host_Object *host = sim_new(&hosts, sizeof *host);
    host->real = p->pHostObject;
    p->pHostObject = host;
    sim_live("host object", 1);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiProfilerHostDeinitialize(CUpti_Profiler_Host_Deinitialize_Params *p) {
    SIM_PARAMS_CALL(CUpti_Profiler_Host_Deinitialize_Params);
    SIM_TRY(ON_REAL_HOST(cuptiProfilerHostDeinitialize));
    sim_delete(&hosts, p->pHostObject);
    sim_live("host object", -1);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiProfilerHostConfigAddMetrics(CUpti_Profiler_Host_ConfigAddMetrics_Params *p) {
    SIM_PARAMS_CALL(CUpti_Profiler_Host_ConfigAddMetrics_Params);
    SIM_TRY(ON_REAL_HOST(cuptiProfilerHostConfigAddMetrics));
    p->pHostObject->metrics = sim_metric_list(p->pHostObject->metrics, p->ppMetricNames, p->numMetrics);
    return CUPTI_SUCCESS;
}

static Config *find_config(uint64_t hash) {
    Config *config = configs;
    while (config && config->hash != hash) config = config->next;
    return config;
}

CUptiResult cuptiProfilerHostGetConfigImage(CUpti_Profiler_Host_GetConfigImage_Params *p) {
    SIM_PARAMS_CALL(CUpti_Profiler_Host_GetConfigImage_Params);
    SIM_TRY(ON_REAL_HOST(cuptiProfilerHostGetConfigImage));
    uint64_t hash = sim_hash(p->pConfigImage, p->configImageSize);
    SIM_LOCK(sim_driver_lock);
    Config *config = find_config(hash);
    if (!config) {
        config = malloc(sizeof *config);
        *config = (Config){configs, hash, ""};
        configs = config;
    }
    /* Different metrics can need the same counters, and so have the same image. */
    const char *metrics = p->pHostObject->metrics ?: "";
    if (!strstr(config->metrics, metrics)) config->metrics = sim_metric_list(config->metrics, &metrics, 1);
    return CUPTI_SUCCESS;
}

const char *sim_config_metrics(const uint8_t *bytes, size_t size) {
    uint64_t hash = sim_hash(bytes, size);
    SIM_LOCK(sim_driver_lock);
    Config *config = find_config(hash);
    SIM_REQUIRE(config, "a config image was freed, moved or changed");
    return config->metrics;
}

CUptiResult cuptiProfilerHostGetRangeName(CUpti_Profiler_Host_GetRangeName_Params *p) {
    SIM_PARAMS_CALL(CUpti_Profiler_Host_GetRangeName_Params);
    p->pRangeName = sim_range_name(sim_image_range(p->pCounterDataImage, p->counterDataImageSize, p->rangeIndex), p->delimiter);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiProfilerHostEvaluateToGpuValues(CUpti_Profiler_Host_EvaluateToGpuValues_Params *p) {
    SIM_PARAMS_CALL(CUpti_Profiler_Host_EvaluateToGpuValues_Params);
    SIM_REQUIRE(SIM_ALIVE(p->pHostObject), "%s was given a dead host object", __func__);
    SimImage image = sim_image(p->pCounterDataImage, p->counterDataImageSize);
    SimRange range = sim_image_range(p->pCounterDataImage, p->counterDataImageSize, p->rangeIndex);
    for (size_t i = 0; i < p->numMetrics; i++) p->pMetricValues[i] = sim_value(&image, &range, p->ppMetricNames[i]);
    return CUPTI_SUCCESS;
}
#endif
