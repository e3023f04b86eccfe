"""Makes PyTorch end Gloo's threads without holding the GIL.

A thread of Gloo needs the GIL to free a tensor that Python has seen, and through our kernels Python
sees even DDP's buckets. PyTorch holds the GIL while a group's destructor joins those threads,
which can hang. The Python object of a backend releases the GIL in its destructor, so we keep that
object until the group itself has gone.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

backends: dict[weakref.ref[Any], Any] = {}  # by group


def keep_backends() -> None:
    torch = sys.modules["torch"]
    for group in torch.distributed.distributed_c10d._world.pg_map:
        with contextlib.suppress(RuntimeError):  # The group has no backend for the CPU.
            backends[weakref.ref(group)] = group._get_backend(torch.device("cpu"))


@atexit.register
def release_unused_backends() -> None:
    for group in [group for group in backends if group() is None]:
        del backends[group]


def wrap_destroy(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        with contextlib.suppress(AttributeError):  # This PyTorch has other internals.
            keep_backends()
        try:
            return original(*arguments, **keywords)
        finally:
            release_unused_backends()

    return wrapper
