"""Writes this rank's call log, which src/control/call_log.h describes."""

from __future__ import annotations

import itertools
import mmap
import os
import socket
import struct
import sys
import time
from threading import Lock, get_ident
from types import FrameType
from typing import Any, NamedTuple, Tuple

import distrun_observer as observer

from . import definitions, stacks
from .definitions import RECORD_COUNT, RECORDS_OFFSET

RECORD = struct.Struct(definitions.RECORD_FORMAT)
RECORD_BYTES = RECORD.size
ON_ACCELERATOR = 2  # The bits of `struct call` that follow `op`.
UNEVEN = 1

# A call is the part of a record that each of its events repeats: the stream's id, the location's
# id, the number in the stream, and then the fields of `struct call`.
Call = Tuple[Any, ...]


class Stream(NamedTuple):
    id: int
    numbers: itertools.count[int]


def runs_of(members: list[int]) -> list[int]:
    """Writes ranks as triples of a first rank, a step and a count, to keep large groups short."""
    runs: list[int] = []
    for rank in members:
        if runs and runs[-1] == 1:
            runs[-2:] = rank - runs[-3], 2
        elif runs and rank == runs[-3] + runs[-2] * runs[-1]:
            runs[-1] += 1
        else:
            runs += rank, 0, 1
    return runs


class CallLog:
    def __init__(self) -> None:
        """Raises OSError if another process of the rank is writing the log."""
        self.claim = socket.socket(socket.AF_UNIX)
        try:
            self.claim.bind(f"\0{observer.SOCKET}-log-{observer.SLOT}")
            with open(observer.CONTROL_PATH, "r+b") as file:
                offset = int(observer.LOG_OFFSET)
                self.memory = mmap.mmap(file.fileno(), definitions.LOG_BYTES, offset=offset)
        except OSError:
            self.claim.close()
            raise
        self.words = memoryview(self.memory).cast("Q")
        self.indices = itertools.count(self.find_free_index())
        self.last_free_index = 0
        self.lock = Lock()
        self.streams: dict[str, Stream] = {}
        self.locations: dict[tuple[str, int], int] = {}
        self.is_users: dict[str, bool] = {}
        os.register_at_fork(after_in_child=self.claim.close)

    def __del__(self) -> None:
        self.claim.close()

    def find_free_index(self) -> int:
        """An earlier process of the rank may have written records that have not been read yet."""
        index = self.words[definitions.WORD_OF_read] + 1
        while RECORD.unpack_from(self.memory, self.offset_of(index))[-1] == index:
            index += 1
        return index

    def offset_of(self, index: int) -> int:
        return RECORDS_OFFSET + index % RECORD_COUNT * RECORD_BYTES

    def increment(self, word: int) -> int:
        with self.lock:
            self.words[word] += 1
            return self.words[word]

    def stream(
        self, identity: str, group: str, members: list[int], member: int, flags: int
    ) -> Stream:
        if identity not in self.streams:
            stream = Stream(self.increment(definitions.WORD_OF_last_id), itertools.count(1))
            runs = runs_of(members)
            observer.link.send(
                "log_stream",
                id=stream.id,
                identity=identity,
                member=member,
                group=group,
                member_runs=struct.pack(f"{len(runs)}i", *runs),
                flags=flags,
            )
            self.streams.setdefault(identity, stream)
        return self.streams[identity]

    def find_users_frame(self, frame: FrameType | None) -> FrameType | None:
        while frame:
            file = frame.f_code.co_filename
            is_users = self.is_users.get(file)
            if is_users is None:
                is_users = self.is_users[file] = stacks.is_users(file)
            if is_users:
                return frame
            frame = frame.f_back
        return None

    def find_fallback_frame(self) -> FrameType | None:
        """For autograd's threads, which run no code of the user, and for an installed program."""
        main: FrameType | None = sys._getframe(1)
        # A frame that held itself would keep its callers' variables until the next collection.
        if get_ident() != observer.main_thread:
            main = sys._current_frames().get(observer.main_thread)
        outside_torch = (
            frame
            for frame in stacks.walk(main)
            if "/torch/" not in frame.f_code.co_filename
            and not stacks.is_ours(frame.f_code.co_filename)
        )
        return self.find_users_frame(main) or next(outside_torch, None)

    def locate(self, caller: FrameType | None) -> int:
        """The id of the line of the user's code that a frame was called from."""
        frame = self.find_users_frame(caller) or self.find_fallback_frame()
        place = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        location = self.locations.get(place)
        if location is None:
            location = self.increment(definitions.WORD_OF_last_id)
            file, line = place
            if file.startswith(observer.FOLDER + "/"):
                file = file[len(observer.FOLDER) + 1 :]
            observer.link.send("log_location", id=location, text=file and f"{file}:{line}"[-250:])
            self.locations[place] = location
        return location

    def wait_for_room(self, index: int) -> None:
        while observer.link.is_open:
            self.last_free_index = self.words[definitions.WORD_OF_read] + RECORD_COUNT
            if index <= self.last_free_index:
                return
            time.sleep(0.001)

    def write(self, event: int, flags: int, call: Call) -> None:
        if observer.is_forked:
            return
        index = next(self.indices)
        if index > self.last_free_index:
            self.wait_for_room(index)
        offset = RECORDS_OFFSET + index % RECORD_COUNT * RECORD_BYTES
        thread = get_ident() >> 12 & 0xFFFFFFFF  # It is the address of the thread's stack.
        RECORD.pack_into(self.memory, offset, now(), event, flags, thread, *call, index)


# A program's tests may replace the functions of `time` later.
now = time.monotonic_ns
