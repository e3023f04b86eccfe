"""The Python side of --standby; src/base/standby.h has the other.

A rank lists the modules of PyTorch that it imports. Its standby has the same command, but imports
those modules first and waits. Once it is given the next attempt's streams and variables, Python
goes on to run the program.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any

VARIABLE = "DISTRUN_STANDBY"
POLL_SECONDS = 0.5
# Slurm may send its warning to every process of a job.
WARNING_SIGNALS = ("SIGUSR1", "SIGUSR2")


class ImportRecorder:
    """Writes a line for each module. That of `torch` also has what the program has set up."""

    def __init__(self, path: str) -> None:
        self.path, self.pid, self.variables = path, os.getpid(), dict(os.environ)
        self.write("\n")

    def write(self, text: str) -> None:
        try:
            with open(self.path, "a", encoding="utf-8") as file:
                file.write(text)
        except OSError:  # The standby then loads less.
            pass

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name.partition(".")[0] != "torch" or os.getpid() != self.pid:
            return
        setup = ""
        if name == "torch":
            names = {key for key, _ in os.environ.items() ^ self.variables.items()}
            setup = ascii(({key: os.environ.get(key) for key in names}, list(map(str, sys.path))))
        self.write(f"{name} {setup}\n")


def load(name: str, variables: dict[str, str | None], path: list[str]) -> None:
    """The variables and the path hold only for the import, since the program sets them again."""
    own_path, own_variables = sys.path[:], {key: os.environ.get(key) for key in variables}
    sys.path[:] = path
    for key, text in variables.items():
        set_variable(key, text)
    try:
        __import__(name)
    except ImportError:  # The rank may have looked for a module that does not exist.
        if name == "torch":
            raise
    sys.path[:] = own_path + [entry for entry in sys.path if entry not in path + own_path]
    for key, text in own_variables.items():
        set_variable(key, text)


def set_variable(name: str, text: str | None) -> None:
    if text is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = text


def load_until_called(path: str, starter: socket) -> None:
    from ast import literal_eval
    from select import select

    setup: tuple[dict[str, str | None], list[str]]
    with open(path, encoding="utf-8") as file:
        line, setup = "", ({}, sys.path[:])
        while True:
            line += file.readline()
            if select([starter], [], [], 0 if line.endswith("\n") else POLL_SECONDS)[0]:
                return
            if line.endswith("\n"):
                name, _, text = line[:-1].partition(" ")
                setup = literal_eval(text) if text else setup
                if name:
                    load(name, *setup)
                line = ""


def receive_attempt(starter: socket) -> tuple[list[int], list[str]]:
    """Gives the rank's descriptors, and the changes to its variables."""
    from _socket import CMSG_SPACE

    descriptors: list[int] = []
    text = b""
    while True:
        try:
            data, passed, _, _ = starter.recvmsg(65536, CMSG_SPACE(4))
        except ConnectionResetError:  # The starter has closed its end without reading our byte.
            data = b""
        if not data:
            return descriptors, os.fsdecode(text[len(descriptors) :]).split("\0")[:-1]
        descriptors += [int.from_bytes(each[2], sys.byteorder) for each in passed]
        text += data


def take_descriptors(descriptors: list[int]) -> None:
    for standard in range(3):
        os.dup2(descriptors[standard], standard)
        os.close(descriptors[standard])
    output: Any = sys.stdout
    if os.isatty(1) and not output.write_through:
        output.reconfigure(line_buffering=True)
    if len(descriptors) > 3:
        os.environ["PMI_FD"] = str(descriptors[3])


def stand_by(path: str, descriptor: int) -> None:
    import _signal
    from _socket import socket

    starter = socket(fileno=descriptor)
    os.set_inheritable(descriptor, False)
    warnings = [getattr(_signal, name) for name in WARNING_SIGNALS]
    handlers = [_signal.signal(number, _signal.SIG_IGN) for number in warnings]
    position = sys.path.index(os.environ["PYTHONPATH"].partition(":")[0])
    del sys.path[position]  # That is our archive, which ends with the running attempt.
    starter.send(b"1")
    load_until_called(path, starter)
    descriptors, changes = receive_attempt(starter)
    starter.close()
    for change in changes:
        name, equals, text = change.partition("=")
        set_variable(name, text if equals else None)
    take_descriptors(descriptors)
    sys.path.insert(position, os.environ["PYTHONPATH"].partition(":")[0])
    for number, handler in zip(warnings, handlers):
        _signal.signal(number, handler)


def start() -> None:
    starter, imports, descriptor = map(int, os.environ[VARIABLE].split(","))
    path = f"/proc/{starter}/fd/{imports}"
    if os.getppid() == starter:  # Otherwise a wrapper has started this process.
        if descriptor >= 0:
            try:
                stand_by(path, descriptor)
            except BaseException:  # Python would print the error, and then run the program.
                os._exit(1)
        sys.meta_path.insert(0, ImportRecorder(path))
    os.environ.pop(VARIABLE, None)
