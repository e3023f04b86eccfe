"""For gpu_check.lua: a PyTorch program on NCCL in which rank 1 has a "mismatch" or a "hang"."""

import os
import sys
import time

import torch
import torch.distributed as dist

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
for step in range(5):
    fault = sys.argv[1] if (dist.get_rank(), step) == (1, 3) else None
    if fault == "hang":
        time.sleep(1000)
    data = torch.ones(1000 if fault == "mismatch" else 1024, device=device)
    dist.all_reduce(data)
    data.sum().item()  # The host waits for the device here.
dist.destroy_process_group()
