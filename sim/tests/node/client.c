/* A CUPTI client in C, built on NVIDIA's headers. Its argument names what it does, and any mistake to make. */
#include <cupti.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define OK(call) do { int status = (call); if (status) { printf("%.*s: %d\n", (int)strcspn(#call, "("), #call, status); exit(1); } } while (0)

static const char *mistake = "";
static bool makes(const char *name) { return !strcmp(mistake, name); }

static CUcontext context;
static CUmodule module;

static void launch(const char *name, unsigned blocks, CUstream stream, uint64_t argument) {
    CUfunction function;
    OK(cuModuleGetFunction(&function, module, name));
    OK(cuLaunchKernel(function, blocks, 1, 1, 32, 1, 1, 0, stream, (void *[]){&argument}, NULL));
}

static void lend(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = (uint8_t *)malloc((*size = 4096) + 4) + (makes("misaligned") ? 4 : 0);
    *max_records = 0;
}

static void print_records(CUcontext unused, uint32_t stream, uint8_t *buffer, size_t size, size_t valid) {
    CUpti_Activity *record = NULL;
    CUptiResult result;
    if (makes("flush-in-callback")) cuptiActivityFlushAll(0);
    while (!(result = cuptiActivityGetNextRecord(buffer, valid, &record))) {
        CUpti_ActivityKernel4 *kernel = (void *)record;
        CUpti_ActivityMarker2 *marker = (void *)record;
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
            printf("kernel %s: %d blocks, %lu ns\n", kernel->name, kernel->gridX, kernel->end - kernel->start);
        else if (record->kind == CUPTI_ACTIVITY_KIND_MARKER)
            printf("marker %s\n", marker->name ?: "end");
        else
            printf("kind %d\n", record->kind);
    }
    OK(result != CUPTI_ERROR_MAX_LIMIT_REACHED);
    free(buffer);
}

static void trace(void) {
#define KIND(name) OK(cuptiActivityEnableAndDump(CUPTI_ACTIVITY_KIND_##name))
    OK(cuptiActivityRegisterCallbacks(lend, print_records));
    KIND(DEVICE); KIND(CONTEXT); KIND(STREAM); KIND(CONCURRENT_KERNEL); KIND(MEMCPY); KIND(MEMSET); KIND(MEMORY2);
    KIND(SYNCHRONIZATION); KIND(DRIVER); KIND(EXTERNAL_CORRELATION); KIND(MARKER);
    int (*push)(const char *) = dlsym(dlopen("libnvToolsExt.so.1", RTLD_NOW), "nvtxRangePushA");
    push("step");
    CUdeviceptr memory;
    OK(cuptiActivityPushExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0, 1));
    OK(cuMemAlloc(&memory, 4));
    OK(cuMemsetD8(memory, 0, 4));
    OK(cuMemcpyHtoD(memory, "abc", 4));
    for (int i = 0; i < 100; i++) launch("idle", 3, NULL, 0);
    OK(cuCtxSynchronize());
    OK(cuptiActivityFlushAll(0));
    launch("spin", 1, NULL, UINT64_MAX);
    OK(cuptiActivityFlushAll(0));
    puts("forced");
    OK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
}

static void capture(void) {
    CUstream stream;
    CUgraph graph;
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    launch("idle", 1, stream, 0);
    if (makes("synchronise")) cuCtxSynchronize();
    OK(cuStreamEndCapture(stream, &graph));
}

#if CUDA_VERSION >= 12060
#include <cupti_profiler_host.h>
#include <cupti_range_profiler.h>
#include <cupti_target.h>

#define CALL(function, Type, ...) ({ Type##_Params p = {Type##_Params_STRUCT_SIZE, NULL, __VA_ARGS__}; OK(function(&p)); p; })
#define HOST(Name, ...) CALL(cuptiProfilerHost##Name, CUpti_Profiler_Host_##Name, __VA_ARGS__)
#define RANGE(Name, ...) CALL(cuptiRangeProfiler##Name, CUpti_RangeProfiler_##Name, __VA_ARGS__)

