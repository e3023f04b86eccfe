"""DDP training that resumes from a checkpoint. An attempt that is due a fault waits for it."""

import os
import sys
import time

import torch
import torch.distributed as dist

path, steps, faults = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
first = 0
if os.path.exists(path):
    first, weights, moments = torch.load(path)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(first, steps):
    torch.manual_seed(1000 * step + dist.get_rank())
    inputs = torch.randn(8, 4)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True)).backward()
    optimizer.step()
    if dist.get_rank() == 0:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), path + ".new")
        os.replace(path + ".new", path)
    if step == first:
        print("trains", os.uname().nodename, os.getpid())
    while attempt < faults and step >= first + 9:
        dist.barrier()
        time.sleep(0.01)
print("weights", model.module.weight.tolist())
dist.destroy_process_group()
