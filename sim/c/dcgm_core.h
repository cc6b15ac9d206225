/* The messages between the real libdcgm and its profiling module, as 3.2 and 4.6 lay them out. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TAG(type, version) (sizeof(type) | (version) << 24)

enum { CORE_MODULE = 0, PROFILING_MODULE = 8 };
enum { CLIENT_LEFT = 1 };
enum { WATCH = 2, UNWATCH, PAUSE_OR_RESUME };
enum { APPEND_SAMPLES = 12, GROUP_ENTITIES = 17 };
enum { GPU = 1, GPU_INSTANCE = 4, COMPUTE_INSTANCE = 5 };
enum { MIXED_MODELS = -23, NEEDS_ROOT = -29, IN_USE = -34, LIBRARY_ERROR = -37 };

typedef struct {
    unsigned length, module, command, connection, request, version;
} Header;

typedef struct {
    unsigned version;
    int (*post)(Header *message, void *poster);
    void *poster;
} Core;

typedef struct {
    Header header;
    unsigned version;
    uintptr_t group;
    unsigned field_count;
    unsigned short fields[64];
    long long interval_us;
} WatchMessage;

typedef struct {
    Header header;
    bool pause;
} PauseMessage;

typedef struct {
    Header header;
    unsigned connection;
} ClientLeftMessage;

typedef struct {
    unsigned kind, id;
} Entity;

typedef struct {
    Header header;
    unsigned connection, group;
    int status;
    Entity entities[64];
    unsigned count;
} GroupEntities3;

typedef struct {
    Header header;
    unsigned connection, group;
    bool active_only;
    int status;
    Entity entities[1024];
    unsigned count;
} GroupEntities4;

typedef struct {
    unsigned short length;
    unsigned char version, type;
    signed char status;
    unsigned char kind;
    unsigned short field;
    int64_t microseconds;
    unsigned id, unused;
    union {
        int64_t integer;
        double real;
    };
} Value;

typedef struct {
    Header header;
    const Value *values;
    size_t bytes;
    int status;
} AppendSamples;
