"""Correct programs that look like faults to a careless checker. All run, one after another."""

import contextlib
import datetime
import gc
import os
import threading
import time
import weakref

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_ODD = RANK == 1
# The checker proves a deadlock well within this time.
PAUSE = 1.2


def late_rank():
    time.sleep(PAUSE * IS_ODD)
    dist.all_reduce(torch.ones(8))


def async_calls_in_opposite_orders():
    groups, works = [dist.new_group(), dist.new_group()], []
    for group in reversed(groups) if IS_ODD else groups:
        works.append(dist.all_reduce(torch.ones(8), group=group, async_op=True))
        time.sleep(PAUSE / 2)
    for work in works:
        work.wait()


def uneven_inputs_under_join():
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    with model.join():
        for _ in range(3 if IS_ODD else 5):
            model(torch.ones(2, 4)).sum().backward()


def uneven_parts():
    sizes = [RANK + 1] * SIZE
    received = torch.empty(sum(range(SIZE + 1)))
    dist.all_to_all_single(received, torch.ones(sum(sizes)), list(range(1, SIZE + 1)), sizes)
    dist.all_to_all_single(torch.empty(SIZE), torch.ones(SIZE))
    dist.all_gather_object([None] * SIZE, "x" * RANK * 100)
    dist.gather(torch.ones(2), [torch.ones(2) for _ in range(SIZE)] if RANK == 0 else None)
    dist.scatter(torch.ones(2), [torch.ones(2) for _ in range(SIZE)] if RANK == 0 else None)
    dist.all_reduce(torch.ones(2, 3) if IS_ODD else torch.ones(6))
    dist.all_reduce(torch.eye(4)[: RANK + 1].sum(0).to_sparse())


def sends():
    if RANK == 0:
        for _ in range(1, SIZE):
            dist.recv(torch.ones(4))
        works = [dist.irecv(torch.ones(tag), 1, tag=tag) for tag in (2, 1)]
    else:
        dist.send(torch.ones(4), 0)
        works = [dist.isend(torch.ones(tag), 0, tag=tag) for tag in (1, 2) * IS_ODD]
    ring = [
        dist.P2POp(dist.isend, torch.ones(3), (RANK + 1) % SIZE),
        dist.P2POp(dist.irecv, torch.ones(3), (RANK - 1) % SIZE),
    ]
    for work in works:
        work.wait()
    dist.barrier()
    for work in dist.batch_isend_irecv(ring):
        work.wait()


def refused_call():
    if IS_ODD:
        with contextlib.suppress(RuntimeError, ValueError):
            dist.all_gather([torch.ones(2)], torch.ones(2))
    dist.all_reduce(torch.ones(5))
    late_rank()


def call_from_a_second_thread():
    first, second = dist.new_group(), dist.new_group()
    if IS_ODD:
        thread = threading.Timer(PAUSE, dist.all_reduce, [torch.ones(8)], {"group": first})
        thread.start()
        dist.all_reduce(torch.ones(8), group=second)
        thread.join()
    else:
        dist.all_reduce(torch.ones(8), group=first)
        dist.all_reduce(torch.ones(8), group=second)


def more_calls_than_the_log_holds():
    alone, _ = dist.new_subgroups(1)
    for _ in range(12000):
        dist.all_reduce(torch.ones(1), group=alone)


def monitored_barrier():
    dist.monitored_barrier(timeout=datetime.timedelta(seconds=60))


def handled_timeout_in_a_cycle():
    group = dist.new_group(timeout=datetime.timedelta(seconds=4))
    if IS_ODD:
        try:
            dist.all_reduce(torch.ones(1), group=group)
        except RuntimeError:
            pass
    dist.barrier()


def destroyed_group_needs_no_collection():
    gc.disable()
    group = dist.new_group()
    dist.barrier(group)
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    assert group() is None
    gc.enable()


def second_world():
    dist.destroy_process_group()
    store = dist.FileStore(os.environ["STORE_FILE"], SIZE)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
    dist.all_reduce(torch.ones(9))


def rank_that_is_not_needed_leaves():
    others = dist.new_group([rank for rank in range(SIZE) if rank != 1])
    dist.barrier()
    if not IS_ODD:
        time.sleep(2 * PAUSE * (RANK == 0))
        dist.barrier(others)


dist.init_process_group("gloo")
late_rank()
async_calls_in_opposite_orders()
uneven_inputs_under_join()
uneven_parts()
sends()
monitored_barrier()
more_calls_than_the_log_holds()
call_from_a_second_thread()
refused_call()
handled_timeout_in_a_cycle()
destroyed_group_needs_no_collection()
second_world()
rank_that_is_not_needed_leaves()
dist.destroy_process_group()
print("finished")
