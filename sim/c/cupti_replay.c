/* Delivers a recorded trace in place of the program's own work.
 *
 * Settings: REPLAY is the file that replay.rs writes. Each entry there is a letter, FIELDS numbers and a name, each
 * followed by one space but the name, which ends with a NUL. Times count from the recording's start. */
#include <stdio.h>
#include <stdlib.h>

#include "tool.h"

enum { START, END, CORRELATION, DEVICE, CONTEXT, STREAM, DETAIL, FIELDS = DETAIL + 8 };
/* Calls and ranges have these in place of the device and the context. */
enum { THREAD = DEVICE, CALLBACK = CONTEXT };

bool sim_replaying;

__attribute__((constructor)) static void read_setting(void) { sim_replaying = sim_text_setting("REPLAY"); }

static void deliver(char kind, const uint64_t *n, const char *name) {
    static uint32_t ranges = 1 << 30;
    const uint64_t *detail = n + DETAIL;
    SimWork work = {.start = n[START], .end = n[END], .correlation = n[CORRELATION], .device = n[DEVICE], .context = n[CONTEXT], .stream = n[STREAM]};
    switch (kind) {
        case 'K':
            for (int i = 0; i < 3; i++) work.grid[i] = detail[i], work.block[i] = detail[3 + i];
            work.shared_memory = detail[6];
            work.registers = detail[7];
            work.name = sim_intern(name);
            sim_record_work(&work);
            break;
        case 'C':
        case 'F':
            work.kind = kind == 'C' ? SIM_COPY : SIM_FILL;
            work.bytes = detail[0];
            work.copy_kind = detail[1];
            work.from_kind = detail[2];
            work.to_kind = detail[3];
            sim_record_work(&work);
            break;
        case 'D':
        case 'R': {
            CUpti_CallbackDomain domain = kind == 'D' ? CUPTI_CB_DOMAIN_DRIVER_API : CUPTI_CB_DOMAIN_RUNTIME_API;
            if (sim_traces_api(domain, n[CALLBACK]))
                sim_record_api(domain, (CUpti_ActivityAPI){
                    .cbid = n[CALLBACK], .start = n[START], .end = n[END], .threadId = n[THREAD], .correlationId = n[CORRELATION]});
            break;
        }
        case 'N':
            sim_record_marker(CUPTI_ACTIVITY_FLAG_MARKER_START, ++ranges, n[START], n[THREAD], sim_intern(name), NULL);
            sim_record_marker(CUPTI_ACTIVITY_FLAG_MARKER_END, ranges, n[END], n[THREAD], NULL, NULL);
            break;
        default:
            sim_abort("the recording holds an entry of kind %c", kind);
    }
}

/* Plays the recording from now, at its own pace, the first time that it is called. */
void sim_replay(void) {
    static atomic_flag played = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&played)) return;
    FILE *file = fopen(sim_text_setting("REPLAY") ?: "", "re");
    SIM_REQUIRE(file, "cannot open the recording: %m");
    char *entry = NULL;
    size_t capacity = 0;
    uint64_t base = sim_now(), last = base;
    while (getdelim(&entry, &capacity, '\0', file) > 0) {
        uint64_t numbers[FIELDS];
        char *at = entry + 1;
        for (int i = 0; i < FIELDS; i++) numbers[i] = strtoull(at, &at, 10);
        numbers[START] += base;
        numbers[END] += base;
        if (numbers[END] > last) last = numbers[END];
        sim_wait_until(numbers[START]);
        deliver(*entry, numbers, at + 1);
    }
    free(entry);
    fclose(file);
    sim_wait_until(last);
}
