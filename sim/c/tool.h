/* What the files of the simulated CUPTI share. */
#pragma once

#include "driver.h"

#define SIM_HAS_RANGE_PROFILER (CUDA_VERSION >= 12060)

/* Opens an exported function. */
#define SIM_CUPTI_CALL()                                                                  \
    SIM_REQUIRE(!sim_forked, "%s was called in a forked child, where CUPTI hangs", __func__); \
    SIM_CALL()

/* Opens an exported function whose only argument is `p`, a `Type *`. */
#define SIM_PARAMS_CALL(Type) SIM_SIZED_CALL(Type##_STRUCT_SIZE, Type##_STRUCT_SIZE)
/* The same, for a struct that has grown: any size from `oldest` to `newest` that a release has had. */
#define SIM_SIZED_CALL(oldest, newest)                                                                       \
    SIM_CUPTI_CALL();                                                                                        \
    SIM_REQUIRE(p->structSize == (oldest) || p->structSize == (newest), "%s: structSize is %zu, not %zu", __func__, \
                p->structSize, (size_t)(newest));                                                            \
    SIM_REQUIRE(!p->pPriv, "%s: pPriv is not null", __func__)

/* The function of this name in NVIDIA's library. */
#define SIM_REAL(name)                                  \
    ({                                                  \
        static void *_Atomic real_;                     \
        if (!real_) real_ = sim_real(#name);            \
        (__typeof__(&name))real_;                       \
    })
void *sim_real(const char *name);

/* Non-zero in the callbacks from which a flush deadlocks. */
extern _Thread_local int sim_no_flush;

CUptiResult sim_check_driver(void);
void sim_notify(CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data);

/* Buffers. `ready` is when the record's timestamps become known; 0 if they are. */
void sim_record(const void *record, size_t size, uint64_t ready);
#define SIM_RECORD(ready, Type, ...) sim_record(&(Type){__VA_ARGS__}, sizeof(Type), ready)
void sim_blank_times(CUpti_Activity *record);
bool sim_has_buffers(void);
/* Makes the records of the work under way never complete. */
void sim_strand_records(void);
/* Ends the use of buffers, returning those that CUPTI holds or losing them. */
void sim_end_buffers(bool deliver);

/* Activities. */
bool sim_traces(CUpti_ActivityKind kind);
uint32_t sim_thread_id(void);
void sim_end_activities(void);
void sim_trace_enter(SimApi *api);
void sim_trace_leave(const SimApi *api);
void sim_trace_work(const SimWork *work);
bool sim_traces_api(CUpti_CallbackDomain domain, CUpti_CallbackId id);

/* Records. Each but a call's is written only if its kind is being traced. */
void sim_record_api(CUpti_CallbackDomain domain, CUpti_ActivityAPI record);
void sim_record_work(const SimWork *work);
void sim_record_memory(const SimApi *api, bool allocated, CUpti_ActivityMemoryKind kind, void *address, size_t bytes);
void sim_record_wait(const SimApi *api, CUpti_ActivitySynchronizationType type, CUcontext context, CUstream stream);
void sim_record_marker(CUpti_ActivityFlag flag, uint32_t id, uint64_t time, uint32_t thread, const char *name, const char *domain);
void sim_record_devices(void);
void sim_record_context(CUcontext context);
void sim_record_stream(CUstream stream);

/* Whether a recording takes the place of the program's own work in the records. */
extern bool sim_replaying;
void sim_replay(void);

/* Counters. */
bool sim_profiles(void);
void sim_end_profilers(void);
/* Whether a profiler took the work. */
bool sim_profile_work(CUcontext context, const SimWork *work);
