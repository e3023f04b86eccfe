"""Trains, with busy threads and a DataLoader's worker, until the file that it is given exists."""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist


def recurse(depth):
    return recurse(depth - 1) if depth else time.sleep(0.001)


def churn():
    while not stop.item():
        thread = threading.Thread(target=recurse, args=[50])
        thread.start()
        thread.join()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
loader = torch.utils.data.DataLoader(torch.ones(64, 8), 4, num_workers=1, persistent_workers=True)
stop = torch.zeros(1)
iter(loader)  # The worker is forked before any thread starts.
threading.Thread(target=churn).start()
print("training", flush=True)
while not stop.item():
    for batch in loader:
        model(batch).sum().backward()
    wish = torch.tensor([float(os.path.exists(sys.argv[1]))])
    dist.all_reduce(wish)
    stop.copy_(wish)
dist.destroy_process_group()
