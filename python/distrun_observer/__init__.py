"""Tells distrun's supervisor what a Python rank does: its stacks, its end, and its collectives.

Every Python process of a rank runs this file and link.py, from source. So they are short, and
import only what is built into Python. The other files are imported when they are first needed.
"""

from __future__ import annotations

import _signal
import _thread
import atexit
import faulthandler
import os
import sys

from . import definitions
from .link import Link, connect

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType, TracebackType
    from typing import Any, NoReturn

# src/supervisor/python_setup.c writes these.
SOCKET, SLOT, RANK, WORLD_SIZE, CONTROL_PATH, LOG_OFFSET = os.environ["DISTRUN_OBSERVER"].split(",")
FOLDER = os.getcwd()
MASTER_PORT = os.environ.get("MASTER_PORT")
C10D = "torch.distributed.distributed_c10d"

link: Link
dump_descriptor: int
agent_thread = 0
main_thread = _thread.get_ident()
is_forked = False
is_forking_store = False  # The child is not to be observed.
is_ending = False  # An exception that ends this process has been reported.


def run_agent(own_link: Link) -> None:
    while message := own_link.receive():
        try:
            from . import queries

            queries.answer(*message)
        except Exception:  # The supervisor asks with a signal if no answer comes.
            pass


def open_link() -> None:
    global link, agent_thread
    link = Link(SOCKET)
    link.send("python_started", slot=SLOT, folder=FOLDER)
    # The agent inherits this mask, so that the program's signals go to the program's own threads.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        agent_thread = _thread.start_new_thread(run_agent, (link,))
    except RuntimeError:  # No more threads are allowed. Stacks then come by signal.
        pass
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def before_fork() -> None:
    """Since 3.12 Python warns of a fork in a process with threads. Ours alone is no reason to."""
    if sys.version_info >= (3, 12) and _thread._count() == 1:
        import warnings

        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)


def after_fork() -> None:
    global is_forked, main_thread
    is_forked, main_thread = True, _thread.get_ident()
    link.close()
    if is_forking_store:
        return
    try:
        dump = connect(SOCKET + "-dump")
        os.dup2(dump.fileno(), dump_descriptor, inheritable=False)
        dump.close()
        open_link()
    except OSError:  # The job has ended.
        pass


def report_unhandled() -> None:
    """Also finds an exception that went to a hook of the program, which does not call ours."""
    if hasattr(sys, "last_value") and not is_ending:
        from . import exceptions

        exceptions.report_if_unhandled(sys.last_value, sys.last_traceback)


def watch_exceptions() -> None:
    previous_hook, previous_exit = sys.excepthook, sys.exit

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            report_unhandled()
        finally:
            previous_hook(kind, error, traceback)

    def exit(status: Any = None, /) -> NoReturn:
        try:
            previous_exit(status)
        except SystemExit as error:
            if error.code is not None and error.code != 0:
                from . import exceptions

                exceptions.watch_exit(error, sys._getframe())
            raise

    exit.__module__, exit.__qualname__ = "sys", "exit"  # So that it can still be pickled.
    sys.excepthook, sys.exit = excepthook, exit
    atexit.register(report_unhandled)


class ImportWatcher:
    """Has one of our files `watch` a module, right after the program has imported that."""

    def __init__(self, watched: str, file: str) -> None:
        self.watched, self.file = watched, file

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.watched:
            return None
        from importlib import import_module
        from importlib.util import find_spec

        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = find_spec(name)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                import_module(self.file, __name__).watch(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


def watch_import(watched: str, file: str) -> None:
    if watched in sys.modules:  # This process has been a standby.
        from importlib import import_module

        import_module(file, __name__).watch(sys.modules[watched])
    else:
        sys.meta_path.insert(0, ImportWatcher(watched, file))


def start() -> None:
    global dump_descriptor
    dump_descriptor = connect(SOCKET + "-dump").detach()
    open_link()
    if not faulthandler.is_enabled():
        faulthandler.enable(dump_descriptor)
    # A dump of all threads from a signal handler can crash the process while they run.
    faulthandler.register(definitions.STACK_SIGNAL, dump_descriptor, all_threads=False)
    os.register_at_fork(before=before_fork, after_in_child=after_fork)
    watch_exceptions()
    watch_import("pdb", ".debugger")
    if LOG_OFFSET != "0":
        watch_import(C10D, ".torch_world")
