"""Carries out the faults of --inject, which lua/distrun/process/fault_injection.lua has written."""

from __future__ import annotations

import faulthandler
import itertools
import os
import signal
import sys
import threading
import time

import distrun_observer as observer

# Each is the number of a call or 0 for every call, an action, and the seconds of a delay.
PLANNED = [each.split(",") for each in os.environ.get("DISTRUN_FAULTS", "").split()]

numbers = itertools.count(1)


def carry_out(action: str, seconds: float, number: int) -> None:
    if action == "kill":
        os.write(observer.dump_descriptor, b"Fatal Python error: injected\n")
        faulthandler.dump_traceback(observer.dump_descriptor, all_threads=False)
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "exit":
        sys.stdout.flush()
        os._exit(0)
    elif action == "error":
        raise RuntimeError(f"injected error at call {number}")
    elif action == "hang":
        threading.Event().wait()
    else:
        time.sleep(seconds)


def before_call() -> None:
    number = next(numbers)
    for call, action, seconds in PLANNED:
        if int(call) in (0, number):
            carry_out(action, float(seconds), number)
