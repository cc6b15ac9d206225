/* libnvidia-ml: the GPUs and their plain facts. It has enough for the real libdcgm to run on. */
#include "nvml.h"

#include <string.h>
#include <unistd.h>

static Device devices[SIM_MAX_GPUS][1 + SIM_MIG_SLOTS];

__attribute__((constructor)) static void number_devices(void) {
    for (unsigned gpu = 0; gpu < SIM_MAX_GPUS; gpu++)
        for (unsigned slot = 0; slot <= SIM_MIG_SLOTS; slot++)
            devices[gpu][slot] = (Device){gpu, slot ? SIM_FIRST_INSTANCE + slot - 1 : 0};
}

Device *nvml_device(unsigned gpu, unsigned instance) {
    return &devices[gpu][instance ? instance - SIM_FIRST_INSTANCE + 1 : 0];
}

static int copy(const char *text, char *out, unsigned size) {
    return (unsigned)snprintf(out, size, "%s", text) < size ? 0 : INSUFFICIENT_SIZE;
}

/* Defines a call whose one result is a number. */
#define FACT(name, type, value)           \
    int name(Device *device, type *out) { \
        DEVICE_CALL();                    \
        *out = (value);                   \
        return 0;                         \
    }

int nvmlInit_v2(void) {
    SIM_CALL();
    sim_stall();
    return 0;
}

int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return 0; }

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    SIM_CALL();
    return copy("580.65.06", out, size);
}

int nvmlSystemGetNVMLVersion(char *out, unsigned size) {
    SIM_CALL();
    return copy("13.580.65.06", out, size);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    SIM_CALL();
    *count = sim_gpus();
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    SIM_CALL();
    if (index >= sim_gpus()) return INVALID_ARGUMENT;
    if (sim_setting("CLOSED", 0) >> index & 1) return NO_PERMISSION;
    *out = nvml_device(index, 0);
    return 0;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, Device **out) {
    SIM_CALL();
    for (unsigned gpu = 0; gpu < sim_gpus(); gpu++)
        for (Device *device = devices[gpu]; device <= devices[gpu] + nvml_instances(); device++) {
            char uuid[SIM_UUID_TEXT];
            sim_uuid_text(gpu, device->instance, uuid);
            if (strcmp(uuid, wanted)) continue;
            *out = device;
            return 0;
        }
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(Device *device, char *out, unsigned size) {
    DEVICE_CALL();
    char uuid[SIM_UUID_TEXT];
    sim_uuid_text(device->gpu, device->instance, uuid);
    return copy(uuid, out, size);
}

int nvmlDeviceGetName(Device *device, char *out, unsigned size) {
    DEVICE_CALL();
    char name[96];
    snprintf(name, sizeof name, device->instance ? "%s MIG 1g.5gb" : "%s", sim_model(device->gpu)->name);
    return copy(name, out, size);
}

int nvmlDeviceGetCudaComputeCapability(Device *device, int *major, int *minor) {
    DEVICE_CALL();
    *major = sim_model(device->gpu)->major;
    *minor = sim_model(device->gpu)->minor;
    return 0;
}

typedef struct {
    char short_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
} PciInfo;

int nvmlDeviceGetPciInfo_v3(Device *device, PciInfo *out) {
    DEVICE_CALL();
    *out = (PciInfo){.bus = 0x10 + device->gpu % SIM_MAX_GPUS, .device_id = 0x10de};
    snprintf(out->short_id, sizeof out->short_id, "0000:%02X:00.0", out->bus);
    snprintf(out->id, sizeof out->id, "00000000:%02X:00.0", out->bus);
    return 0;
}

FACT(nvmlDeviceGetIndex, unsigned, device->gpu)
FACT(nvmlDeviceGetMinorNumber, unsigned, device->gpu)
FACT(nvmlDeviceGetPowerUsage, unsigned, 60000 + 240000 * sim_load() * sim_share(device->gpu, 0))
FACT(nvmlDeviceGetCurrentClocksThrottleReasons, unsigned long long, sim_setting("THROTTLE", 0))
FACT(nvmlDeviceGetCurrentClocksEventReasons, unsigned long long, sim_setting("THROTTLE", 0))

int nvmlDeviceGetTemperature(Device *device, unsigned sensor, unsigned *celsius) {
    DEVICE_CALL();
    *celsius = 35 + 30 * sim_load();
    return 0;
}

int nvmlDeviceGetMaxClockInfo(Device *device, unsigned clock, unsigned *megahertz) {
    DEVICE_CALL();
    *megahertz = 1410;
    return 0;
}

int nvmlDeviceGetClockInfo(Device *device, unsigned clock, unsigned *megahertz) {
    DEVICE_CALL();
    *megahertz = sim_setting("THROTTLE", 0) ? 1110 : 1410;
    return 0;
}

int nvmlDeviceGetUtilizationRates(Device *device, unsigned percent[2]) {
    DEVICE_CALL();
    if (nvml_instances()) return NOT_SUPPORTED;
    percent[0] = 100 * sim_load();
    percent[1] = 40 * sim_load();
    return 0;
}

typedef struct {
    unsigned pid;
    unsigned long long memory;
    unsigned gpu_instance, compute_instance;
} Process;

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *out) {
    DEVICE_CALL();
    unsigned room = *count;
    *count = 1 + sim_setting("PROCESSES", 0);
    if (room < *count) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) out[i] = (Process){getpid() + i, 512 << 20, -1, -1};
    return 0;
}

/* libdcgm 3.2.6 hangs at start without an event set. No event ever comes. */
int nvmlEventSetCreate(void **set) {
    *set = devices;
    return 0;
}

int nvmlEventSetFree(void *set) { return 0; }
int nvmlDeviceRegisterEvents(Device *device, uint64_t types, void *set) { return 0; }

int nvmlEventSetWait_v2(void *set, void *event, unsigned milliseconds) {
    usleep(1000 * milliseconds);
    return TIMEOUT;
}
