"""The streams of the call log that the calls of each process group belong to."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

import distrun_observer as observer

from . import definitions
from .call_log import CallLog, Stream

RANK = int(observer.RANK)
# A program that gives a group so short a timeout may mean to handle it. If not, PyTorch soon ends
# the wait by itself.
SHORT_TIMEOUT = timedelta(seconds=60)


class Group:
    """One backend of a process group."""

    def __init__(self, log: CallLog, world: int, group: Any, library: Any) -> None:
        backend = type(library).__name__
        timeout = getattr(getattr(library, "options", None), "_timeout", timedelta.max)
        self.call_flags = definitions.MAY_GIVE_UP if timeout <= SHORT_TIMEOUT else 0
        ranks = c10d._world.pg_group_ranks[group]
        self.log = log
        self.members: list[int] = sorted(ranks, key=ranks.get)
        self.is_gloo = backend == "ProcessGroupGloo"
        self.identity = f"{world} {group.group_name} {backend}"
        self.name = str(group.group_name)
        if group is c10d._world.default_pg:
            self.name = "world"
        elif getattr(group, "group_desc", "undefined") != "undefined":
            self.name = group.group_desc
        self.collectives = self.open("", self.members, definitions.IS_COMPARED)

    def open(self, suffix: str, members: list[int], flags: int) -> Stream:
        flags |= definitions.IS_GLOO if self.is_gloo else 0
        return self.log.stream(
            self.identity + suffix, self.name, members, members.index(RANK), flags
        )

    def channel(self, sender: int, receiver: int, tag: int) -> Stream:
        if sender in (definitions.ANY_SENDER, receiver):
            return self.open(" unpaired", [RANK], definitions.IS_CHANNEL)
        suffix = f" {sender} {receiver} {tag if self.is_gloo else 0}"  # NCCL ignores tags.
        flags = definitions.IS_CHANNEL | definitions.IS_COMPARED
        return self.open(suffix, [sender, receiver], flags)

    def monitored_barriers(self) -> Stream:
        """A program may go on after such a barrier has failed, so these are not compared."""
        return self.open(" monitored", self.members, 0)


def find_group(log: CallLog, world: int, group: Any, device_type: str) -> Group | None:
    """Gives None for a group that c10d does not know, and for one that moves no data."""
    if device_type == "meta" or group not in c10d._world.pg_group_ranks:
        return None
    try:
        library = group._get_backend(torch.device(device_type))
    except RuntimeError:  # The call itself is about to fail for the same reason.
        return None
    return None if "Fake" in type(library).__name__ else Group(log, world, group, library)
