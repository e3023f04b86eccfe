"""Stacks as text, in the format of faulthandler, and which frames are the user's own."""

from __future__ import annotations

import os
import sys

import distrun_observer as observer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

FRAME_LIMIT = 200
OWN_FOLDER = os.path.dirname(__file__)
# lua/distrun/report/python_stack.lua tells libraries from the user's code in the same way.
LIBRARY_MARKS = ("/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3")


def is_ours(file: str) -> bool:
    return file.startswith(OWN_FOLDER)


def is_users(file: str) -> bool:
    is_generated = file.startswith("<") and file != "<string>" or "/torchinductor_" in file
    return not (is_generated or is_ours(file) or any(mark in file for mark in LIBRARY_MARKS))


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """Goes from a frame outwards."""
    while frame:
        yield frame
        frame = frame.f_back


def format_lines(frames: list[tuple[FrameType, int]]) -> str:
    """Takes frames and their lines, with the most recent call first."""
    return "".join(
        f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
        for frame, line in frames[:FRAME_LIMIT]
        if not is_ours(frame.f_code.co_filename)
    )


def format_stack(frame: FrameType | None) -> str:
    return format_lines([(each, each.f_lineno) for each in walk(frame)])


def exception_of_main_thread() -> BaseException | None:
    """The exception that the main thread is handling, as in a `finally`. It needs Python 3.10."""
    by_thread: dict[int, Any] = getattr(sys, "_current_exceptions", dict)()
    current = by_thread.get(observer.main_thread)
    return current[1] if isinstance(current, tuple) else current
