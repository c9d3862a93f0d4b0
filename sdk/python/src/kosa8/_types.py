"""Plain results."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")


def build(kind: type[T], data: Mapping[str, Any], **overrides: Any) -> T:
    """Makes a dataclass from the daemon's JSON, without the fields that a newer daemon has added."""
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type, unused-ignore]
    return kind(**{key: value for key, value in {**data, **overrides}.items() if key in known})


@dataclass(frozen=True)
class Port:
    """Leads from a TCP port on the loopback address of the daemon's host to one in the guest."""

    host: int
    guest: int


@dataclass(frozen=True)
class SandboxInfo:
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


@dataclass(frozen=True)
class ExecResult:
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

    @property
    def ok(self) -> bool:
        return self.exit_code == 0


@dataclass(frozen=True)
class Change:
    path: str
    change: Literal["added", "modified", "deleted"]
    ignored: bool = False
    """Whether git ignores it. Only an Outcome says."""


@dataclass(frozen=True)
class FileChange:
    path: str
    change: Literal["added", "modified", "deleted"]
    lines_added: int
    lines_removed: int
    binary: bool
    """Or over 8 MiB. Its lines are not counted."""


@dataclass(frozen=True)
class Comparison:
    files: list[FileChange]
    lines_added: int
    lines_removed: int
    digest: str
    """Of exactly these changes, for apply's expect."""
    patch: bytes | None
    """From the same reading, if it was asked for."""


@dataclass(frozen=True)
class ApplyResult:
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
class SyncResult:
    changes: list[Change]
    warnings: list[str]
    commit: str | None = None
    """The host's commit, if the sandbox's HEAD moved to it."""


@dataclass(frozen=True)
class Checkpoint:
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
class Snapshot:
    name: str
    image: str
    created: str
    size_bytes: int
