"""PyTorch's side of scripts/compare, on Gloo, with the arguments and the method of collectives.lua.

It has no out-of-place all_reduce, so that one is in place, on zeros unless they are rewritten.
"""

import ctypes
import sys
import time

import torch
import torch.distributed as dist

BATCHES, BATCH_SECONDS, BYTE = 5, 0.005, 0x3F


def loop(op, source, target, calls):
    call = {
        "barrier": lambda root: dist.barrier(),
        "broadcast": lambda root: dist.broadcast(source, root),
        "all_reduce": lambda root: dist.all_reduce(source),
        "all_gather": lambda root: dist.all_gather_into_tensor(target, source),
        "reduce_scatter": lambda root: dist.reduce_scatter_tensor(target, source),
        "all_to_all": lambda root: dist.all_to_all_single(target, source),
    }[op]
    for i in range(1, calls + 1):
        if rewrites and (op != "broadcast" or i % size == rank):
            ctypes.memset(source.data_ptr(), BYTE, source.numel() * 4)
        call(i % size)


def measure(op, source, target):
    calls, times = size, []
    while len(times) < BATCHES:
        dist.barrier()
        start = time.perf_counter()
        loop(op, source, target, calls)
        seconds = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        if seconds.item() < BATCH_SECONDS:
            calls, times = calls * 2, []
        else:
            times.append(seconds.item() / calls)
    return min(times)


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
rewrites = sys.argv[1:2] == ["rewritten"]
dist.all_reduce(torch.ones(1))
for case in sys.argv[2:]:
    name, size_in_bytes = case.split(":")
    count = int(size_in_bytes) // 4
    best = measure(
        name,
        torch.zeros(count // size if name == "all_gather" else count),
        torch.zeros(count // size if name == "reduce_scatter" else count),
    )
    if rank == 0:
        print(best)
dist.destroy_process_group()
