"""The frames of a streamed call: a kind, a length and a payload. The kinds are described in the API's manual."""

from __future__ import annotations

import contextlib
import io
import json
import selectors
import socket
import struct
import time
from collections.abc import Callable, Mapping
from typing import Any

from ._errors import Kosa8Error, parse_error

HEADER = struct.Struct(">cI")
INPUT_FRAME = 256 << 10
INPUT_WINDOW = 1 << 20
STOP_TIMEOUT = 30


class Stream:
    """Belongs to one thread, because a TLS socket cannot be shared. Handlers run on it, inside write and result."""

    def __init__(
        self,
        sock: socket.socket,
        reader: io.BufferedReader,
        handlers: Mapping[bytes, Callable[[bytes], object]],
        lost: Callable[[Exception | None], Kosa8Error],
    ) -> None:
        self._sock = sock
        self._reader = reader
        self._handlers = handlers
        self._lost = lost
        self._buffer = bytearray()
        self._credit = INPUT_WINDOW
        self._last: tuple[bytes, bytes] | None = None

    def send(self, kind: bytes, payload: bytes = b"") -> None:
        # If the daemon has hung up, reading tells why.
        with contextlib.suppress(OSError):
            self._sock.sendall(HEADER.pack(kind, len(payload)) + payload)

    def write(self, data: bytes) -> int:
        """Sends input, never more than the daemon will read at once, so that it can always be heard."""
        for start in range(0, len(data), INPUT_FRAME):
            part = data[start : start + INPUT_FRAME]
            while self._credit < len(part) and not self._ended():
                self._receive()
            if self._ended():
                break
            self._credit -= len(part)
            self.send(b"I", part)
        return len(data)

    def result(self) -> Any:
        while not self._ended():
            self._receive()
        assert self._last is not None
        return json.loads(self._last[1])

    def result_while_serving(self, bell: socket.socket, serve: Callable[[], None]) -> Any:
        """As result, but calls serve whenever bell is readable."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._sock, selectors.EVENT_READ, self._receive)
            selector.register(bell, selectors.EVENT_READ, serve)
            while not self._ended():
                for key, _ in selector.select():
                    key.data()
        return self.result()

    def stop(self) -> None:
        """Cancels the call unless it has ended, and waits until the daemon has cleaned up."""
        if self._last is not None:
            return
        self._handlers = {}
        deadline = time.monotonic() + STOP_TIMEOUT
        self._sock.settimeout(STOP_TIMEOUT)
        self.send(b"S")
        with contextlib.suppress(Kosa8Error):
            self._dispatch()
            while self._last is None and time.monotonic() < deadline:
                self._receive()

    def _ended(self) -> bool:
        if self._last is not None and self._last[0] == b"X":
            raise parse_error(self._last[1], "the daemon's error is unreadable")
        return self._last is not None

    def _receive(self) -> None:
        try:
            # More than a TLS record or the reader's buffer holds, so that nothing stays where select cannot see it.
            data = self._reader.read1(INPUT_FRAME)
        except OSError as error:
            raise self._lost(error) from error
        if not data:
            raise self._lost(None)
        self._buffer += data
        self._dispatch()

    def _dispatch(self) -> None:
        while self._last is None and len(self._buffer) >= HEADER.size:
            kind, length = HEADER.unpack_from(self._buffer)
            end = HEADER.size + length
            if len(self._buffer) < end:
                return
            payload = bytes(self._buffer[HEADER.size : end])
            del self._buffer[:end]
            if kind in (b"R", b"X"):
                self._last = (kind, payload)
            elif kind == b"A":
                self._credit += int.from_bytes(payload, "big")
            elif kind in self._handlers:
                self._handlers[kind](payload)
