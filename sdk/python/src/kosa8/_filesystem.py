"""A sandbox's files."""

from __future__ import annotations

from . import _encode
from ._daemon import Daemon
from ._output import DEFAULT_MAX_BYTES, download


class Filesystem:
    """The files of a sandbox's main container. A relative path is under /workspace."""

    def __init__(self, daemon: Daemon, route: str) -> None:
        self._daemon = daemon
        self._route = route

    def write(self, path: str, data: str | bytes, *, mode: int | None = None) -> None:
        """Replaces a file in one step, and creates its parent folders. The mode is the old one, or else 0o644."""
        contents = _encode.contents(data)
        with self._daemon.stream(self._route + "/write", {"path": path, "mode": mode}) as stream:
            stream.write(contents)
            stream.send(b"Z")
            stream.result()

    def read(self, path: str, *, max_bytes: int = DEFAULT_MAX_BYTES) -> str:
        """Reads a file as UTF-8 text. Invalid bytes become U+FFFD."""
        return self.read_bytes(path, max_bytes=max_bytes).decode(errors="replace")

    def read_bytes(self, path: str, *, max_bytes: int = DEFAULT_MAX_BYTES) -> bytes:
        """Reads a file. One that is longer than max_bytes fails with resource_exhausted."""
        return download(self._daemon, self._route + "/read", {"path": path}, max_bytes)
