/* The part of libdcgm's ABI that gpuprof uses. It is the same from DCGM 3.1 to 4.6.
 *
 * `cargo xtask bindings` turns this file into src/bindings.rs, and `cargo xtask abi` compares it with NVIDIA's headers.
 * That command reads the declarations as plain text, so give each struct member a declaration of its own. */
#pragma once

#include <stdint.h>

#define DCGM_HE_PORT_NUMBER 5555
#define DCGM_MAX_NUM_DEVICES 32
#define DCGM_MAX_NUM_GROUPS 64
#define DCGM_MAX_NUM_FIELD_GROUPS 64
#define DCGM_MAX_FIELD_IDS_PER_FIELD_GROUP 128
#define DCGM_MAX_HIERARCHY_INFO 448
#define DCGM_MAX_STR_LENGTH 256
#define DCGM_MAX_BLOB_LENGTH 4096

/* A value at or above these stands for a missing one. The distance says why: 1 not found, 2 unsupported, 3 denied. */
#define DCGM_INT32_BLANK 0x7ffffff0
#define DCGM_INT64_BLANK 0x7ffffffffffffff0
#define DCGM_FP64_BLANK 140737488355328.0

/* Asks the driver rather than the cache. On a profiling field it crashes 4.x. */
#define DCGM_FV_FLAG_LIVE_DATA 1

/* Which member of a value's union is in use. */
#define DCGM_FT_BINARY 'b'
#define DCGM_FT_DOUBLE 'd'
#define DCGM_FT_INT64 'i'
#define DCGM_FT_STRING 's'
#define DCGM_FT_TIMESTAMP 't'

typedef uintptr_t dcgmHandle_t;
typedef uintptr_t dcgmGpuGrp_t;
typedef uintptr_t dcgmFieldGrp_t;
typedef unsigned int dcgm_field_eid_t;

/* The statuses that gpuprof acts on. The library returns others too. */
typedef enum {
    DCGM_ST_OK = 0,
    DCGM_ST_NOT_SUPPORTED = -6,
    DCGM_ST_TIMEOUT = -11,
    DCGM_ST_VER_MISMATCH = -12,
    DCGM_ST_UNKNOWN_FIELD = -13,
    DCGM_ST_NO_DATA = -14,
    DCGM_ST_STALE_DATA = -15,
    DCGM_ST_NOT_WATCHED = -16,
    DCGM_ST_NO_PERMISSION = -17,
    DCGM_ST_FUNCTION_NOT_FOUND = -20,
    DCGM_ST_CONNECTION_NOT_VALID = -21,
    DCGM_ST_MAX_LIMIT = -24,
    DCGM_ST_REQUIRES_ROOT = -29,
} dcgmReturn_t;

typedef enum {
    DCGM_OPERATION_MODE_AUTO = 1,
} dcgmOperationMode_t;

typedef enum {
    DCGM_GROUP_EMPTY = 1,
} dcgmGroupType_t;

typedef enum {
    DCGM_FE_GPU = 1,
    DCGM_FE_GPU_I = 4,
    DCGM_FE_GPU_CI = 5,
} dcgm_field_entity_group_t;

typedef struct {
    unsigned int version;
    unsigned int persistAfterDisconnect;
    unsigned int timeoutMs;
    unsigned int addressIsUnixSocket;
} dcgmConnectV2Params_v2;

/* The string is a list of key:value pairs with semicolons between them. One key is "version". */
typedef struct {
    unsigned int version;
    char rawBuildInfoString[512];
} dcgmVersionInfo_v2;

typedef struct {
    dcgm_field_entity_group_t entityGroupId;
    dcgm_field_eid_t entityId;
} dcgmGroupEntityPair_t;

typedef struct {
    char gpuUuid[128];
    unsigned int nvmlGpuIndex;
    unsigned int nvmlInstanceId;
    unsigned int nvmlComputeInstanceId;
    unsigned int nvmlMigProfileId;
    unsigned int nvmlProfileSlices;
} dcgmMigEntityInfo_t;

typedef struct {
    dcgmGroupEntityPair_t entity;
    dcgmGroupEntityPair_t parent;
    dcgmMigEntityInfo_t info;
} dcgmMigHierarchyInfo_v2;

typedef struct {
    unsigned int version;
    unsigned int count;
    dcgmMigHierarchyInfo_v2 entityList[DCGM_MAX_HIERARCHY_INFO];
} dcgmMigHierarchy_v2;

