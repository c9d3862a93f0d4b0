"""Plain results."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")


def build(kind: type[T], data: Mapping[str, Any], **overrides: Any) -> T:
    """Makes a dataclass from the daemon's JSON, without the fields that a newer daemon has added."""
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type, unused-ignore]
    return kind(**{key: value for key, value in {**data, **overrides}.items() if key in known})


class Named:
    """A handle, which in plain data is its name."""

    name: str


class Plain:
    def to_dict(self) -> dict[str, Any]:
        """Returns data that json.dumps takes. A sandbox becomes its name, and any other object its repr."""
        return {name: _plain(value) for name, value in vars(self).items()}


def _plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    if value is None or isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Named):
        return value.name
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if id(value) in within:
        return "..."
    within = (*within, id(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item, within) for key, item in value.items()}
    return [_plain(item, within) for item in value] if isinstance(value, (list, tuple)) else repr(value)


@dataclass(frozen=True)
class Port(Plain):
    """Leads from a TCP port on the loopback address of the daemon's host to one in the guest."""

    host: int
    guest: int


@dataclass(frozen=True)
class SandboxInfo(Plain):
    name: str
    state: Literal["running", "paused", "stopped", "failed"]
    parent: str
    """The name of the sandbox that it was forked from, while that exists."""
    image: str
    cpus: int
    memory_bytes: int
    disk_bytes: int
    ports: list[Port]
    created: str
    """In RFC 3339 form, as all times are."""
    reason: str = ""
    """Why it failed."""
    label: str = ""
    """Of the candidate that it was forked for."""


@dataclass(frozen=True)
class ExecResult(Plain):
    exit_code: int
    """The command's status, or as in a shell 124 (timed out), 126 or 127 (not started), or 128 plus a signal."""
    stdout: str
    stderr: str
    truncated: bool
    """Whether stdout or stderr is only the last 8 MiB of its stream."""
    timed_out: bool
    duration_ms: float
    warning: str | None = None
    """That the main container ended or was restarted, or that memory or the host's disk ran out."""
    refused: str | None = None
    """The traffic that the sandbox's egress rules stopped meanwhile."""
    job: str | None = None
    """The id of a detached command's job."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0


@dataclass(frozen=True)
class Change(Plain):
    path: str
    change: Literal["added", "modified", "deleted"]
    ignored: bool = False
    """Whether git ignores it. Only an Outcome says."""


@dataclass(frozen=True)
class FileChange(Plain):
    path: str
    change: Literal["added", "modified", "deleted"]
    lines_added: int
    lines_removed: int
    binary: bool
    """Or over 8 MiB. Its lines are not counted."""


@dataclass(frozen=True)
class Comparison(Plain):
    files: list[FileChange]
    lines_added: int
    lines_removed: int
    digest: str
    """Of exactly these changes, for apply's expect."""
    patch: bytes | None
    """From the same reading, if it was asked for."""


@dataclass(frozen=True)
class ApplyResult(Plain):
    changes: list[Change]
    merged: list[str]
    """The changed files that join both sides."""
    clashed: list[str]
    """The merged files that hold conflict markers."""
    warnings: list[str]
    commit: str | None = None
    """The new branch's newest."""
    commits: int = 0
    """How many of the branch's commits are new to the repository."""


@dataclass(frozen=True)
class SyncResult(Plain):
    changes: list[Change]
    warnings: list[str]
    commit: str | None = None
    """The host's commit, if the sandbox's HEAD moved to it."""


@dataclass(frozen=True)
class Checkpoint(Plain):
    id: str
    label: str
    created: str
    durable: bool
    """Whether it is on disk yet, and so survives a crash."""
    automatic: bool = False
    """Whether a promotion took it. Those are counted apart, and never displace yours."""
    displaced: str | None = None
    """The id of the older checkpoint that made way for this new one."""


@dataclass(frozen=True)
class Snapshot(Plain):
    name: str
    image: str
    created: str
    size_bytes: int


@dataclass(frozen=True)
class JobBranch(Plain):
    index: int
    name: str
    label: str
    state: Literal["waiting", "running", "scoring", "finished"]
    last_line: str
    verdict: str | None = None
    """Once it has finished: ok, failed, timeout, stopped, canceled or lost."""


@dataclass(frozen=True)
class JobInfo(Plain):
    id: str
    kind: Literal["explore", "command"]
    sandbox: str
    state: Literal["running", "done", "canceled", "lost"]
    created: str
    branches: list[JobBranch]
    finished: str | None = None
    error: str | None = None
    """What was lost."""
