"""What observing costs a PyTorch rank, for scripts/compare. Rank 0 prints two times.

They are the seconds of an all_reduce in a group of one rank, and of a DDP step of about 50 ms.
"""

import os
import sys
import time

import torch
import torch.distributed as dist


def measure(step, batches, calls):
    times = []
    for _ in range(batches):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        times.append((time.perf_counter() - start) / calls)
    if dist.get_rank() == 0:
        print(min(times))


dist.init_process_group("gloo")
alone, _ = dist.new_subgroups(1)
data = torch.zeros(1)
measure(lambda: dist.all_reduce(data, group=alone), 30, 300)

layers = [torch.nn.Linear(512, 512) for _ in range(8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=1)
inputs = torch.ones(256, 512)
measure(lambda: model(inputs).sum().backward(), 40, 1)
dist.barrier()
# PyTorch sometimes aborts if Python ends while a thread of Gloo still frees a call's tensors.
sys.stdout.flush()
os._exit(0)
