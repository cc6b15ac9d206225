//! Bindings to NVIDIA DCGM.
