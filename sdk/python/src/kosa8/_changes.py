"""Compares, applies and syncs. The kosa8 command does the part that reads or writes this machine's files."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ._daemon import Daemon
from ._output import Download
from ._types import ApplyResult, Change, Comparison, FileChange, SyncResult, build


def compare(daemon: Daemon, route: str, request: Mapping[str, Any], patch: bool, max_bytes: int) -> Comparison:
    output = Download(max_bytes)
    with daemon.stream(route + "/compare", {**request, "patch": patch}, {b"O": output.add}) as stream:
        result = stream.result()
    files = [build(FileChange, file) for file in result["files"]]
    return build(Comparison, result, files=files, patch=output.finish() if patch else None)


def apply(daemon: Daemon, options: Mapping[str, bool | str | None], args: Sequence[str]) -> ApplyResult:
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    result = _run(daemon, "apply", "--report", *flags, "--", *args)
    return build(ApplyResult, result)


def sync(daemon: Daemon, exclude: Sequence[str], args: Sequence[str]) -> SyncResult:
    return build(SyncResult, _run(daemon, "sync", *(f"--exclude={pattern}" for pattern in exclude), "--", *args))


def _run(daemon: Daemon, *args: str) -> dict[str, Any]:
    result = daemon.endpoint.command(*args)
    for warning in result["warnings"]:
        warnings.warn(warning, RuntimeWarning, stacklevel=4)
    return {**result, "changes": [build(Change, change) for change in result["changes"]]}
