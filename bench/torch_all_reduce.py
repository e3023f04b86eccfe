"""torch.distributed's side of the GPU check's timing, by the method of device_all_reduce.lua.

It has no out-of-place all_reduce, so on one rank NCCL has nothing to copy.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

BATCHES = 7
calls, count = int(sys.argv[1]), int(sys.argv[2]) // 4
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
tensor = torch.zeros(count, device="cuda")
best = float("inf")
for _ in range(BATCHES):
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
    best = min(best, (time.perf_counter() - start) / calls)
if dist.get_rank() == 0:
    print("seconds", best)
dist.destroy_process_group()
