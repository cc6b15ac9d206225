/* Stream capture, the calls that break it, and graphs. */
#include <stdlib.h>

#include "driver.h"

struct CUgraphNode_st {
    SimWork work;
};

/* An executable graph is a copy of the graph. */
struct CUgraph_st {
    SimObject object;
    uint32_t id;
    size_t count;
    struct CUgraphNode_st *nodes;
};

static SimPool graphs;
/* Lets the calls that could break a capture skip the search for one. */
static _Atomic int captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUgraph new_graph(void) {
    static _Atomic uint32_t ids;
    CUgraph graph = sim_new(&graphs, sizeof *graph);
    graph->id = ++ids;
    return graph;
}

static CUresult delete_graph(CUgraph graph) {
    if (!SIM_ALIVE(graph)) return CUDA_ERROR_INVALID_VALUE;
    free(graph->nodes);
    sim_delete(&graphs, graph);
    return CUDA_SUCCESS;
}

/* Ends a function by invalidating each capturing stream `other` for which `condition` holds. */
#define BREAK_WHERE(condition, error)                     \
    if (!captures) return CUDA_SUCCESS;                   \
    CUresult result = CUDA_SUCCESS;                       \
    SIM_LOCK(sim_driver_lock);                            \
    SIM_EACH(CUstream, other, sim_streams)                \
        if (other->capture && (condition)) {              \
            other->invalidated = true;                    \
            result = error;                               \
        }                                                 \
    return result

CUresult sim_break_captures(CUcontext context) {
    BREAK_WHERE(other->context == context, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

static bool forbids_unsafe_calls(CUstream capturing) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED || capturing->capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    if (pthread_equal(capturing->capturer, pthread_self())) return true;
    return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capturing->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult sim_unsafe_in_capture(void) { BREAK_WHERE(forbids_unsafe_calls(other), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED); }

static bool waits_for(CUstream stream, CUstream other) { return other->blocking && stream == other->context->null_stream; }

CUresult sim_check_capture(CUstream stream) {
    BREAK_WHERE(other == stream || waits_for(stream, other),
                other == stream ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
}

CUresult sim_capture(CUstream stream, const SimWork *work) {
    SIM_LOCK(sim_driver_lock);
    if (stream->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    CUgraph graph = stream->capture;
    graph->nodes = reallocarray(graph->nodes, graph->count + 1, sizeof *graph->nodes);
    graph->nodes[graph->count++].work = *work;
    return CUDA_SUCCESS;
}

SIM_API(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode), mode) {
    CUstreamCaptureMode before = thread_mode;
    thread_mode = *p->mode;
    *p->mode = before;
    return CUDA_SUCCESS;
}

SIM_API(cuStreamBeginCapture_v2, (CUstream stream, CUstreamCaptureMode mode), stream, mode) {
    CUstream stream = p->hStream;
    SIM_TRY(sim_resolve(api->context, &stream, false));
    if (stream == stream->context->null_stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    SIM_LOCK(sim_driver_lock);
    if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = new_graph();
    stream->capture_mode = p->mode;
    stream->capturer = pthread_self();
    stream->invalidated = false;
    captures++;
    return CUDA_SUCCESS;
}

SIM_API(cuStreamEndCapture, (CUstream stream, CUgraph *graph), stream, graph) {
    CUstream stream = p->hStream;
    SIM_TRY(sim_resolve(api->context, &stream, false));
    SIM_LOCK(sim_driver_lock);
    CUgraph graph = stream->capture;
    if (!graph) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = NULL;
    captures--;
    *p->phGraph = stream->invalidated ? NULL : graph;
    if (!stream->invalidated) return CUDA_SUCCESS;
    delete_graph(graph);
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

SIM_API(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status), stream, status) {
    CUstream stream = p->hStream;
    SIM_TRY(sim_resolve(api->context, &stream, false));
    SIM_LOCK(sim_driver_lock);
    if (captures) SIM_EACH(CUstream, other, sim_streams)
        if (other->capture && waits_for(stream, other)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    *p->captureStatus = !stream->capture      ? CU_STREAM_CAPTURE_STATUS_NONE
                      : stream->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                            : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

SIM_API(cuGraphGetNodes, (CUgraph graph, CUgraphNode *nodes, size_t *count), graph, nodes, count) {
    if (!SIM_ALIVE(p->hGraph)) return CUDA_ERROR_INVALID_VALUE;
    if (!p->nodes || *p->numNodes > p->hGraph->count) *p->numNodes = p->hGraph->count;
    for (size_t i = 0; p->nodes && i < *p->numNodes; i++) p->nodes[i] = &p->hGraph->nodes[i];
    return CUDA_SUCCESS;
}

SIM_API(cuGraphNodeGetType, (CUgraphNode node, CUgraphNodeType *type), node, type) {
    static const CUgraphNodeType TYPES[] = {
        [SIM_KERNEL] = CU_GRAPH_NODE_TYPE_KERNEL, [SIM_COPY] = CU_GRAPH_NODE_TYPE_MEMCPY, [SIM_FILL] = CU_GRAPH_NODE_TYPE_MEMSET};
    *p->type = TYPES[p->hNode->work.kind];
    return CUDA_SUCCESS;
}

SIM_API(cuGraphInstantiateWithFlags, (CUgraphExec *out, CUgraph graph, unsigned long long flags), out, graph, flags) {
    if (!SIM_ALIVE(p->hGraph)) return CUDA_ERROR_INVALID_VALUE;
    CUgraph copy = new_graph();
    copy->count = p->hGraph->count;
    copy->nodes = calloc(copy->count, sizeof *copy->nodes);
    for (size_t i = 0; i < copy->count; i++) {
        copy->nodes[i] = p->hGraph->nodes[i];
        copy->nodes[i].work.graph = copy->id;
        copy->nodes[i].work.graph_node = (uint64_t)copy->id << 32 | i;
    }
    *p->phGraphExec = (CUgraphExec)copy;
    return CUDA_SUCCESS;
}

static CUresult launch(const SimApi *api, CUgraphExec executable, CUstream stream, bool per_thread) {
    CUgraph graph = (CUgraph)executable;
    if (!SIM_ALIVE(graph)) return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < graph->count; i++) SIM_TRY(sim_submit(api, stream, per_thread, graph->nodes[i].work));
    return CUDA_SUCCESS;
}

SIM_API(cuGraphLaunch, (CUgraphExec graph, CUstream stream), graph, stream) { return launch(api, p->hGraph, p->hStream, false); }
SIM_API(cuGraphLaunch_ptsz, (CUgraphExec graph, CUstream stream), graph, stream) { return launch(api, p->hGraphExec, p->hStream, true); }
SIM_API(cuGraphUpload, (CUgraphExec graph, CUstream stream), graph, stream) { return CUDA_SUCCESS; }
SIM_API(cuGraphDestroy, (CUgraph graph), graph) { return delete_graph(p->hGraph); }
SIM_API(cuGraphExecDestroy, (CUgraphExec graph), graph) { return delete_graph((CUgraph)p->hGraphExec); }
