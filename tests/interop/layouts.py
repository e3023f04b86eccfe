"""Prints random cases in the form of tests/support/layouts.tsv, with offsets. Usage: SEED COUNT"""

import math
import random
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset


def joined(numbers):
    return "x".join(map(str, numbers))


dist.init_process_group("gloo")
random.seed(sys.argv[1])
meshes = [init_device_mesh("cpu", sizes) for sizes in [(4,), (2, 2), (1, 4), (2, 1, 2)]]
for _ in range(int(sys.argv[2])):
    mesh = random.choice(meshes)
    shape = [random.randint(1, 9) for _ in range(random.randint(1, 3))]
    dims = [random.randint(0, len(shape)) for _ in mesh.shape]
    placements = [Shard(dim - 1) if dim else Replicate() for dim in dims]
    whole = torch.arange(math.prod(shape)).reshape(shape)
    part = distribute_tensor(whole, mesh, placements).to_local()
    _, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    first = part.flatten()[0].item() if part.numel() else "-"
    parts = [None] * 4
    dist.all_gather_object(
        parts, [joined(part.shape), str(first), str(part.sum().item()), joined(offset)]
    )
    if dist.get_rank() == 0:
        names = ",".join(f"S{dim}" if dim else "R" for dim in dims)
        print(joined(mesh.shape), joined(shape), names, *map(" ".join, zip(*parts)), sep="\t")
dist.destroy_process_group()
