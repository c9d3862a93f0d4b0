"""Sends a folder's contents as a tar archive."""

from __future__ import annotations

import json
import os
import re
import tarfile
import tempfile
import warnings
from collections.abc import Sequence
from typing import IO, cast

from ._endpoint import Endpoint
from ._errors import Kosa8Error, host_error, parse_error
from ._stream import INPUT_FRAME, Stream


def check_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        raise Kosa8Error("invalid_argument", f"cannot copy {folder!r}: it is not a folder")


def origin(folder: str) -> str:
    return os.path.realpath(folder).encode(errors="replace").decode()


def send_folder(endpoint: Endpoint, stream: Stream, folder: str, exclude: Sequence[str]) -> None:
    """Has the kosa8 command pack it, which asks git. A folder with nothing to exclude can do without."""
    with tempfile.TemporaryFile() as said:
        try:
            packer = endpoint.start(["pack", *(f"--exclude={pattern}" for pattern in exclude), "--", folder], said)
        except Kosa8Error:
            if exclude or os.path.lexists(os.path.join(folder, ".kosa8ignore")):
                raise
            return _send_plainly(stream, folder)
        with packer, cast(IO[bytes], packer.stdout) as archive:
            while data := archive.read(INPUT_FRAME):
                stream.write(data)
        said.seek(0)
        lines = said.read().splitlines() or [b""]
    if packer.returncode != 0:
        raise parse_error(lines[-1], f"kosa8 pack failed: {b' '.join(lines).decode(errors='replace')[-2000:]}")
    for line in filter(None, lines):
        warnings.warn(json.loads(line)["warning"], RuntimeWarning, stacklevel=5)
    stream.send(b"Z")


class _Sink:
    """Goes dead on the first failure, since tarfile writes again as it closes."""

    def __init__(self, stream: Stream) -> None:
        self._stream: Stream | None = stream

    def write(self, data: bytes) -> int:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.write(data)
        self._stream = stream
        return len(data)


def _harmless(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    holds_logins = re.search(r"/\.git/(.*/)?(config|config\.worktree|logs)$", entry.name)
    return None if entry.isdev() or holds_logins else entry


def _send_plainly(stream: Stream, folder: str) -> None:
    """Links inside the folder are not followed. Sockets, pipes, devices, and git's settings and logs are left out."""
    sink = cast(IO[bytes], _Sink(stream))
    try:
        with tarfile.open(fileobj=sink, mode="w|", bufsize=INPUT_FRAME, format=tarfile.PAX_FORMAT) as archive:
            archive.add(os.path.realpath(folder), ".", filter=_harmless)
    except OSError as error:
        raise host_error(error) from error
    stream.send(b"Z")
