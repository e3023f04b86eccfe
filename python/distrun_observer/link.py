"""Messages to and from the supervisor, in the format of src/base/frame.h."""

from __future__ import annotations

import _socket
import _thread
from _struct import pack, unpack, unpack_from

from .definitions import FRAME_VERSION, MESSAGES

NAMES = {number: name for name, (number, _) in MESSAGES.items()}


def connect(name: str) -> _socket.socket:
    socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        socket.settimeout(None)
        socket.connect("\0" + name)
    except OSError:
        socket.close()
        raise
    return socket


def encode(value: bytes | str | int) -> bytes:
    if not isinstance(value, bytes):
        value = (value if isinstance(value, str) else "%d" % value).encode(
            errors="backslashreplace"
        )
    return pack("<I", len(value)) + value + b"\0"


class Link:
    def __init__(self, name: str) -> None:
        self.socket = connect(name)
        self.lock = _thread.RLock()
        self.is_open = True

    def send(self, name: str, **fields: bytes | str | int) -> None:
        number, names = MESSAGES[name]
        body = b"".join([encode(fields[each]) for each in names])
        frame = pack("<IHH", len(body), FRAME_VERSION, number) + body
        try:
            if self.is_open:
                with self.lock:
                    self.socket.sendall(frame, _socket.MSG_NOSIGNAL)
        except OSError:
            self.is_open = False

    def receive(self) -> tuple[str, int, bytes] | None:
        """Gives a message's name, its number and any text after that; None once it has closed."""
        try:
            header = self.socket.recv(8, _socket.MSG_WAITALL)
            if len(header) == 8:
                length, _, number = unpack("<IHH", header)
                body = self.socket.recv(length, _socket.MSG_WAITALL)
                end = 4 + unpack_from("<I", body)[0]
                return NAMES[number], int(body[4:end]), body[end + 5 : -1]
        except OSError:
            pass
        self.is_open = False
        return None

    def close(self) -> None:
        self.is_open = False
        try:
            self.socket.close()
        except OSError:  # The program has closed all descriptors.
            pass

    __del__ = close
