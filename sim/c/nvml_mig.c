/* libnvidia-ml: MIG. Every GPU instance has one slice, and one compute instance. */
#include "nvml.h"

enum { PROFILE_ID = 19 };

unsigned nvml_instances(void) {
    long instances = sim_setting("MIG", 0);
    SIM_REQUIRE(instances >= 0 && instances <= SIM_MIG_SLOTS, "a GPU has at most %d instances", SIM_MIG_SLOTS);
    return instances;
}

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    DEVICE_CALL();
    *current = *pending = nvml_instances() > 0;
    return 0;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
    DEVICE_CALL();
    *count = SIM_MIG_SLOTS;
    return 0;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned index, Device **out) {
    DEVICE_CALL();
    if (index >= nvml_instances()) return NOT_FOUND;
    *out = nvml_device(device->gpu, SIM_FIRST_INSTANCE + index);
    return 0;
}

int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) {
    DEVICE_CALL();
    *id = device->instance;
    return device->instance ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeInstanceId(Device *device, unsigned *id) {
    DEVICE_CALL();
    *id = 0;
    return device->instance ? 0 : NOT_SUPPORTED;
}

typedef struct {
    unsigned version, id, peer_to_peer, slices, instances, multiprocessors, engines[5];
    uint64_t mebibytes;
    char name[96];
} GpuProfile;

int nvmlDeviceGetGpuInstanceProfileInfoV(Device *device, unsigned profile, GpuProfile *out) {
    if (profile) return INVALID_ARGUMENT;
    *out = (GpuProfile){out->version, PROFILE_ID, 0, 1, SIM_MIG_SLOTS, 14, {0}, 4864, "MIG 1g.5gb"};
    return 0;
}

typedef struct {
    unsigned id, peer_to_peer, slices, instances, multiprocessors, engines[5];
    uint64_t mebibytes;
} UnnamedGpuProfile;

int nvmlDeviceGetGpuInstanceProfileInfo(Device *device, unsigned profile, UnnamedGpuProfile *out) {
    if (profile) return INVALID_ARGUMENT;
    *out = (UnnamedGpuProfile){PROFILE_ID, 0, 1, SIM_MIG_SLOTS, 14, {0}, 4864};
    return 0;
}

int nvmlDeviceGetGpuInstances(Device *device, unsigned profile, Device **out, unsigned *count) {
    *count = nvml_instances();
    for (unsigned i = 0; i < *count; i++) out[i] = nvml_device(device->gpu, SIM_FIRST_INSTANCE + i);
    return 0;
}

typedef struct {
    Device *gpu;
    unsigned id, profile, first_slice, slices;
} GpuInstance;

int nvmlGpuInstanceGetInfo(Device *instance, GpuInstance *out) {
    unsigned id = instance->instance;
    *out = (GpuInstance){nvml_device(instance->gpu, 0), id, PROFILE_ID, id - SIM_FIRST_INSTANCE, 1};
    return 0;
}

typedef struct {
    unsigned id, slices, instances, multiprocessors, engines[5];
} ComputeProfile;

int nvmlGpuInstanceGetComputeInstanceProfileInfo(Device *instance, unsigned profile, unsigned engine, ComputeProfile *out) {
    if (profile) return INVALID_ARGUMENT;
    *out = (ComputeProfile){0, 1, 1, 14, {0}};
    return 0;
}

int nvmlGpuInstanceGetComputeInstances(Device *instance, unsigned profile, Device **out, unsigned *count) {
    *count = 1;
    *out = instance;
    return 0;
}

typedef struct {
    Device *gpu, *instance;
    unsigned id, profile, first_slice, slices;
} ComputeInstance;

int nvmlComputeInstanceGetInfo_v2(Device *instance, ComputeInstance *out) {
    *out = (ComputeInstance){nvml_device(instance->gpu, 0), instance, 0, 0, 0, 1};
    return 0;
}

int nvmlComputeInstanceGetInfo(Device *instance, ComputeInstance *out) {
    return nvmlComputeInstanceGetInfo_v2(instance, out);
}
