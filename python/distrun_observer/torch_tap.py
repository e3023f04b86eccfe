"""Logs every collective, with a kernel for each c10d operator of PyTorch's dispatcher.

Calls from C++ pass through the dispatcher too. The kernels have the key BackendSelect, which
replaces no other kernel and applies to every device. An error of ours must never become an error of
the program's call, so it only ends the logging.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

import torch

import distrun_observer as observer

from . import call_log, definitions, faults, stacks, torch_groups, torch_ops, torch_waits
from .call_log import ON_ACCELERATOR, UNEVEN, CallLog
from .definitions import BARRIER, CALL, MONITORED_BARRIER
from .torch_groups import RANK, Group
from .torch_ops import DTYPES, OPS, OTHER_DTYPE, Operator, measure
from .torch_waits import Started

log: CallLog
library = None
is_on = False
world = 0
groups: dict[tuple[str, str], Group | None] = {}  # by name and type of device
unbox = torch.distributed.ProcessGroup.unbox
WRAPPERS = vars(torch_waits)


def stop(reason: str) -> None:
    global is_on
    is_on = False
    observer.link.send("log_closed", reason=reason)


def group_of(boxed: Any, tensor: Any) -> Group | None:
    group = unbox(boxed)
    try:
        key = group.group_name, "cpu" if tensor.is_cpu else tensor.device.type
    except RuntimeError:  # A group that the program has put together itself may have no name.
        return None
    if key not in groups:
        groups[key] = torch_groups.find_group(log, world, group, key[1])
    return groups[key]


class Recorder:
    """Makes the records of one operator. Its arguments differ between versions, so go by name."""

    def __init__(self, operator: Operator, overload: Any) -> None:
        at = {argument.name: i for i, argument in enumerate(overload._schema.arguments)}
        self.name = operator.name
        self.data, self.group = at[operator.data], at["process_group"]
        self.parts = [at[name] for name in operator.parts]
        self.op, self.root = at.get("reduce_op"), at.get("root_rank")
        self.tag, self.sender, self.receiver = at.get("tag"), at.get("src"), at.get("dst")
        self.shows_op = True

    def find_op(self, boxed: Any, wrapper: FrameType | None) -> int | None:
        if self.shows_op:
            try:
                return OPS[boxed.op()]  # type: ignore[no-any-return]
            except (AttributeError, NotImplementedError):
                self.shows_op = False
        if not wrapper:
            return None
        given = wrapper.f_locals
        return torch_ops.find_op_in((*given["arguments"], *given["keywords"].values()))

    def record(self, arguments: tuple[Any, ...], caller: FrameType | None) -> Started | None:
        tensor, count = measure(arguments[self.data])
        group = None if tensor is None else group_of(arguments[self.group], tensor)
        if not group:
            return None
        name, stream = self.name, group.collectives
        wrapper = caller if caller and caller.f_globals is WRAPPERS else None
        flags = group.call_flags | (0 if wrapper else definitions.COMMITS)
        dtype = DTYPES.get(tensor.dtype, OTHER_DTYPE)
        blocks = group.is_gloo or tensor.is_cpu
        op: int | None = 0
        root = sender = 0
        bits = 0 if blocks else ON_ACCELERATOR
        if self.op is not None:
            op = self.find_op(arguments[self.op], wrapper)
            if op is None:
                op, flags = 0, flags | definitions.GUESSED_OP
        if self.root is not None:
            root = group.members[arguments[self.root]]
        if name == BARRIER:
            count, dtype, bits, blocks = 0, 0, 0, True
        elif name == MONITORED_BARRIER:
            count, dtype, stream, flags = 0, 0, group.monitored_barriers(), definitions.MAY_GIVE_UP
        elif self.tag is not None:
            sender, root = RANK, RANK
            if self.receiver is not None:
                root = group.members[arguments[self.receiver]]
            else:
                flags |= definitions.RECEIVES
                sender = definitions.ANY_SENDER
                if self.sender is not None:
                    sender = group.members[arguments[self.sender]]
            stream = group.channel(sender, root, arguments[self.tag])
        elif self.parts and torch_ops.is_uneven(name, [arguments[at] for at in self.parts]):
            count, bits = 0, bits | UNEVEN
        if observer.is_ending or sys.exc_info()[0]:
            flags |= definitions.AFTER_EXCEPTION
        location, number = log.locate(caller), next(stream.numbers)
        call = stream.id, location, number, name, dtype, op, bits, root, count, sender
        log.write(CALL, flags, call)
        return call, flags, blocks


def make_kernel(operator: Operator, overload: Any) -> Callable[..., Any]:
    record = Recorder(operator, overload).record
    redispatch = overload.redispatch
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    blocks_inside = operator.name == MONITORED_BARRIER

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        started = None
        if is_on and not observer.is_forked:
            if faults.PLANNED:
                faults.before_call()
            try:
                started = record(arguments, sys._getframe().f_back)
            except IndexError:  # The call names a rank that the group lacks, and will be refused.
                pass
            except Exception as error:
                stop(f"distrun could not read a call to {overload} ({error!r})")
        if not started:
            return redispatch(keys & later_keys, *arguments, **keywords)
        call, flags, _ = started
        if blocks_inside:
            log.write(definitions.WAIT, flags, call)
        try:
            result = redispatch(keys & later_keys, *arguments, **keywords)
        except BaseException:
            event = definitions.END if blocks_inside else definitions.REFUSED
            log.write(event, flags | definitions.FAILED, call)
            raise
        if blocks_inside:
            log.write(definitions.END, flags, call)
        elif not flags & definitions.COMMITS:
            torch_waits.started[get_ident()] = started
        return result

    return kernel


def hide_from_compiler(functions: list[Any]) -> None:
    """torch.compile would otherwise trace our code when a compiled function makes a call."""
    frames: Any = torch._C._dynamo.eval_frame
    for module in (call_log, faults, stacks, torch_groups, torch_ops, sys.modules[__name__]):
        for value in vars(module).values():
            if getattr(value, "__module__", None) == module.__name__:
                functions += vars(value).values() if isinstance(value, type) else [value]
    codes: list[CodeType] = [each.__code__ for each in functions if hasattr(each, "__code__")]
    for code in codes:
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(code)


def install() -> None:
    global library, log
    log = CallLog()
    kernels = {
        name: make_kernel(operator, getattr(torch.ops.c10d, name).default)
        for name, operator in torch_ops.OPERATORS.items()
    }
    library = torch.library.Library("c10d", "IMPL")
    hide_from_compiler([*kernels.values(), *torch_waits.install(log)])
    for name, kernel in kernels.items():
        library.impl(name, kernel, "BackendSelect", with_keyset=True)


def open_log() -> None:
    global is_on
    if not library:
        install()
    is_on = True
    observer.link.send("log_opened")


def enter_world() -> None:
    global world
    open_log()
    world = log.increment(definitions.WORD_OF_worlds)
    groups.clear()
