/* libnvidia-ml: GPM, which reads the DCP fields from Hopper on, with no privilege and no lock. */
#include "nvml.h"

#include <stdlib.h>
#include <time.h>

typedef struct {
    Device *device;
    double load, seconds;
} Sample;

typedef struct {
    unsigned id;
    int status;
    double value;
    char *names[3];
} Metric;

typedef struct {
    unsigned version, count;
    Sample *first, *second;
    Metric metrics[];
} Request;

static bool has_gpm(Device *device) { return sim_model(device->gpu)->major >= 9; }

int nvmlGpmQueryDeviceSupport(Device *device, unsigned version_and_support[2]) {
    DEVICE_CALL();
    if (version_and_support[0] != 1) return BAD_VERSION;
    version_and_support[1] = has_gpm(device);
    return 0;
}

int nvmlGpmSampleAlloc(Sample **sample) {
    SIM_CALL();
    *sample = calloc(1, sizeof(Sample));
    sim_live("gpm sample", 1);
    return 0;
}

int nvmlGpmSampleFree(Sample *sample) {
    free(sample);
    sim_live("gpm sample", -1);
    return 0;
}

static int take(Device *device, Sample *sample) {
    if (!has_gpm(device)) return NOT_SUPPORTED;
    sim_stall();
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *sample = (Sample){device, sim_load(), now.tv_sec + now.tv_nsec / 1e9};
    return 0;
}

int nvmlGpmSampleGet(Device *device, Sample *sample) {
    DEVICE_CALL();
    return take(device, sample);
}

int nvmlGpmMigSampleGet(Device *device, unsigned instance, Sample *sample) {
    DEVICE_CALL();
    SIM_REQUIRE(!device->instance, "nvmlGpmMigSampleGet takes the parent device");
    if (instance - SIM_FIRST_INSTANCE >= nvml_instances()) return INVALID_ARGUMENT;
    return take(nvml_device(device->gpu, instance), sample);
}

int nvmlGpmMetricsGet(Request *request) {
    SIM_CALL();
    if (request->version != 1) return BAD_VERSION;
    Sample *first = request->first, *second = request->second;
    if (!first->device || first->device != second->device || second->seconds <= first->seconds) return INVALID_ARGUMENT;
    /* Taking the lesser load keeps an interval that spans a change from passing for a busy one. */
    double load = first->load < second->load ? first->load : second->load;
    for (Metric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        metric->status = NOT_SUPPORTED;
        for (unsigned i = 0; i < SIM_FIELD_COUNT; i++) {
            if (SIM_FIELDS[i].gpm_id != metric->id) continue;
            metric->status = 0;
            metric->value = SIM_FIELDS[i].full * load * sim_share(second->device->gpu, second->device->instance);
        }
    }
    return 0;
}
