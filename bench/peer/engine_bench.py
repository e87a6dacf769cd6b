"""Prints what backward spends on each node of a long chain of scalars, in nanoseconds.

The whole of the timed call runs in LibTorch's engine, with no Python between its nodes.
"""

import statistics
import time

import torch

NODES = 10_000
ROUNDS = 21


def time_backward() -> float:
    x = torch.ones((), requires_grad=True)
    for _ in range(NODES):
        x = -x
    began = time.perf_counter_ns()
    x.backward()
    return (time.perf_counter_ns() - began) / NODES


torch.set_num_threads(1)
print(statistics.median(time_backward() for _ in range(ROUNDS)))
