"""Lets pdb work on any rank. Ranks take turns at the job's standard input."""

from __future__ import annotations

import functools
import io
import os
import sys
from _queue import SimpleQueue

import distrun_observer as observer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

replies: SimpleQueue[bytes] = SimpleQueue()  # The agent's thread puts them in.
is_at_prompt = False


def ask(question: str) -> bytes:
    observer.link.send(question, rank=observer.RANK)
    return replies.get() if observer.link.is_open else b""


class RelayedInput(io.TextIOBase):
    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return ask("debugger_reads").decode(errors="replace")


def has_input() -> bool:
    try:
        return not os.path.samestat(os.fstat(0), os.stat(os.devnull))
    except OSError:
        return False


def watch(pdb: ModuleType) -> None:
    original = getattr(getattr(pdb, "Pdb", None), "interaction", None)
    if not original or not observer.agent_thread:  # A program may have a pdb.py of its own.
        return

    @functools.wraps(original)
    def interaction(debugger: Any, *arguments: Any, **keywords: Any) -> Any:
        global is_at_prompt
        if is_at_prompt:  # The command `debug` starts a debugger within the debugger.
            return original(debugger, *arguments, **keywords)
        own_input, is_at_prompt = sys.stdin, True
        try:
            ask("debugger_entered")
            if not has_input():
                sys.stdin = RelayedInput()
            return original(debugger, *arguments, **keywords)
        finally:
            sys.stdin, is_at_prompt = own_input, False
            observer.link.send("debugger_left", rank=observer.RANK)

    pdb.Pdb.interaction = interaction
