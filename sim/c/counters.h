/* What the files of the simulated Range Profiler share. Config images are NVIDIA's own; counter images are not. */
#pragma once

#include "tool.h"

#include <cupti_profiler_target.h>
#include <cupti_target.h>

/* Parts the names of nested ranges. */
#define SIM_NESTING "\x1f"

/* What ran inside a range, from which every metric's value is made up. */
typedef struct {
    const char *name;
    uint64_t blocks, warps, threads, nanoseconds;
    /* False if passes were missing when it was decoded. */
    bool complete;
} SimRange;

typedef struct {
    uint64_t magic, size, count;
    int multiprocessors;
    /* Lists as sim_metric_list makes them: what the image has room for, and what the configuration collected. */
    const char *room_for, *collected;
    SimRange ranges[];
} SimImage;

#define SIM_IMAGE_MAGIC 0x53494d494d414745
#define SIM_AVAILABILITY "every counter of the simulated GPU is available"

/* Checks that the bytes are a whole counter image, and copies its header out. They need not be aligned. */
SimImage sim_image(const uint8_t *bytes, size_t size);
SimRange sim_image_range(const uint8_t *bytes, size_t size, size_t index);
/* The range's name, from malloc. */
char *sim_range_name(SimRange range, const char *delimiter);

/* Adds metrics to a list, which lives for ever. A null list is empty. */
const char *sim_metric_list(const char *list, const char **metrics, size_t count);
/* The metrics that a config image collects. Aborts if cuptiProfilerHostGetConfigImage did not make it. */
const char *sim_config_metrics(const uint8_t *config, size_t size);
double sim_value(const SimImage *image, const SimRange *range, const char *metric);
uint64_t sim_hash(const void *bytes, size_t size);

/* Aborts unless cuptiProfilerInitialize has succeeded, since the real calls can crash. */
void sim_require_profiler(const char *call);
/* Takes and returns the counters of one GPU. The node's lock is held while any are taken. */
CUptiResult sim_reserve(CUdevice device);
void sim_unreserve(CUdevice device);
