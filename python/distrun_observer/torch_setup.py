"""Logs init_process_group and new_group, in which ranks wait without any collective."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import distrun_observer as observer

from . import definitions, torch_tap
from .call_log import Call
from .definitions import END, FAILED, IS_GLOO, IS_SETUP, WAIT


def begin(name: int, identity: str, group: str, members: list[int], is_gloo: bool) -> Call:
    log = torch_tap.log
    stream_flags = IS_SETUP | (IS_GLOO if is_gloo else 0)
    stream = log.stream(identity, group, members, members.index(int(observer.RANK)), stream_flags)
    call: Call = stream.id, log.locate(None), next(stream.numbers), name, 0, 0, 0, members[0], 0, 0
    log.write(definitions.CALL, 0, call)
    return call


def begin_world() -> Call:
    torch_tap.open_log()
    world = torch_tap.log.words[definitions.WORD_OF_worlds] + 1
    members = list(range(int(observer.WORLD_SIZE)))
    return begin(definitions.INIT_PROCESS_GROUP, f"{world} setup", "world", members, False)


def begin_group(arguments: dict[str, Any]) -> Call | None:
    """Only Gloo is known to connect all members at once."""
    members = list(arguments["global_ranks_in_group"])
    is_gloo = "gloo" in str(arguments["backend"]) and "TORCH_GLOO_LAZY_INIT" not in os.environ
    if not torch_tap.is_on or not is_gloo or int(observer.RANK) not in members:
        return None
    name = str(arguments["group_name"])
    return begin(definitions.NEW_GROUP, f"{torch_tap.world} {name} setup", name, members, True)


def wait(call: Call, function: Callable[[], Any]) -> Any:
    flags = 0
    torch_tap.log.write(WAIT, flags, call)
    try:
        return function()
    except BaseException:
        flags |= FAILED
        raise
    finally:
        torch_tap.log.write(END, flags, call)
