//! The statuses that the rules know, under NVIDIA's names. A snapshot is read with no library at hand to name them.

use super::Library;

macro_rules! statuses {
    ($module:ident, $prefix:literal: $($name:ident = $code:literal,)*) => {
        pub(super) mod $module {
            $(pub const $name: i32 = $code;)*

            pub(super) fn name(status: i32) -> Option<&'static str> {
                match status {
                    $($name => Some(concat!($prefix, stringify!($name))),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! { cuda, "CUDA_ERROR_":
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    STUB_LIBRARY = 34,

    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    OPERATING_SYSTEM = 304,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    SYSTEM_NOT_READY = 802,
    SYSTEM_DRIVER_MISMATCH = 803,
    COMPAT_NOT_SUPPORTED_ON_DEVICE = 804,
    UNKNOWN = 999,
}

statuses! { cupti, "CUPTI_ERROR_":
    INVALID_PARAMETER = 1,
    INVALID_DEVICE = 2,
    INVALID_CONTEXT = 3,
    INVALID_OPERATION = 7,
    OUT_OF_MEMORY = 8,
    HARDWARE = 9,
    API_NOT_IMPLEMENTED = 11,
    NOT_COMPATIBLE = 14,
    NOT_INITIALIZED = 15,
    DISABLED = 23,
    HARDWARE_BUSY = 26,
    NOT_SUPPORTED = 27,
    UM_PROFILING_NOT_SUPPORTED_WITH_MPS = 31,
    VIRTUALIZED_DEVICE_NOT_SUPPORTED = 33,
    INSUFFICIENT_PRIVILEGES = 35,
    OLD_PROFILER_API_INITIALIZED = 36,
    MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED = 39,
    VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES = 40,
    CONFIDENTIAL_COMPUTING_NOT_SUPPORTED = 41,
    CMP_DEVICE_NOT_SUPPORTED = 42,
    MIG_DEVICE_NOT_SUPPORTED = 43,
    SLI_DEVICE_NOT_SUPPORTED = 44,
    WSL_DEVICE_NOT_SUPPORTED = 45,
    INVALID_CHIP_NAME = 46,
    UNKNOWN = 999,
}

statuses! { nvml, "NVML_ERROR_":
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    DRIVER_NOT_LOADED = 9,
    TIMEOUT = 10,
    LIBRARY_NOT_FOUND = 12,
    FUNCTION_NOT_FOUND = 13,
    GPU_IS_LOST = 15,
    RESET_REQUIRED = 16,
    OPERATING_SYSTEM = 17,
    LIB_RM_VERSION_MISMATCH = 18,
    IN_USE = 19,
    UNKNOWN = 999,
}

statuses! { dcgm, "DCGM_ST_":
    BADPARAM = -1,
    GENERIC_ERROR = -3,
    NOT_SUPPORTED = -6,
    INIT_ERROR = -7,
    NVML_ERROR = -8,
    TIMEOUT = -11,
    VER_MISMATCH = -12,
    NO_DATA = -14,
    STALE_DATA = -15,
    NOT_WATCHED = -16,
    NO_PERMISSION = -17,
    GPU_IS_LOST = -18,
    RESET_REQUIRED = -19,
    FUNCTION_NOT_FOUND = -20,
    CONNECTION_NOT_VALID = -21,
    GPU_NOT_SUPPORTED = -22,
    GROUP_INCOMPATIBLE = -23,
    MAX_LIMIT = -24,
    REQUIRES_ROOT = -29,
    MODULE_NOT_LOADED = -33,
    IN_USE = -34,
    GROUP_IS_EMPTY = -35,
    PROFILING_NOT_SUPPORTED = -36,
    PROFILING_LIBRARY_ERROR = -37,
    PROFILING_MULTI_PASS = -38,
    INSUFFICIENT_DRIVER_VERSION = -44,
    PAUSED = -54,
    NVML_NOT_LOADED = -56,
}

pub(super) fn name(library: Library, status: i32) -> Option<&'static str> {
    match library {
        Library::Cuda => cuda::name(status),
        Library::Cupti => cupti::name(status),
        Library::Nvml => nvml::name(status),
        Library::Dcgm => dcgm::name(status),
    }
}
