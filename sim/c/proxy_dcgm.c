/* Forwards to the real libdcgm, which the setting DCGM names, so that its calls can be counted and made to fail. */
#include <dlfcn.h>

#include "node.h"

static void *real(const char *name) {
    void *library = dlopen(sim_text_setting("DCGM"), RTLD_NOW | RTLD_NODELETE);
    void *function = library ? dlsym(library, name) : 0;
    SIM_REQUIRE(function, "%s", dlerror());
    return function;
}

/* On x86-64 and aarch64 an integer or a pointer takes a whole register or stack slot, so one type serves for all. */
typedef uintptr_t Word;

#define FORWARD(name, parameters, arguments)               \
    int name parameters {                                  \
        SIM_CALL();                                        \
        return ((int(*) parameters)real(#name))arguments;  \
    }
#define FORWARD_1(name) FORWARD(name, (Word a), (a))
#define FORWARD_2(name) FORWARD(name, (Word a, Word b), (a, b))
#define FORWARD_3(name) FORWARD(name, (Word a, Word b, Word c), (a, b, c))
#define FORWARD_4(name) FORWARD(name, (Word a, Word b, Word c, Word d), (a, b, c, d))

FORWARD(dcgmInit, (void), ())
FORWARD(dcgmShutdown, (void), ())
FORWARD_1(dcgmVersionInfo)
FORWARD_2(dcgmStartEmbedded)
FORWARD_1(dcgmStopEmbedded)
FORWARD_3(dcgmConnect_v2)
FORWARD_1(dcgmDisconnect)
FORWARD_3(dcgmGetAllDevices)
FORWARD_2(dcgmGetGpuInstanceHierarchy)
FORWARD_4(dcgmGroupCreate)
FORWARD_4(dcgmGroupAddEntity)
FORWARD_2(dcgmGroupDestroy)
FORWARD(dcgmFieldGroupCreate, (Word a, Word b, Word c, Word d, Word e), (a, b, c, d, e))
FORWARD_2(dcgmFieldGroupDestroy)
FORWARD(dcgmWatchFields, (Word a, Word b, Word c, Word d, double e, Word f), (a, b, c, d, e, f))
FORWARD_3(dcgmUnwatchFields)
FORWARD(dcgmEntitiesGetLatestValues, (Word a, Word b, Word c, Word d, Word e, Word f, Word g), (a, b, c, d, e, f, g))
FORWARD_1(dcgmProfPause)
FORWARD_1(dcgmProfResume)

void *DcgmFieldGetById(unsigned short id) {
    static void *(*_Atomic by_id)(unsigned short);
    if (!by_id) by_id = real(__func__);
    return by_id(id);
}
