"""Keeps PyTorch's store for as long as the attempt lasts, as torchrun's agent does.

PyTorch serves the store in rank 0, so it would end with that rank. Here rank 0 forks a process to
serve it. The server is PyTorch's own, and so speaks whichever protocol this version has.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import socket
import sys
import time
import warnings
from datetime import timedelta
from typing import Any, NoReturn

import distrun_observer as observer

from .link import connect

has_server = False


def remove_openmp_file() -> None:
    """LLVM's OpenMP makes this file after each fork, and removes it only at a normal exit."""
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")


def serve(c10d: Any, host: str, port: int, ready: int, settings: dict[str, Any]) -> NoReturn:
    """Runs in the child. It holds none of the rank's files, and ends with the supervisor."""
    try:
        os.setsid()
        remove_openmp_file()
        if os.fork() == 0:  # The program must not find a child that it has not started.
            remove_openmp_file()
            null = os.open(os.devnull, os.O_RDWR)
            for standard in range(3):
                os.dup2(null, standard)
            for name in os.listdir("/proc/self/fd"):
                if int(name) > 2 and int(name) != ready:
                    os.closerange(int(name), int(name) + 1)
            supervisor = connect(observer.SOCKET)
            try:
                _store = c10d.TCPStore(host, port, None, True, wait_for_workers=False, **settings)
            except RuntimeError as error:
                # An earlier process of this attempt has started a server already.
                os.write(ready, b"1" if "already in use" in str(error) else b"")
            else:
                os.write(ready, b"1")
                supervisor.recv(1)
    finally:
        os._exit(0)


def start_server(c10d: Any, host: str, port: int, settings: dict[str, Any]) -> bool:
    reader, writer = os.pipe()
    # The program's signal handlers must never run in the child.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    observer.is_forking_store = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of a fork in a process with threads.
            child = os.fork()
        if child == 0:
            serve(c10d, host, port, writer, settings)
        os.waitpid(child, 0)
    except OSError:  # There may be no memory for a fork. Rank 0 then serves the store itself.
        pass
    finally:
        observer.is_forking_store = False
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(writer)
    with open(reader, "rb", buffering=0) as answer:
        return answer.read(1) == b"1"


def await_server(host: str, port: int, seconds: float) -> None:
    """PyTorch's client sleeps for half a second or more if it calls before the server listens."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), timeout=1).close()
            return
        except ConnectionRefusedError:
            time.sleep(pause)
            pause = min(pause * 1.2, 0.25)
        except OSError:  # PyTorch will say what is wrong.
            return


def watch() -> None:
    rendezvous = sys.modules.get("torch.distributed.rendezvous")
    original = getattr(rendezvous, "_create_c10d_store", None)
    c10d = sys.modules["torch._C._distributed_c10d"]
    if not original:
        return

    @functools.wraps(original)
    def create_store(
        hostname: str,
        port: int,
        rank: int,
        world_size: int,
        timeout: timedelta,
        *more: Any,
        **named: Any,
    ) -> Any:
        global has_server
        if str(port) != observer.MASTER_PORT or int(observer.WORLD_SIZE) < 2:
            return original(hostname, port, rank, world_size, timeout, *more, **named)
        if rank == 0 and not has_server:
            settings = {"use_libuv": more[0]} if more else named
            has_server = start_server(c10d, hostname, port, settings)
        if rank > 0:
            await_server(hostname, port, min(timeout.total_seconds() / 10, 10))
        if rank == 0 and not has_server:
            store = original(hostname, port, rank, world_size, timeout, *more, **named)
        else:
            store = c10d.TCPStore(hostname, port, world_size, False, timeout)
        # A later world must not find the keys of an earlier one.
        number = store.add(f"distrun/worlds/{world_size}/{rank}", 1)
        if (number, world_size) == (1, int(observer.WORLD_SIZE)):
            return store
        return c10d.PrefixStore(f"distrun/{world_size}/{number}", store)

    vars(rendezvous)["_create_c10d_store"] = create_store
