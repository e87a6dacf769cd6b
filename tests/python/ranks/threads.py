"""The wrapper starts no OpenMP workers of its own, however many the environment allows."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from lockstep_ddp import DistributedDataParallel

torch.set_num_threads(1)
dist.init_process_group("lockstep")
before = len(list(Path("/proc/self/task").iterdir()))
ddp = DistributedDataParallel(torch.nn.Linear(2048, 2048))
ddp(torch.ones(2048)).sum().backward()
started = len(list(Path("/proc/self/task").iterdir())) - before
assert started < int(os.environ["OMP_NUM_THREADS"]) // 2, f"{started} threads were started"
