"""Reports the exception that ends this process, and never one that the program has handled."""

from __future__ import annotations

import _thread
import sys

import distrun_observer as observer

from . import stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType, TracebackType

TEXT_LIMIT = 4000
# What Gloo, NCCL and the store say when another rank has gone, or is late.
LOST_PEER = (
    "closed by peer",
    "reset by peer",
    "broken pipe",
    "socket closed",
    "ncclremoteerror",
    "remote process exited",
    "connection was likely closed",
)
TIMED_OUT = ("timed out", "timeout", "failed to pass monitoredbarrier")


def type_of(error: BaseException) -> str:
    kind = type(error)
    is_plain = kind.__module__ in ("builtins", "__main__")
    return kind.__qualname__ if is_plain else f"{kind.__module__}.{kind.__qualname__}"


def text_of(error: BaseException) -> str:
    try:
        return str(error)[:TEXT_LIMIT]
    except Exception:
        return "(an error that cannot be shown)"


def note_of(error: BaseException | None) -> str:
    """A line for a stack that is handling an exception."""
    if error is None:
        return ""
    first_line = text_of(error).strip().partition("\n")[0]
    return f"Note: while handling {type_of(error)}: {first_line}\n"


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_from_backend(error: BaseException, phrases: tuple[str, ...]) -> bool:
    """The program's own connections fail with the same words, but with other types."""
    text = text_of(error).lower()
    names_backend = "gloo" in text or "nccl" in text or "monitoredbarrier" in text
    is_backends = isinstance(error, RuntimeError) and (
        names_backend or type(error).__name__.startswith("Dist")
    )
    return is_backends and any(phrase in text for phrase in phrases)


def describe(error: BaseException, stack: str) -> dict[str, str | int]:
    """The fields of an exception message.

    A rank is a victim only if its first exception says so. A collective in a `finally` may lose
    a peer after the rank's own error.
    """
    *later, first = chain_of(error)
    return {
        "rank": observer.RANK,
        "exception_type": type_of(error),
        "text": text_of(error),
        "python_stack": stack + (note_of(first) if later else ""),
        "has_lost_peer": is_from_backend(first, LOST_PEER),
        "is_timeout": is_from_backend(first, TIMED_OUT),
    }


def report(fields: dict[str, str | int]) -> None:
    observer.is_ending = True
    observer.link.send("exception", **fields)


def report_if_unhandled(error: BaseException | None, traceback: TracebackType | None) -> None:
    """Debuggers, consoles and pytest also set sys.last_value, for what they have caught."""
    if error is None or hasattr(sys, "ps1") or (traceback and traceback.tb_frame.f_back):
        return
    frames = []
    while traceback:
        frames.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    if not frames or frames[0][0].f_code.co_name in ("<module>", "_run_module_as_main"):
        report(describe(error, stacks.format_lines(frames[::-1])))


class ExitWatch:
    """Python calls no hook for a SystemExit, so this object is freed along with it.

    If no Python code is running at that moment, then nothing has caught the exception.
    """

    def __init__(self, fields: dict[str, str | int]) -> None:
        self.fields = fields

    def __del__(self) -> None:
        if sys is None or sys.is_finalizing() or sys._getframe().f_back:
            return
        if _thread.get_ident() == observer.main_thread:
            report(self.fields)


def watch_exit(error: SystemExit, frame: FrameType) -> None:
    vars(error)["_distrun_watch"] = ExitWatch(describe(error, stacks.format_stack(frame)))
