//! Tests of `gpuprof metrics`.

fn main() {}
