/* What the simulated libraries share: the node's settings, its counter lock and failure injection.
 *
 * A setting NAME is the variable GPUPROF_SIM_NAME:
 *   CHIP    GH100 or GA100
 *   GPUS    number of GPUs (1)
 *   MIG     GPU instances on each GPU (0)
 *   DENIED  the driver keeps the counters from this process
 *   BUSY    a process that is out of sight holds the counters
 *   LOCK    the file that stands for the counters
 *   FAIL    CALL:STATUS:NTH, any number of times, separated by commas; an NTH of 0 is every use */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { SIM_MAX_GPUS = 16, SIM_FIRST_INSTANCE = 7, SIM_UUID_TEXT = 41 };

typedef struct {
    const char *chip, *name;
    int major, minor, multiprocessors;
    uint64_t memory;
} SimModel;

long sim_setting(const char *name, long fallback);
/* Null if the setting is absent. */
const char *sim_text_setting(const char *name);

unsigned sim_gpus(void);
/* CHIP may list several chips, separated by commas; GPUs take them in turn. */
const SimModel *sim_model(unsigned gpu);
/* `instance` is a MIG instance's id, from SIM_FIRST_INSTANCE, or 0 for the whole GPU. */
void sim_uuid(unsigned gpu, unsigned instance, uint8_t out[16]);
/* The same, as "GPU-..." or "MIG-...". */
void sim_uuid_text(unsigned gpu, unsigned instance, char out[SIM_UUID_TEXT]);

/* Takes the node's counters. Returns a token, or one of these. A second taker in one process is refused too. */
enum { SIM_DENIED = -1, SIM_BUSY = -2 };
int sim_take_counters(void);
void sim_release_counters(int token);

/* Ends the process: the client has broken a rule of the library being played. */
_Noreturn void sim_abort(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define SIM_REQUIRE(condition, ...) ((condition) ? (void)0 : sim_abort(__VA_ARGS__))

/* Adds `change` to the number of live things of a kind, and returns that number. */
int64_t sim_live(const char *kind, int change);

/* Opens an exported function: counts the use, and returns the status injected for it, if any. */
#define SIM_CALL() SIM_CALL_AS(__func__)
#define SIM_CALL_AS(name)                             \
    do {                                              \
        static SimCall *_Atomic call_;                \
        if (!call_) call_ = sim_call(name);           \
        int injected_ = sim_use(call_);               \
        if (injected_) return injected_;              \
    } while (0)

typedef struct SimCall SimCall;
SimCall *sim_call(const char *name);
int sim_use(SimCall *call);
