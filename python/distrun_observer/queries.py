"""Answers the supervisor's queries. This runs in the agent's thread, which holds the GIL."""

from __future__ import annotations

import sys

import distrun_observer as observer

from . import exceptions, stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# Threads that run in these files make no collective call, unless they run code of the user.
HARMLESS_FILES = (
    "/multiprocessing/queues.py",
    "/multiprocessing/resource_sharer.py",
    "/torch/utils/data/_utils/pin_memory.py",
    "/tqdm/_monitor.py",
    "/event_file_writer.py",
)


def other_threads() -> list[FrameType]:
    ours = (observer.main_thread, observer.agent_thread)
    return [frame for thread, frame in sys._current_frames().items() if thread not in ours]


def format_all_stacks() -> str:
    text = stacks.format_stack(sys._current_frames().get(observer.main_thread))
    text += exceptions.note_of(stacks.exception_of_main_thread())
    tap = sys.modules.get("distrun_observer.torch_world")
    try:
        text += tap.describe_device_progress() if tap else ""
    except Exception as error:
        text += f"Note: NCCL's flight recorder could not be read ({type(error).__name__})\n"
    for frame in other_threads():
        text += "Thread\n" + stacks.format_stack(frame)
    return text


def may_call(frame: FrameType) -> bool:
    files = [each.f_code.co_filename for each in stacks.walk(frame)]
    is_idle_worker = files[0].endswith("/concurrent/futures/thread.py")
    is_harmless = is_idle_worker or any(file.endswith(HARMLESS_FILES) for file in files)
    return not is_harmless or any(map(stacks.is_users, files))


def others_may_call() -> bool:
    """Whether anything but the main thread could make a call. When in doubt, the answer is yes."""
    from . import torch_waits

    rpc = sys.modules.get("torch.distributed.rpc")
    return (
        not torch_waits.is_waiting(sys._current_frames().get(observer.main_thread))
        or torch_waits.has_callbacks
        or getattr(rpc, "_is_current_rpc_agent_set", bool)()
        or any(map(may_call, other_threads()))
    )


def answer(query: str, number: int, text: bytes) -> None:
    if query == "debugger_reply":
        sys.modules["distrun_observer.debugger"].replies.put(text)
    elif query == "query_stack":
        observer.report_unhandled()
        observer.link.send("stack", request_id=number, text=format_all_stacks())
    else:
        observer.link.send("threads", wait_index=number, others_may_call=others_may_call())
