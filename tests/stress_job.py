"""A seeded random PyTorch program for tests/stress.lua, which passes its scenario as JSON."""

import ctypes
import json
import os
import random
import signal
import sys
import time

import torch
import torch.distributed as dist

SCENARIO = json.loads(sys.argv[1])
RANK, SIZE = int(os.environ["RANK"]), SCENARIO["ranks"]
FAULT, IS_VICTIM = SCENARIO["fault"], SCENARIO["victim"] == RANK
shared = random.Random(SCENARIO["seed"])  # All ranks draw the same numbers from this one.
own = random.Random(f"{SCENARIO['seed']} {RANK}")
pending = []


def start_collective(name, members, group, data, root):
    """Gives the work, and the tensor that must then hold a known value."""
    size = len(members)
    options = {"group": group, "async_op": True}
    parts = [torch.ones_like(data) for _ in members]
    if name == "all_reduce":
        return dist.all_reduce(data, **options), data, size
    elif name == "broadcast":
        return dist.broadcast(data.mul_(RANK), root, **options), data, root
    elif name == "reduce":
        return dist.reduce(data, root, dist.ReduceOp.MAX, **options), data[: RANK == root], 1
    elif name == "all_gather":
        return dist.all_gather(parts, data * RANK, **options), parts[-1], members[-1]
    elif name == "gather":
        return dist.gather(data, parts if RANK == root else None, root, **options), parts[0], 1
    elif name == "scatter":
        return dist.scatter(data.zero_(), parts if RANK == root else None, root, **options), data, 1
    elif name == "all_to_all":
        output = torch.cat(parts) * 0
        return dist.all_to_all_single(output, torch.cat(parts), **options), output, 1
    return dist.barrier(**options), data, 1


def finish_pending():
    own.shuffle(pending)
    while pending:
        work, result, expected = pending.pop()
        work.wait()
        assert (result == expected).all(), "wrong data"


def healthy_step():
    names = "all_reduce broadcast reduce all_gather gather scatter all_to_all barrier ring ddp"
    name, (members, group) = shared.choice(names.split()), shared.choice(groups)
    dtype = shared.choice([torch.float32, torch.float64, torch.int64, torch.uint8])
    data, root = torch.ones(shared.choice([1, 7, 5000]), dtype=dtype), shared.choice(members)
    if name == "ddp":
        if model:
            model(torch.ones(4)).sum().backward()
    elif name == "ring":
        received = data * 0
        pending.append((dist.isend(data, (RANK + 1) % SIZE), data, 1))
        pending.append((dist.irecv(received, (RANK - 1) % SIZE), received, 1))
    elif RANK in members:
        pending.append(start_collective(name, members, group, data, root))
    if own.random() < 0.6:
        finish_pending()


def disagree():
    data = torch.ones(8)
    if FAULT == "root":
        dist.broadcast(data, int(IS_VICTIM))
    elif not IS_VICTIM:
        dist.all_reduce(data)
    elif FAULT == "call":
        dist.broadcast(data, 0)
    elif FAULT == "op":
        dist.all_reduce(data, dist.ReduceOp.MIN)
    else:
        dist.all_reduce(torch.ones(9) if FAULT == "count" else data.int())


def fail():
    if FAULT in ("kill", "stop"):
        os.kill(os.getpid(), signal.SIGKILL if FAULT == "kill" else signal.SIGSTOP)
    elif FAULT == "crash":
        ctypes.string_at(0)
    elif FAULT == "raise":
        raise ValueError("the fault")
    elif FAULT == "exit":
        sys.exit(7)
    elif FAULT == "leave":
        finish_pending()
        os._exit(0)
    elif FAULT == "pause":
        time.sleep(4 * SCENARIO["pause"])
    while FAULT == "spin":
        pass


def faulty_step():
    culprits = SCENARIO["culprits"]
    if SCENARIO.get("kind") in ("mismatch", "deadlock"):
        finish_pending()
        dist.barrier()
    if SCENARIO.get("kind") == "mismatch":
        disagree()
    elif FAULT == "deadlock" and RANK in culprits:
        dist.recv(torch.ones(1), culprits[culprits.index(RANK) - 1], tag=99)
    elif IS_VICTIM:
        fail()


dist.init_process_group("gloo")
groups = [(list(range(SIZE)), None)]
for _ in range(3):
    members = sorted(shared.sample(range(SIZE), shared.randint(2, SIZE)))
    groups.append((members, dist.new_group(members)))
model = None
if SCENARIO["seed"] % 4 == 0:  # DDP doubles the time that a rank takes to start.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for step in range(1, SCENARIO["steps"] + 1):
    if step == SCENARIO["step"]:
        faulty_step()
    if FAULT == "delay":
        time.sleep(own.random() * 20 * SCENARIO["seconds"])
    healthy_step()
finish_pending()
dist.barrier()
dist.destroy_process_group()
