"""Programs with one fault each, named by the first argument. Rank 1 is the odd one.

The comment at the end of a line names the faults for which the report must show rank 1 on it.
"""

import atexit
import contextlib
import ctypes
import datetime
import logging
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FAULT = sys.argv[1]
RANK = int(os.environ["RANK"])
IS_ODD = RANK == 1


def begin():
    if IS_ODD:
        print("the fault begins at", time.time(), flush=True)


def hang():
    begin()
    threading.Event().wait()  # hang library_timeout hang_before_init stall


def skipped_call():
    for step in range(5):
        dist.all_reduce(torch.ones(1024))  # skipped_call
        if IS_ODD and step == 2:
            begin()
        else:
            dist.all_reduce(torch.ones(1))


def skipped_like_call():
    for _ in range(4 if IS_ODD else 5):
        dist.all_reduce(torch.ones(1024))
    dist.barrier()  # skipped_like_call


def count():
    begin()
    dist.all_reduce(torch.ones(1000 if IS_ODD else 1024))  # count


def majority_comes_late():
    """Gloo aborts a rank as soon as ranks 0 and 1 have made this call."""
    time.sleep(0.3 * (RANK == 2))
    dist.broadcast(torch.ones(1000 if IS_ODD else 1024), 0)  # majority_comes_late


def dtype():
    begin()
    dist.all_reduce(torch.ones(8, dtype=torch.int32 if IS_ODD else torch.float32))  # dtype


def op():
    dist.all_reduce(torch.ones(8), dist.ReduceOp.MAX if IS_ODD else dist.ReduceOp.SUM)  # op


def root():
    dist.broadcast(torch.ones(8), 1 if IS_ODD else 0)  # root


def in_subgroup():
    group = dist.new_group([2, 1, 0])
    data = torch.ones(3 if IS_ODD else 4)
    dist.all_reduce(data, group=group, async_op=True).wait()  # in_subgroup


def objects():
    if IS_ODD:
        dist.broadcast_object_list([None])  # objects
    else:
        dist.all_gather_object([None] * 3, RANK)


def functional():
    from torch.distributed import _functional_collectives as collectives

    data = torch.ones(3 if IS_ODD else 4)
    collectives.all_reduce(data, "sum", dist.group.WORLD).sum().item()  # functional


def compiled():
    from torch.distributed import _functional_collectives as collectives

    def step(data):
        return collectives.all_reduce(data + 1, "sum", dist.group.WORLD) * 2

    torch.compile(step, backend="aot_eager")(torch.ones(3 if IS_ODD else 4))


def dtensor():
    from torch.distributed._tensor import DTensor, Shard, init_device_mesh

    mesh = init_device_mesh("cpu", (3,))
    data = torch.ones(4, dtype=torch.float64 if IS_ODD else torch.float32)
    DTensor.from_local(data, mesh, [Shard(0)], run_check=False).full_tensor().sum()  # dtensor


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(9, 9), mesh=init_device_mesh("cpu", (3,)))
    for step in range(3):
        loss = model(torch.ones(9)).sum()  # fsdp
        if not (IS_ODD and step == 1):
            loss.backward()
        else:
            model.reshard()


def crossed_groups():
    groups = [dist.new_group(), dist.new_group()]
    dist.barrier()
    begin()
    for group in reversed(groups) if IS_ODD else groups:
        dist.all_reduce(torch.ones(8), group=group)  # crossed_groups


def crossed_waits():
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    for group in (groups[::-1] if IS_ODD else groups) * (RANK < 2):
        work = dist.all_reduce(torch.ones(8), group=group, async_op=True)
        work.wait()  # crossed_waits
    dist.barrier()


def all_receive():
    begin()
    dist.recv(torch.ones(8), (RANK + 1) % 3)  # all_receive


def all_send():
    dist.send(torch.ones(8), (RANK + 1) % 3)  # all_send


def lone_new_group():
    if IS_ODD:
        dist.new_group([0, 1])  # lone_new_group
    dist.barrier()


