/* What the parts of the simulated libnvidia-ml share. NVIDIA's nvml.h is in no wheel that the simulator uses.
 *
 * Settings beyond node.h's:
 *   CLOSED     the bit mask of GPUs that are counted and cannot be opened, as behind a job's device cgroup (0)
 *   THROTTLE   the bit mask of reasons why clocks are held down (0)
 *   PROCESSES  how many other processes compute on each GPU (0) */
#pragma once

#include "nvml_load.h"

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { TIMEOUT = 10, BAD_VERSION = 25 };

/* Opens a call on a device. libdcgm 3.x passes null for a GPU that it could not open. */
#define DEVICE_CALL() \
    SIM_CALL();       \
    if (!device) return INVALID_ARGUMENT

/* Any of NVML's handles. `instance` is a GPU instance's id, or 0 for the whole GPU. */
typedef struct {
    unsigned gpu, instance;
} Device;

Device *nvml_device(unsigned gpu, unsigned instance);
unsigned nvml_instances(void);
