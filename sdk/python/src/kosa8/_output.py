"""Collects what a guest sends, within limits."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Mapping
from typing import Any

from ._daemon import Daemon
from ._errors import Kosa8Error

KEPT_OUTPUT = 8 << 20
DEFAULT_MAX_BYTES = 256 << 20


class Output:
    """Keeps the end of a command's stream, and passes all of it on as text."""

    def __init__(self, listener: Callable[[str], object] | None) -> None:
        self._listener = listener
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = bytearray()
        self.truncated = False

    def add(self, data: bytes) -> None:
        self._tail += data
        if len(self._tail) > KEPT_OUTPUT:
            del self._tail[:-KEPT_OUTPUT]
            self.truncated = True
        self._tell(data, final=False)

    def finish(self) -> str:
        self._tell(b"", final=True)
        text = self._tail.decode(errors="replace")
        return text.lstrip("\ufffd") if self.truncated else text

    def _tell(self, data: bytes, final: bool) -> None:
        if self._listener is not None and (text := self._decoder.decode(data, final)):
            self._listener(text)


class Download:
    """Keeps all of a stream, up to a limit."""

    def __init__(self, max_bytes: int) -> None:
        self._data = bytearray()
        self._max_bytes = max_bytes

    def add(self, part: bytes) -> None:
        self._data += part
        if len(self._data) > self._max_bytes:
            message = f"there are more than {self._max_bytes} bytes to read; raise max_bytes"
            raise Kosa8Error("resource_exhausted", message)

    def finish(self) -> bytes:
        return bytes(self._data)


def download(daemon: Daemon, path: str, body: Mapping[str, Any], max_bytes: int) -> bytes:
    output = Download(max_bytes)
    with daemon.stream(path, body, {b"O": output.add}) as stream:
        stream.result()
    return output.finish()
