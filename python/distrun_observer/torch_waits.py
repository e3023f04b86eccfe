"""Logs the waits for calls, by wrapping the methods of ProcessGroup and Work that Python calls.

A call that PyTorch makes from C++, as DDP's reducer does, is also awaited there, where we cannot
see it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, Tuple

from torch.distributed import ProcessGroup, Work

from . import stacks
from .call_log import Call, CallLog
from .definitions import COMMIT, END, FAILED, MAY_GIVE_UP, WAIT

METHODS = """
    allreduce allreduce_coalesced broadcast reduce allgather _allgather_base allgather_coalesced
    allgather_into_tensor_coalesced all_gather_single all_gather_single_coalesced reduce_scatter
    _reduce_scatter_base reduce_scatter_tensor_coalesced reduce_scatter_single
    reduce_scatter_single_coalesced gather scatter alltoall alltoall_base all_to_all_single barrier
    send recv recv_anysource
""".split()

# A call with its flags, and whether a wait for it blocks the host.
Started = Tuple[Call, int, bool]

started: dict[int, Started] = {}  # by thread, until the group's method has returned
works: dict[weakref.ref[Any], Started] = {}
last_polled: Started | None = None
has_callbacks = False  # Callbacks of a future run in the backend's threads, and may make calls.


def is_waiting(frame: FrameType | None) -> bool:
    """Whether a thread is in a wait of this file, or of torch_setup.py."""
    return any(
        each.f_code.co_name == "wait" and stacks.is_ours(each.f_code.co_filename)
        for each in stacks.walk(frame)
    )


def wrap_method(log: CallLog, original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        work = original(self, *arguments, **keywords)
        call = started.pop(get_ident(), None)
        if call and work is None:  # The call is ordered on the device's stream.
            log.write(COMMIT, call[1], call[0])
        elif call:
            works[weakref.ref(work, works.pop)] = call
        return work

    return method


def wrap_wait(log: CallLog, original: Callable[..., Any]) -> Callable[..., Any]:
    def wait(self: Any, *arguments: Any, **keywords: Any) -> Any:
        known = works.pop(weakref.ref(self), None)
        if not known:
            return original(self, *arguments, **keywords)
        call, flags, blocks = known
        if arguments or keywords:
            flags |= MAY_GIVE_UP
        if not blocks:
            log.write(COMMIT, flags, call)
            return original(self, *arguments, **keywords)
        log.write(WAIT, flags, call)
        try:
            return original(self, *arguments, **keywords)
        except BaseException:
            flags |= FAILED
            raise
        finally:
            log.write(END, flags, call)

    return wait


def wrap_get_future(log: CallLog, original: Callable[..., Any]) -> Callable[..., Any]:
    def get_future(self: Any) -> Any:
        global has_callbacks
        has_callbacks = True
        known = works.get(weakref.ref(self))
        if known:
            log.write(COMMIT, known[1], known[0])
        return original(self)

    return get_future


def wrap_is_completed(log: CallLog, original: Callable[..., Any]) -> Callable[..., Any]:
    """A program that polls depends on the call, but may decide to do without it."""

    def is_completed(self: Any) -> Any:
        global last_polled
        result = original(self)
        known = works.get(weakref.ref(self))
        if known and known is not last_polled and not result:
            last_polled = known
            log.write(COMMIT, known[1] | MAY_GIVE_UP, known[0])
        return result

    return is_completed


def install(log: CallLog) -> list[Callable[..., Any]]:
    """Returns the wrappers."""
    plan = [(ProcessGroup, name, wrap_method) for name in METHODS if name in vars(ProcessGroup)]
    wrappers = []
    for owner, name, wrap in [
        *plan,
        (Work, "wait", wrap_wait),
        (Work, "is_completed", wrap_is_completed),
        (Work, "get_future", wrap_get_future),
    ]:
        original = getattr(owner, name)
        wrapper = wrap(log, original)
        # For a subclass in Python, pybind11 would call the wrapper again and again, unless the
        # wrapper's code has the method's name.
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        wrapper.__name__, wrapper.__doc__ = name, original.__doc__
        setattr(owner, name, wrapper)
        wrappers.append(wrapper)
    return wrappers
