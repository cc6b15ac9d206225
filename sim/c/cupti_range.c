/* The Range Profiler: auto ranges and user ranges, with NVIDIA's own count of passes. */
#include "counters.h"

#if !SIM_HAS_RANGE_PROFILER
bool sim_profile_work(CUcontext context, const SimWork *work) { return false; }
void sim_end_profilers(void) {}
#else
#include <cupti_profiler_host.h>
#include <cupti_range_profiler.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_DEPTH = 256, UNCOUNTED = -1 };

struct CUpti_RangeProfiler_Object {
    SimObject object;
    CUcontext context;
    uint32_t context_id;
    CUdevice device;
    /* The metrics for which the last image was sized. */
    const char *metrics;
    CUpti_RangeProfiler_SetConfig_Params config;
    size_t passes, pass;
    bool started, has_counters;
    /* CUPTI was finalised under it. */
    bool ended;
    /* Ranges that wait to be decoded. Those from `first_of_pass` on are recorded afresh by each pass. */
    SimRange *ranges;
    size_t count, first_of_pass, dropped;
    /* The index in `ranges` of each open user range. */
    long open[MAX_DEPTH];
    int depth;
};
typedef CUpti_RangeProfiler_Object *Profiler;

static SimPool profilers;

static bool context_lives(Profiler profiler) { return SIM_ALIVE(profiler->context) && profiler->context->id == profiler->context_id; }

