"""A small PyTorch model for the GPU kit to trace.

Usage: model.py launch-bound|gpu-bound [TRACE]

With TRACE it runs under torch.profiler, with CUDA activities only, and saves the trace there.
It prints the seconds that the timed steps took.
"""

import sys
import time

import torch

# Width, batch and steps.
SHAPES = {"launch-bound": (64, 8, 1000), "gpu-bound": (8192, 8192, 40)}
LAYERS = 8


def run(width: int, batch: int, steps: int) -> float:
    weight = torch.zeros(width, width, device="cuda", dtype=torch.half)
    value = torch.ones(batch, width, device="cuda", dtype=torch.half)

    def advance(count: int) -> None:
        for _ in range(count * LAYERS):
            torch.relu(value @ weight)
        torch.cuda.synchronize()

    advance(3)
    start = time.perf_counter()
    advance(steps)
    return time.perf_counter() - start


def main() -> None:
    shape = SHAPES[sys.argv[1]]
    if len(sys.argv) == 2:
        print(run(*shape))
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        print(run(*shape))
    profile.export_chrome_trace(sys.argv[2])


if __name__ == "__main__":
    main()