def holds_gil():
    if IS_ODD:
        ctypes.PyDLL(None).sleep(1000)  # holds_gil
    dist.barrier()


def stopped():
    if IS_ODD:
        dist.all_reduce(torch.ones(1))  # stopped
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        dist.all_reduce(torch.ones(1))
    dist.barrier()


def held_up_in_turn():
    if IS_ODD:
        time.sleep(1000)  # held_up_in_turn
    elif RANK == 2:
        dist.recv(torch.ones(1), 1)
    dist.barrier()


def polled():
    if IS_ODD:
        time.sleep(1000)  # polled
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        time.sleep(0.01)


def any_sender():
    if IS_ODD:
        time.sleep(1000)  # any_sender
    dist.recv(torch.ones(1))


def monitored():
    if IS_ODD:
        time.sleep(1000)  # monitored
    dist.monitored_barrier(timeout=datetime.timedelta(seconds=2))


def slow_exit():
    try:
        if IS_ODD:
            atexit.register(time.sleep, 1000)
            raise ValueError("the real cause")  # slow_exit
        dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()


def call_in_finally():
    try:
        if IS_ODD:
            raise ValueError("the real cause")
        dist.all_reduce(torch.ones(1))
    finally:
        dist.barrier()  # call_in_finally


def stale_error():
    if IS_ODD:
        try:
            raise ConnectionError("this one is handled")
        except ConnectionError:
            logging.exception("trying again")
        ctypes.string_at(0)  # stale_error
    dist.barrier()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 16 if IS_ODD and FAULT.startswith("fewer_batches") else 24

    def __getitem__(self, index):
        if IS_ODD and index == 12:
            if FAULT in ("hang", "worker_hangs", "library_timeout", "stall"):
                hang()
            elif FAULT == "worker_raises":
                raise OSError("a corrupt shard")
        # In a later batch, the rank might be fetching the one before, and get another error.
        if IS_ODD and index == 0 and FAULT == "worker_killed":
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(8)


def fail_in_step(batch):
    if FAULT == "bad_shape":
        return batch[:, :7]
    elif FAULT == "slow_cleanup":
        raise ValueError("the real cause")  # slow_cleanup
    elif FAULT == "gives_up":
        sys.exit("the loss is NaN")  # gives_up
    elif FAULT == "killed":
        begin()
        os.kill(os.getpid(), signal.SIGKILL)
    elif FAULT == "crash":
        ctypes.string_at(0)  # crash
    elif FAULT == "aborts":
        os.abort()  # aborts
    return batch


def train():
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    loader = torch.utils.data.DataLoader(Samples(), 4, num_workers=int(FAULT.startswith("worker")))
    try:
        for step, batch in enumerate(loader):  # worker_hangs worker_raises
            is_hit = IS_ODD and step == 3
            model(fail_in_step(batch) if is_hit else batch).sum().backward()  # bad_shape no_metric
            if not (is_hit and FAULT == "no_metric"):
                dist.all_reduce(torch.ones(4))  # killed fewer_batches
    finally:
        if FAULT == "slow_cleanup":
            # If the model held the last reference to the group, PyTorch would end the group's
            # threads while it holds the GIL, for which they may be waiting.
            del model
            dist.destroy_process_group()
            time.sleep(IS_ODD)
    if FAULT.startswith("fewer_batches"):
        begin()
    if FAULT == "fewer_batches_then_barrier":
        dist.barrier()  # fewer_batches_then_barrier


if FAULT == "hang_before_init" and IS_ODD:
    hang()
if FAULT == "exit_before_init" and IS_ODD:
    sys.exit()
options = {"timeout": datetime.timedelta(seconds=8)} if FAULT == "library_timeout" else {}
dist.init_process_group("gloo", **options)
dist.barrier()
globals().get(FAULT if FAULT != "hang" else "", train)()
with contextlib.suppress(AssertionError, ValueError):
    dist.destroy_process_group()