/* Opens a function that works on `profiler`. */
#define PROFILER_CALL(Name)                                                                   \
    SIM_PARAMS_CALL(CUpti_RangeProfiler_##Name##_Params);                                     \
    Profiler profiler = p->pRangeProfilerObject;                                              \
    SIM_REQUIRE(SIM_ALIVE(profiler), "%s was given a disabled profiler", __func__);           \
    if (profiler->ended) return CUPTI_ERROR_NOT_INITIALIZED;                                  \
    SIM_REQUIRE(context_lives(profiler), "%s was called after its context was destroyed", __func__)

CUptiResult cuptiRangeProfilerEnable(CUpti_RangeProfiler_Enable_Params *p) {
    SIM_PARAMS_CALL(CUpti_RangeProfiler_Enable_Params);
    sim_require_profiler(__func__);
    CUcontext context = p->ctx ?: sim_current();
    if (!SIM_ALIVE(context)) return CUPTI_ERROR_INVALID_CONTEXT;
    if (sim_text_setting("UNSUPPORTED")) return CUPTI_ERROR_NOT_SUPPORTED;
    SIM_LOCK(sim_driver_lock);
    Profiler profiler = p->pRangeProfilerObject = sim_new(&profilers, sizeof *profiler);
    profiler->context = context;
    profiler->context_id = context->id;
    profiler->device = context->device;
    sim_live("range profiler", 1);
    return CUPTI_SUCCESS;
}

/* Aborts unless both images are still where the configuration said. Returns the metrics that it collects. */
static const char *check_images(Profiler profiler) {
    sim_image(profiler->config.pCounterDataImage, profiler->config.counterDataImageSize);
    return sim_config_metrics(profiler->config.pConfig, profiler->config.configSize);
}

static void end(Profiler profiler) {
    profiler->ended = true;
    profiler->started = false;
    free(profiler->ranges);
    if (profiler->has_counters) sim_unreserve(profiler->device);
    sim_live("range profiler", -1);
}

void sim_end_profilers(void) {
    SIM_LOCK(sim_driver_lock);
    SIM_EACH(Profiler, profiler, profilers)
        if (!profiler->ended) end(profiler);
}

CUptiResult cuptiRangeProfilerDisable(CUpti_RangeProfiler_Disable_Params *p) {
    SIM_PARAMS_CALL(CUpti_RangeProfiler_Disable_Params);
    Profiler profiler = p->pRangeProfilerObject;
    SIM_REQUIRE(SIM_ALIVE(profiler), "a profiler was disabled twice");
    SIM_LOCK(sim_driver_lock);
    if (profiler->ended) return CUPTI_ERROR_NOT_INITIALIZED;
    if (profiler->passes) check_images(profiler);
    end(profiler);
    sim_delete(&profilers, profiler);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiRangeProfilerGetCounterDataSize(CUpti_RangeProfiler_GetCounterDataSize_Params *p) {
    PROFILER_CALL(GetCounterDataSize);
    SIM_REQUIRE(p->numMetrics && p->maxNumOfRanges, "a counter image needs at least one metric and one range");
    SIM_REQUIRE(p->maxNumRangeTreeNodes >= p->maxNumOfRanges, "a counter image needs as many tree nodes as ranges");
    profiler->metrics = sim_metric_list(NULL, p->pMetricNames, p->numMetrics);
    p->counterDataSize = sizeof(SimImage) + p->maxNumOfRanges * sizeof(SimRange);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiRangeProfilerCounterDataImageInitialize(CUpti_RangeProfiler_CounterDataImage_Initialize_Params *p) {
    PROFILER_CALL(CounterDataImage_Initialize);
    SIM_REQUIRE(profiler->metrics && p->counterDataSize > sizeof(SimImage), "a counter image was initialised before it was sized");
    SimImage image = {SIM_IMAGE_MAGIC, p->counterDataSize, 0, sim_attribute(profiler->device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), profiler->metrics, NULL};
    memset(p->pCounterData, 0, p->counterDataSize);
    memcpy(p->pCounterData, &image, sizeof image);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiRangeProfilerSetConfig(CUpti_RangeProfiler_SetConfig_Params *p) {
    PROFILER_CALL(SetConfig);
    SIM_REQUIRE(!profiler->started, "a running profiler was configured");
    SIM_REQUIRE(p->range == CUPTI_AutoRange || (p->range == CUPTI_UserRange && p->replayMode != CUPTI_KernelReplay),
                "ranges must be auto ranges, or user ranges that are not under kernel replay");
    SIM_REQUIRE(p->replayMode > CUPTI_Replay_INVALID && p->replayMode < CUPTI_Replay_COUNT, "no replay mode was chosen");
    SIM_REQUIRE(p->maxRangesPerPass && p->numNestingLevels && p->minNestingLevel && p->targetNestingLevel,
                "maxRangesPerPass and the nesting levels must not be 0");
    SIM_REQUIRE(p->range == CUPTI_UserRange || p->numNestingLevels == 1, "auto ranges have one nesting level");
    CUpti_Profiler_Host_GetNumOfPasses_Params passes = {
        CUpti_Profiler_Host_GetNumOfPasses_Params_STRUCT_SIZE, .configImageSize = p->configSize, .pConfigImage = (uint8_t *)p->pConfig};
    SIM_TRY(SIM_REAL(cuptiProfilerHostGetNumOfPasses)(&passes));
    SIM_LOCK(sim_driver_lock);
    profiler->config = *p;
    check_images(profiler);
    profiler->passes = passes.numOfPasses ?: 1;
    profiler->pass = (p->targetNestingLevel - p->minNestingLevel) * profiler->passes + p->passIndex;
    if (!profiler->pass) profiler->count = profiler->dropped = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiRangeProfilerStart(CUpti_RangeProfiler_Start_Params *p) {
    PROFILER_CALL(Start);
    SIM_REQUIRE(profiler->passes, "a profiler was started before it was configured");
    SIM_REQUIRE(!profiler->started, "a profiler was started twice");
    /* An H100 lets two contexts enable a profiler, and refuses a start. */
    if (!profiler->has_counters) SIM_TRY(sim_reserve(profiler->device));
    profiler->has_counters = true;
    SIM_LOCK(sim_driver_lock);
    /* NVIDIA's samples all decode after each stop, and nothing says that undecoded auto ranges survive a start. */
    if (profiler->config.range == CUPTI_AutoRange) profiler->count = profiler->dropped = 0;
    if (profiler->pass) profiler->count = profiler->first_of_pass, profiler->dropped = 0;
    profiler->first_of_pass = profiler->count;
    profiler->started = true;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiRangeProfilerStop(CUpti_RangeProfiler_Stop_Params *p) {
    PROFILER_CALL(Stop);
    SIM_REQUIRE(profiler->started, "a profiler was stopped that was not running");
    SIM_REQUIRE(!profiler->depth, "a profiler was stopped inside a range");
    SIM_LOCK(sim_driver_lock);
    profiler->started = false;
    /* The client replays each pass once for each nesting level, unless CUPTI replays the kernels. */
    size_t replays = profiler->config.replayMode == CUPTI_KernelReplay ? 1 : profiler->passes * profiler->config.numNestingLevels;
    profiler->pass = (profiler->pass + 1) % replays;
    p->isAllPassSubmitted = !profiler->pass;
    p->passIndex = profiler->pass % profiler->passes;
    p->targetNestingLevel = profiler->config.minNestingLevel + profiler->pass / profiler->passes;
    for (size_t i = profiler->first_of_pass; i < profiler->count; i++) profiler->ranges[i].complete = !profiler->pass;
    return CUPTI_SUCCESS;
}

static long open_range(Profiler profiler, const char *name) {
    if (profiler->count - profiler->first_of_pass >= profiler->config.maxRangesPerPass) {
        profiler->dropped++;
        return UNCOUNTED;
    }
    profiler->ranges = reallocarray(profiler->ranges, profiler->count + 1, sizeof(SimRange));
    profiler->ranges[profiler->count] = (SimRange){.name = name};
    return profiler->count++;
}

CUptiResult cuptiRangeProfilerPushRange(CUpti_RangeProfiler_PushRange_Params *p) {
    PROFILER_CALL(PushRange);
    SIM_REQUIRE(profiler->started && profiler->config.range == CUPTI_UserRange, "a range was pushed outside a pass of user ranges");
    SIM_REQUIRE(profiler->depth < MAX_DEPTH, "ranges are nested more than %d deep", MAX_DEPTH);
    SIM_LOCK(sim_driver_lock);
    long parent = profiler->depth ? profiler->open[profiler->depth - 1] : UNCOUNTED, index = UNCOUNTED;
    if (profiler->depth < profiler->config.minNestingLevel - 1 + profiler->config.numNestingLevels) {
        char *path;
        bool nested = parent != UNCOUNTED;
        SIM_REQUIRE(asprintf(&path, "%s%s%s", nested ? profiler->ranges[parent].name : "", nested ? SIM_NESTING : "", p->pRangeName) >= 0, "out of memory");
        index = open_range(profiler, sim_intern(path));
        free(path);
    }
    profiler->open[profiler->depth++] = index;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiRangeProfilerPopRange(CUpti_RangeProfiler_PopRange_Params *p) {
    PROFILER_CALL(PopRange);
    SIM_REQUIRE(profiler->depth, "a range was popped that was never pushed");
    SIM_LOCK(sim_driver_lock);
    profiler->depth--;
    return CUPTI_SUCCESS;
}

static void count(Profiler profiler, long index, const SimWork *work) {
    if (index == UNCOUNTED) return;
    SimRange *range = &profiler->ranges[index];
    uint64_t blocks = (uint64_t)work->grid[0] * work->grid[1] * work->grid[2], threads = work->block[0] * work->block[1] * work->block[2];
    range->blocks += blocks;
    range->warps += blocks * ((threads + 31) / 32);
    range->threads += blocks * threads;
    range->nanoseconds += work->duration;
}

/* Every kernel of the context is counted, whichever thread launched it. */
bool sim_profile_work(CUcontext context, const SimWork *work) {
    if (!sim_profiles() || work->kind != SIM_KERNEL) return false;
    bool taken = false;
    SIM_LOCK(sim_driver_lock);
    SIM_EACH(Profiler, profiler, profilers) {
        if (!profiler->started || profiler->context_id != context->id) continue;
        taken = true;
        for (int level = 0; level < profiler->depth; level++) count(profiler, profiler->open[level], work);
        if (profiler->config.range != CUPTI_AutoRange) continue;
        SIM_REQUIRE(strncmp(work->name, "nccl", 4), "%s waits for other kernels, so it hangs in an auto range", work->name);
        /* An auto range synchronises the context. */
        sim_break_captures(context);
        count(profiler, open_range(profiler, NULL), work);
    }
    return taken;
}

CUptiResult cuptiRangeProfilerDecodeData(CUpti_RangeProfiler_DecodeData_Params *p) {
    PROFILER_CALL(DecodeData);
    SIM_REQUIRE(profiler->passes && !profiler->started, "a profiler was decoded while running or before it was configured");
    if (sim_synchronise(profiler->context)) return CUPTI_ERROR_UNKNOWN;
    SIM_LOCK(sim_driver_lock);
    uint8_t *bytes = profiler->config.pCounterDataImage;
    SimImage image = sim_image(bytes, profiler->config.counterDataImageSize);
    image.collected = check_images(profiler);
    p->numOfRangeDropped = profiler->dropped;
    for (SimRange *range = profiler->ranges; range < profiler->ranges + profiler->count; range++) {
        size_t offset = sizeof image + image.count * sizeof *range;
        if (offset + sizeof *range > image.size) {
            p->numOfRangeDropped++;
            continue;
        }
        char number[24];
        snprintf(number, sizeof number, "%zu", (size_t)image.count++);
        range->name = range->name ?: sim_intern(number);
        memcpy(bytes + offset, range, sizeof *range);
    }
    memcpy(bytes, &image, sizeof image);
    profiler->count = profiler->first_of_pass = profiler->dropped = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiRangeProfilerGetCounterDataInfo(CUpti_RangeProfiler_GetCounterDataInfo_Params *p) {
    SIM_PARAMS_CALL(CUpti_RangeProfiler_GetCounterDataInfo_Params);
    p->numTotalRanges = sim_image(p->pCounterDataImage, p->counterDataImageSize).count;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiRangeProfilerCounterDataGetRangeInfo(CUpti_RangeProfiler_CounterData_GetRangeInfo_Params *p) {
    SIM_PARAMS_CALL(CUpti_RangeProfiler_CounterData_GetRangeInfo_Params);
    p->rangeName = sim_range_name(sim_image_range(p->pCounterDataImage, p->counterDataImageSize, p->rangeIndex), p->rangeDelimiter);
    return CUPTI_SUCCESS;
}
#endif
