/* The made-up load on the node, which NVML's GPM and DCGM's profiling module both report.
 *
 * A file named like the lock file, with ".load" added, holds the load in percent. Without one it is 100.
 * While there is one with ".stall" added, the calls that are slow on a real node do not return. */
#pragma once

#include <stdio.h>
#include <unistd.h>

#include "node.h"

enum { SIM_MIG_SLOTS = 7, SIM_FIRST_FIELD = 1001, SIM_FIRST_RATE = 1009, SIM_LAST_RATE = 1012 };

/* From field 1001 on: NVML's id for it, and its value under full load, in percent or MiB a second. */
static const struct {
    unsigned gpm_id;
    double full;
} SIM_FIELDS[] = {{1, 94},    {2, 80},    {3, 43},    {5, 62},    {10, 37}, {11, 2}, {12, 18}, {13, 5},
                  {20, 1200}, {21, 3400}, {61, 9000}, {60, 9100}, {9, 4},   {7, 58}, {6, 1},   {4, 11}};
enum { SIM_FIELD_COUNT = sizeof SIM_FIELDS / sizeof *SIM_FIELDS };

static inline double sim_load(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s.load", sim_text_setting("LOCK") ?: "");
    double percent = 100;
    FILE *file = fopen(path, "re");
    if (file) {
        SIM_REQUIRE(fscanf(file, "%lf", &percent) == 1, "%s holds no number", path);
        fclose(file);
    }
    return percent / 100;
}

static inline void sim_stall(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s.stall", sim_text_setting("LOCK") ?: "");
    while (!access(path, F_OK)) usleep(10000);
}

/* Each GPU does 5% less than the first, and each MIG instance a further 0.5%, so that no two read the same. */
static inline double sim_share(unsigned gpu, unsigned instance) {
    return 1 - 0.05 * gpu - (instance ? 0.005 * (instance - SIM_FIRST_INSTANCE + 1) : 0);
}
