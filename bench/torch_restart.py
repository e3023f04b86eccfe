"""A DDP job whose last rank is killed or hangs in the first attempt, for scripts/compare.

It prints the time of that fault, and that of the next attempt's first step.
"""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

fault, timeout = sys.argv[1], timedelta(seconds=float(sys.argv[2]))
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
# torchrun keeps its store between attempts, and Gloo may find the addresses of the last one there.
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group(
    "gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size, timeout=timeout
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def step():
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()


step()
if attempt == "0":
    for _ in range(int(sys.argv[3]) * 10):  # A standby loads meanwhile.
        time.sleep(0.1)
        step()
    if rank == size - 1:
        print(time.time())
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000)
    step()
elif rank == 0:
    print(time.time())
dist.barrier()
# PyTorch sometimes aborts if Python ends while a thread of Gloo still frees a call's tensors.
sys.stdout.flush()
os._exit(0)
