"""Ends many worlds just after a call, which can hang PyTorch 2.4. Prints what each one leaks."""

import os
import sys

import torch
import torch.distributed as dist

descriptors = []
for i in range(150):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store{i}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    model(torch.ones(2, 4)).sum().backward()
    if i % 2:  # Otherwise the model keeps the group beyond its destruction.
        del model
    dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()
    model = None
    descriptors.append(len(os.listdir("/proc/self/fd")))
print("leaked", descriptors[-1] - descriptors[1])
