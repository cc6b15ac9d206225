/* The node's hardware and its counter lock. */
#include "node.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static const SimModel MODELS[] = {
    {"GH100", "Simulated H100", 9, 0, 132, 80ull << 30},
    {"GA100", "Simulated A100", 8, 0, 108, 40ull << 30},
};

const char *sim_text_setting(const char *name) {
    char variable[64];
    snprintf(variable, sizeof variable, "GPUPROF_SIM_%s", name);
    return getenv(variable);
}

long sim_setting(const char *name, long fallback) {
    const char *value = sim_text_setting(name);
    return value ? atol(value) : fallback;
}

unsigned sim_gpus(void) {
    long gpus = sim_setting("GPUS", 1);
    SIM_REQUIRE(gpus >= 0 && gpus <= SIM_MAX_GPUS, "a node has at most %d GPUs", SIM_MAX_GPUS);
    return gpus;
}

const SimModel *sim_model(unsigned gpu) {
    const char *chips = sim_text_setting("CHIP") ?: MODELS[0].chip, *chip = chips;
    while (gpu--) chip = strchr(chip, ',') ? strchr(chip, ',') + 1 : chips;
    for (size_t i = 0; i < sizeof MODELS / sizeof *MODELS; i++)
        if (!strncmp(chip, MODELS[i].chip, strlen(MODELS[i].chip))) return &MODELS[i];
    sim_abort("no model has the chip %s", chip);
}

void sim_uuid(unsigned gpu, unsigned instance, uint8_t out[16]) {
    memcpy(out, (uint8_t[16]){0x51, 0xb0, instance, gpu, [9] = instance, [15] = gpu}, 16);
}

void sim_uuid_text(unsigned gpu, unsigned instance, char out[SIM_UUID_TEXT]) {
    uint8_t bytes[16];
    sim_uuid(gpu, instance, bytes);
    out = stpcpy(out, instance ? "MIG" : "GPU");
    for (int i = 0; i < 16; i++) out += sprintf(out, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", bytes[i]);
}

int sim_take_counters(void) {
    if (sim_setting("DENIED", 0)) return SIM_DENIED;
    if (sim_setting("BUSY", 0)) return SIM_BUSY;
    int file = open(sim_text_setting("LOCK") ?: "", O_RDONLY | O_CLOEXEC);
    SIM_REQUIRE(file >= 0, "cannot open the node's lock file: %m");
    if (flock(file, LOCK_EX | LOCK_NB)) {
        close(file);
        return SIM_BUSY;
    }
    sim_live("counters", 1);
    return file;
}

void sim_release_counters(int token) {
    /* Closing alone would leave the lock with any forked child. */
    flock(token, LOCK_UN);
    close(token);
    sim_live("counters", -1);
}

void sim_abort(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("simulated node: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}