static void count(bool user_ranges) {
    const char *metrics[] = {"sm__ctas_launched.sum", "sm__throughput.avg.pct_of_peak_sustained_elapsed", "dram__bytes.sum"};
    dlopen("libnvperf_host.so", RTLD_NOW);
    dlopen("libnvperf_target.so", RTLD_NOW);
    if (makes("size")) cuptiProfilerInitialize(&(CUpti_Profiler_Initialize_Params){8});
    if (!makes("uninitialised")) CALL(cuptiProfilerInitialize, CUpti_Profiler_Initialize);
    const char *chip = CALL(cuptiDeviceGetChipName, CUpti_Device_GetChipName, 0).pChipName;
    void *host = HOST(Initialize, CUPTI_PROFILER_TYPE_RANGE_PROFILER, chip).pHostObject;
    HOST(ConfigAddMetrics, host, metrics, 2);
    size_t config_size = HOST(GetConfigImageSize, host).configImageSize;
    uint8_t *config = HOST(GetConfigImage, host, config_size, malloc(config_size)).pConfigImage;
    if (makes("traced")) {
        OK(cuptiActivityRegisterCallbacks(lend, print_records));
        OK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
        launch("idle", 4, NULL, 0);
    }
    void *profiler = RANGE(Enable, context).pRangeProfilerObject;
    size_t size = RANGE(GetCounterDataSize, profiler, metrics, 2, 2, 2).counterDataSize;
    uint8_t *image = malloc(size);
    CALL(cuptiRangeProfilerCounterDataImageInitialize, CUpti_RangeProfiler_CounterDataImage_Initialize, profiler, size, image);
    RANGE(SetConfig, profiler, config_size, config, size, image, user_ranges ? CUPTI_UserRange : CUPTI_AutoRange,
          user_ranges ? CUPTI_UserReplay : CUPTI_KernelReplay, 8, 1, 1, 0, 1);
    if (makes("freed")) free(image);
    size_t passes = 0;
    do {
        RANGE(Start, profiler);
        if (makes("second")) printf("second: %d\n", WEXITSTATUS(system("exec /proc/$PPID/exe count")));
        if (makes("two-contexts")) {
            mistake = "";
            OK(cuCtxCreate_v2(&context, 0, 0));
            count(user_ranges);
        }
        if (user_ranges) RANGE(PushRange, profiler, "all");
        for (int blocks = 5; blocks < 8; blocks++) launch(makes("nccl") ? "ncclAllReduce" : "idle", blocks, NULL, 0);
        if (user_ranges) RANGE(PopRange, profiler);
        passes++;
    } while (!RANGE(Stop, profiler).isAllPassSubmitted);
    printf("replayed as needed: %d\n", passes == (user_ranges ? HOST(GetNumOfPasses, config_size, config).numOfPasses : 1));
    printf("dropped: %zu\n", RANGE(DecodeData, profiler).numOfRangeDropped);
    for (size_t i = 0; i < RANGE(GetCounterDataInfo, image, size).numTotalRanges; i++) {
        double values[3];
        HOST(EvaluateToGpuValues, host, image, size, i, metrics, 3, values);
        printf("range %s: %g, %g\n", HOST(GetRangeName, image, size, i, "/").pRangeName, values[0], values[2]);
    }
    RANGE(Disable, profiler);
    if (makes("traced")) OK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
}
#endif

int main(int argc, char **argv) {
    if (argc > 2) mistake = argv[2];
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, ".entry idle() .entry spin() .entry ncclAllReduce()"));
    if (!strcmp(argv[1], "trace")) trace();
    if (!strcmp(argv[1], "capture")) capture();
#if CUDA_VERSION >= 12060
    if (!strcmp(argv[1], "count") || !strcmp(argv[1], "ranges")) count(!strcmp(argv[1], "ranges"));
#endif
}
