"""An ordinary DistributedDataParallel program. With "crash", rank 1 fails in the first attempt."""

import os
import sys

import torch
import torch.distributed as dist


def load_batch(step):
    if "crash" in sys.argv and (dist.get_rank(), step) == (1, 5):
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise ValueError("a bad batch")
    inputs = torch.randn(32, 1)
    return inputs, 3 * inputs - 1


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
for step in range(40):
    inputs, targets = load_batch(step)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
weight, bias = model.module.weight.item(), model.module.bias.item()
print(f"{dist.get_world_size()} ranks: {weight:.3f} {bias:.3f}")
dist.destroy_process_group()
