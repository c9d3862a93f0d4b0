"""Sends a folder's contents as a tar archive."""

from __future__ import annotations

import os
import tarfile
from typing import IO, cast

from ._errors import Kosa8Error, host_error
from ._stream import INPUT_FRAME, Stream


def check_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        raise Kosa8Error("invalid_argument", f"cannot copy {folder!r}: it is not a folder")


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


def _without_special_files(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if entry.isdev() else entry


def send_folder(stream: Stream, folder: str) -> None:
    """Links inside the folder are not followed. Sockets, pipes and devices are left out."""
    sink = cast(IO[bytes], _Sink(stream))
    try:
        with tarfile.open(fileobj=sink, mode="w|", bufsize=INPUT_FRAME, format=tarfile.PAX_FORMAT) as archive:
            archive.add(os.path.realpath(folder), ".", filter=_without_special_files)
    except OSError as error:
        raise host_error(error) from error
    stream.send(b"Z")
