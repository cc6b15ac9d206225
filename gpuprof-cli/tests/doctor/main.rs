//! Tests of `gpuprof doctor`.

fn main() {}