typedef struct {
    unsigned int version;
    unsigned int numFieldIds;
    dcgmFieldGrp_t fieldGroupId;
    char fieldGroupName[DCGM_MAX_STR_LENGTH];
    unsigned short fieldIds[DCGM_MAX_FIELD_IDS_PER_FIELD_GROUP];
} dcgmFieldGroupInfo_v1;

typedef struct {
    unsigned int version;
    unsigned int numFieldGroups;
    dcgmFieldGroupInfo_v1 fieldGroups[DCGM_MAX_NUM_FIELD_GROUPS];
} dcgmAllFieldGroup_v1;

/* One sample. `ts` counts microseconds of the engine's CLOCK_REALTIME. */
typedef struct {
    unsigned int version;
    dcgm_field_entity_group_t entityGroupId;
    dcgm_field_eid_t entityId;
    unsigned short fieldId;
    unsigned short fieldType;
    int status;
    unsigned int unused;
    int64_t ts;
    union {
        int64_t i64;
        double dbl;
        char str[DCGM_MAX_STR_LENGTH];
        char blob[DCGM_MAX_BLOB_LENGTH];
    } value;
} dcgmFieldValue_v2;

typedef struct {
    char shortName[10];
    char unit[4];
    short width;
} dcgm_field_output_format_t;

typedef struct {
    unsigned short fieldId;
    char fieldType;
    unsigned char size;
    char tag[48];
    int scope;
    int nvmlFieldId;
    dcgm_field_entity_group_t entityLevel;
    dcgm_field_output_format_t *valueFormat;
} dcgm_field_meta_t;

dcgmReturn_t dcgmInit(void);
dcgmReturn_t dcgmShutdown(void);
dcgmReturn_t dcgmVersionInfo(dcgmVersionInfo_v2 *info);
const dcgm_field_meta_t *DcgmFieldGetById(unsigned short field);

dcgmReturn_t dcgmStartEmbedded(dcgmOperationMode_t mode, dcgmHandle_t *engine);
dcgmReturn_t dcgmStopEmbedded(dcgmHandle_t engine);
dcgmReturn_t dcgmConnect_v2(const char *address, dcgmConnectV2Params_v2 *options, dcgmHandle_t *engine);
dcgmReturn_t dcgmDisconnect(dcgmHandle_t engine);

dcgmReturn_t dcgmGetAllDevices(dcgmHandle_t engine, unsigned int gpus[DCGM_MAX_NUM_DEVICES], int *count);
dcgmReturn_t dcgmGetGpuInstanceHierarchy(dcgmHandle_t engine, dcgmMigHierarchy_v2 *hierarchy);

dcgmReturn_t dcgmGroupCreate(dcgmHandle_t engine, dcgmGroupType_t kind, const char *name, dcgmGpuGrp_t *group);
dcgmReturn_t dcgmGroupAddEntity(dcgmHandle_t engine, dcgmGpuGrp_t group, dcgm_field_entity_group_t kind, dcgm_field_eid_t id);
dcgmReturn_t dcgmGroupDestroy(dcgmHandle_t engine, dcgmGpuGrp_t group);
dcgmReturn_t dcgmGroupGetAllIds(dcgmHandle_t engine, dcgmGpuGrp_t groups[], unsigned int *count);

dcgmReturn_t dcgmFieldGroupCreate(dcgmHandle_t engine, int count, unsigned short *fields, const char *name, dcgmFieldGrp_t *group);
dcgmReturn_t dcgmFieldGroupDestroy(dcgmHandle_t engine, dcgmFieldGrp_t group);
dcgmReturn_t dcgmFieldGroupGetAll(dcgmHandle_t engine, dcgmAllFieldGroup_v1 *groups);

dcgmReturn_t dcgmWatchFields(dcgmHandle_t engine, dcgmGpuGrp_t group, dcgmFieldGrp_t fields, long long interval_us, double keep_seconds, int keep_samples);
dcgmReturn_t dcgmUnwatchFields(dcgmHandle_t engine, dcgmGpuGrp_t group, dcgmFieldGrp_t fields);
dcgmReturn_t dcgmEntitiesGetLatestValues(dcgmHandle_t engine, dcgmGroupEntityPair_t entities[], unsigned int entity_count, unsigned short fields[], unsigned int field_count, unsigned int flags, dcgmFieldValue_v2 values[]);

dcgmReturn_t dcgmProfPause(dcgmHandle_t engine);
dcgmReturn_t dcgmProfResume(dcgmHandle_t engine);
