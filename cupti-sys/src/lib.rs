//! Bindings to NVIDIA CUPTI.
