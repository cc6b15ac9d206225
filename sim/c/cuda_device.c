/* Start-up, injection and devices.
 *
 * Settings: DRIVER is what cuDriverGetVersion says (the release of the headers). */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "driver.h"

static SimDevice devices[SIM_MAX_GPUS];
static int device_count;

/* Finds the GPU or instance that one entry of CUDA_VISIBLE_DEVICES names, by index or by a UUID's start. */
static bool find(const char *entry, size_t length, SimDevice *out) {
    unsigned instances = sim_setting("MIG", 0), first = instances ? SIM_FIRST_INSTANCE : 0;
    for (unsigned gpu = 0; gpu < sim_gpus(); gpu++) {
        char text[SIM_UUID_TEXT];
        *out = (SimDevice){gpu, first};
        if ((size_t)sprintf(text, "%u", gpu) == length && !strncmp(entry, text, length)) return true;
        sim_uuid_text(gpu, 0, text);
        if (length > 4 && !strncmp(entry, text, length)) return true;
        for (; out->instance < first + instances; out->instance++) {
            sim_uuid_text(gpu, out->instance, text);
            if (length > 4 && !strncmp(entry, text, length)) return true;
        }
    }
    return false;
}

static void list_devices(void) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15";
    /* The list ends at its first bad entry, and a process sees one MIG instance at most. */
    while (device_count < SIM_MAX_GPUS && find(entry, strcspn(entry, ","), &devices[device_count])) {
        entry = strchr(entry, ',');
        if (devices[device_count++].instance || !entry++) break;
    }
}

static _Thread_local bool injecting;

static void inject(void) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialise)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
    SIM_REQUIRE(initialise || !path, "cannot inject %s: %s", path, dlerror());
    injecting = true;
    SIM_REQUIRE(!initialise || initialise() == 1, "InitializeInjection did not return 1");
    injecting = false;
}

static void initialise(void) {
    inject();
    list_devices();
    sim_initialised = device_count > 0;
    if (sim_initialised) sim_resource(CUPTI_CBID_RESOURCE_CU_INIT_FINISHED, NULL, NULL, NULL);
}

SIM_API(cuInit, (unsigned flags), flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    SIM_REQUIRE(!injecting, "cuInit was called from InitializeInjection, which runs inside cuInit");
    if (!sim_initialised) pthread_once(&once, initialise);
    return sim_initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

int sim_driver_version(void) { return sim_setting("DRIVER", CUDA_VERSION); }

SIM_API(cuDriverGetVersion, (int *version), version) {
    *p->driverVersion = sim_driver_version();
    return CUDA_SUCCESS;
}

const SimDevice *sim_device(CUdevice device) { return device >= 0 && device < device_count ? &devices[device] : NULL; }

SIM_API(cuDeviceGetCount, (int *count), count) {
    *p->count = device_count;
    return CUDA_SUCCESS;
}

SIM_API(cuDeviceGet, (CUdevice *device, int ordinal), device, ordinal) {
    if (!sim_device(p->ordinal)) return CUDA_ERROR_INVALID_DEVICE;
    *p->device = p->ordinal;
    return CUDA_SUCCESS;
}

SIM_API(cuDeviceGetName, (char *name, int size, CUdevice device), name, size, device) {
    if (!sim_device(p->dev)) return CUDA_ERROR_INVALID_DEVICE;
    snprintf(p->name, p->len, "%s", sim_model(devices[p->dev].gpu)->name);
    return CUDA_SUCCESS;
}

static CUresult uuid(CUuuid *out, CUdevice device, bool of_instance) {
    if (!sim_device(device)) return CUDA_ERROR_INVALID_DEVICE;
    sim_uuid(devices[device].gpu, of_instance ? devices[device].instance : 0, (uint8_t *)out->bytes);
    return CUDA_SUCCESS;
}

#undef cuDeviceGetUuid
SIM_API(cuDeviceGetUuid, (CUuuid *out, CUdevice device), out, device) { return uuid(p->uuid, p->dev, false); }
SIM_API(cuDeviceGetUuid_v2, (CUuuid *out, CUdevice device), out, device) { return uuid(p->uuid, p->dev, true); }

SIM_API(cuDeviceTotalMem_v2, (size_t *bytes, CUdevice device), bytes, device) {
    if (!sim_device(p->dev)) return CUDA_ERROR_INVALID_DEVICE;
    *p->bytes = sim_model(devices[p->dev].gpu)->memory / (devices[p->dev].instance ? 8 : 1);
    return CUDA_SUCCESS;
}

int sim_attribute(CUdevice device, CUdevice_attribute attribute) {
    const SimModel *model = sim_model(devices[device].gpu);
    bool hopper = model->major >= 9;
#define IS(name, value) case CU_DEVICE_ATTRIBUTE_##name: return value
    switch (attribute) {
        IS(COMPUTE_CAPABILITY_MAJOR, model->major);
        IS(COMPUTE_CAPABILITY_MINOR, model->minor);
        IS(MULTIPROCESSOR_COUNT, model->multiprocessors / (devices[device].instance ? 8 : 1));
        IS(L2_CACHE_SIZE, (hopper ? 50 : 40) << 20);
        IS(CLOCK_RATE, hopper ? 1980000 : 1410000);
        IS(MEMORY_CLOCK_RATE, hopper ? 2619000 : 1215000);
        IS(GLOBAL_MEMORY_BUS_WIDTH, 5120);
        IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, (hopper ? 228 : 164) << 10);
        IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, (hopper ? 227 : 163) << 10);
        IS(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10);
        IS(MAX_THREADS_PER_BLOCK, 1024);
        IS(MAX_THREADS_PER_MULTIPROCESSOR, 2048);
        IS(MAX_REGISTERS_PER_BLOCK, 65536);
        IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536);
        IS(WARP_SIZE, 32);
        IS(PCI_BUS_ID, devices[device].gpu + 1);
        IS(COOPERATIVE_LAUNCH, 1);
        IS(MEMORY_POOLS_SUPPORTED, 1);
        IS(UNIFIED_ADDRESSING, 1);
        default: return 0;
    }
}

SIM_API(cuDeviceGetAttribute, (int *value, CUdevice_attribute attribute, CUdevice device), value, attribute, device) {
    if (!sim_device(p->dev)) return CUDA_ERROR_INVALID_DEVICE;
    *p->pi = sim_attribute(p->dev, p->attrib);
    return CUDA_SUCCESS;
}
