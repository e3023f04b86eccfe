"""Follows the worlds that a PyTorch program forms, and starts the tap with the first of them."""

from __future__ import annotations

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import distrun_observer as observer

from . import torch_store, torch_teardown


def give_up(reason: str) -> None:
    observer.link.send("log_closed", reason=reason)


def find_obstacle(rank: int, size: int) -> str | None:
    """Why this world's calls cannot be compared with those of the job's other ranks, if so."""
    processes = sys.modules.get("multiprocessing.process")
    if observer.is_forked or (processes and processes.parent_process()):
        return "it starts the processes of its world itself"
    if (rank, size) != (int(observer.RANK), int(observer.WORLD_SIZE)):
        return f"it is rank {rank} of {size} in a world of its own"
    return None


def enter_world(world: Any) -> None:
    obstacle = find_obstacle(world.rank(), world.size())
    try:
        if not obstacle:
            from . import torch_tap

            torch_tap.enter_world()
            return
    except Exception as error:
        obstacle = f"distrun cannot observe PyTorch {sys.modules['torch'].__version__} ({error!r})"
    if "distrun_observer.torch_tap" in sys.modules:
        sys.modules["distrun_observer.torch_tap"].stop(obstacle)
    else:
        give_up(obstacle)


def begin_setup(arguments: dict[str, Any]) -> Any:
    """Gives the call that it has logged for init_process_group or for a new group, or None."""
    if "global_ranks_in_group" not in arguments:
        rank, size = arguments.get("rank", -1), arguments.get("world_size", -1)
        rank = int(os.environ["RANK"]) if rank == -1 else rank
        size = int(os.environ["WORLD_SIZE"]) if size == -1 else size
        if find_obstacle(rank, size):
            return None
        from . import torch_setup

        return torch_setup.begin_world()
    setup = sys.modules.get("distrun_observer.torch_setup")
    return setup.begin_group(arguments) if setup else None


def log_setup(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        torch_teardown.release_unused_backends()
        try:
            call = begin_setup(inspect.signature(original).bind(*arguments, **keywords).arguments)
        except Exception:  # PyTorch itself refuses bad arguments, and enter_world reports the rest.
            call = None
        if not call:
            return original(*arguments, **keywords)
        from . import torch_setup

        return torch_setup.wait(call, functools.partial(original, *arguments, **keywords))

    return wrapper


def replace(name: str, original: Any, wrapper: Any) -> None:
    """In a standby, other modules of PyTorch have already taken the function from c10d."""
    for module_name, module in list(sys.modules.items()):
        if (
            module_name.startswith("torch.")
            and getattr(module, "__dict__", {}).get(name) is original
        ):
            vars(module)[name] = wrapper


def watch(c10d: ModuleType) -> None:
    """init_process_group and destroy_process_group both end in this private function of c10d."""
    torch_store.watch()
    update = getattr(c10d, "_update_default_pg", None)
    if not update:
        give_up("distrun does not know this version of PyTorch")
        return

    def update_default_pg(pg: Any) -> None:
        update(pg)
        if pg is not None:
            enter_world(pg)

    vars(c10d)["_update_default_pg"] = update_default_pg
    for name, wrap in (
        ("init_process_group", log_setup),
        ("_new_process_group_helper", log_setup),
        ("destroy_process_group", torch_teardown.wrap_destroy),
    ):
        if name in vars(c10d):
            replace(name, vars(c10d)[name], wrap(vars(c10d)[name]))


def describe_device_progress() -> str:
    """Notes on how far the devices are behind the host, from NCCL's flight recorder."""
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_nccl_trace_json", None)
    groups = json.loads(dump(False, True)).get("pg_status", {}) if dump else {}  # only the counters
    notes = ""
    for name, status in sorted(groups.items()):
        enqueued = int(status["last_enqueued_collective"])
        completed = max(int(status["last_completed_collective"]), 0)
        if completed < enqueued:
            notes += f"Note: NCCL has finished {completed} of {enqueued} calls of group {name}\n"
    return notes
