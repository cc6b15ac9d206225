//! Tests of `gpuprof dmon`.

fn main() {}
