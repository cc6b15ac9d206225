//! The GPUs that NVML sees.
