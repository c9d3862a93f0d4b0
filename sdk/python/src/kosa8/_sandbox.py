"""Sandboxes and snapshots, and the candidates and outcomes of an explore, which hold sandboxes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _changes, _encode, _pack, _table
from ._daemon import Daemon
from ._errors import Kosa8Error
from ._explore import Exploration
from ._filesystem import Filesystem
from ._output import DEFAULT_MAX_BYTES, Output, download
from ._types import (
    ApplyResult,
    Change,
    Checkpoint,
    Comparison,
    ExecResult,
    Port,
    SandboxInfo,
    Snapshot,
    SyncResult,
    build,
)


class Sandbox:
    """A Linux microVM. Get one from create, get or restore. It is safe for concurrent use.

    It outlives this program unless it is removed, as the end of a with block does.
    """

    def __init__(self, _daemon: Daemon, _name: str, _borrowed: bool = False) -> None:
        if not isinstance(_daemon, Daemon):
            raise TypeError("use Sandbox.create, Sandbox.get or Sandbox.restore")
        self._daemon = _daemon
        self._route = "/v1/sandboxes/" + _encode.segment(_name, "not_found")
        self._borrowed = _borrowed  # another handle owns the sandbox, so a with block leaves it
        self.name = _name
        self.filesystem = Filesystem(_daemon, self._route)

    @staticmethod
    def create(
        name: str | None = None,
        *,
        image: str | None = None,
        cpus: int | None = None,
        memory_bytes: int | None = None,
        disk_bytes: int | None = None,
        env: Mapping[str, str] | None = None,
        copy: str | os.PathLike[str] | None = None,
        exclude: Sequence[str] = (),
        egress: Literal["any", "deny"] | None = None,
        egress_allow: Sequence[str] | None = None,
        host_ports: Sequence[int] | None = None,
        ttl_seconds: float | None = None,
    ) -> Sandbox:
        """Creates a running sandbox, by default of the built-in image. The folder copy becomes /workspace.

        exclude has patterns, as in .gitignore, for what stays out of the copy and of every sync.
        """
        patterns = _encode.texts("exclude", exclude)
        daemon = Daemon()
        folder = None if copy is None else os.fspath(copy)
        if folder is not None:
            _pack.check_folder(folder)
        request: dict[str, Any] = {
            "name": name,
            "cpus": cpus,
            "memory_bytes": memory_bytes,
            "disk_bytes": disk_bytes,
            "env": _encode.environment(env),
            "copy": None if folder is None else [{"origin": _pack.origin(folder)}],
            "exclude": patterns or None,
            "egress": egress,
            "egress_allow": egress_allow,
            "host_ports": host_ports,
            "ttl_ms": _encode.milliseconds(ttl_seconds),
        }

        def create(ref: str | None) -> Sandbox:
            with daemon.stream("/v1/sandboxes", {**request, "image": ref}) as stream:
                if folder is not None:
                    _pack.send_folder(daemon.endpoint, stream, folder, patterns)
                return Sandbox(daemon, stream.result()["name"])

        return daemon.with_image(image, create)

    @staticmethod
    def get(name: str) -> Sandbox:
        """Finds a sandbox that exists already."""
        sandbox = Sandbox(Daemon(), name)
        sandbox.info()
        return sandbox

    @staticmethod
    def restore(snapshot: str, name: str | None = None, *, ttl_seconds: float | None = None) -> Sandbox:
        """Makes a running sandbox from a snapshot."""
        daemon = Daemon()
        request = {"name": name, "ttl_ms": _encode.milliseconds(ttl_seconds)}
        return Sandbox(daemon, daemon.call("POST", _snapshot_route(snapshot) + "/restore", request)["name"])

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if not self._borrowed:
                self.remove()
        except Kosa8Error as error:
            if error.code != "not_found":
                raise

    def info(self) -> SandboxInfo:
        return _info(self._daemon.call("GET", self._route))

    def remove(self) -> None:
        """Deletes the sandbox, with its disk and checkpoints. Its forks are not affected."""
        self._daemon.call("DELETE", self._route)

    def exec(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        stdin: str | bytes | None = None,
        timeout_seconds: float | None = None,
        detach: bool = False,
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
    ) -> ExecResult:
        """Runs a string with sh -c, or a list of arguments as it is. A command that fails raises nothing.

        on_stdout and on_stderr are given output as it arrives, and an exception from either kills the command.
        With detach, exec returns once the command has started, and its output is dropped.
        """
        data = None if stdin is None else _encode.contents(stdin)
        request = {
            "args": ["sh", "-c", command] if isinstance(command, str) else command,
            "env": _encode.environment(env),
            "dir": cwd,
            "user": user,
            "stdin": data is not None,
            "timeout_ms": _encode.milliseconds(timeout_seconds),
            "detach": detach,
        }
        stdout, stderr = Output(on_stdout), Output(on_stderr)
        with self._daemon.stream(self._route + "/exec", request, {b"O": stdout.add, b"E": stderr.add}) as stream:
            if data is not None:
                stream.write(data)
                stream.send(b"Z")
            result = stream.result()
        if result.get("warning"):
            warnings.warn(result["warning"], RuntimeWarning, stacklevel=2)
        truncated = stdout.truncated or stderr.truncated
        return build(ExecResult, result, stdout=stdout.finish(), stderr=stderr.finish(), truncated=truncated)

    def fork(self, count: int = 1, *, prefix: str | None = None, ttl_seconds: float | None = None) -> list[Sandbox]:
        """Makes running copies of the memory, processes and disk, all from the same instant."""
        if count == 0:  # which the API would read as its default
            raise Kosa8Error("invalid_argument", "a fork makes at least one copy")
        result = self._post("/fork", {"count": count, "prefix": prefix, "ttl_ms": _encode.milliseconds(ttl_seconds)})
        return [Sandbox(self._daemon, child["name"]) for child in result["sandboxes"]]

    def explore(
        self,
        candidates: Sequence[str | Candidate],
        *,
        score_fn: Callable[[Sandbox, Outcome], float] | None = None,
        score_command: str | None = None,
        max_concurrency: int = 4,
        timeout_seconds: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        first_success: bool = False,
        require_ok: bool = False,
        any_score: bool = False,
        keep_all: bool = False,
        promote: bool = False,
        ttl_seconds: float | None = None,
    ) -> ExploreResult:
        """Forks a branch for each candidate, runs it there, keeps the best branch and removes the rest.

        score_fn is called, on a thread of its own, for each branch that ran. Without a scorer, ok scores 1 and
        the rest 0. A candidate or scorer that raises spoils only its own branch. If explore is interrupted,
        every branch is removed.

        With require_ok, only a branch that is ok and has no cause can win. any_score implies that, and lets a
        score of 0 or less win too.
        """
        options = {
            "score_command": score_command,
            "max_concurrency": max_concurrency,
            "timeout_ms": _encode.milliseconds(timeout_seconds),
            "env": _encode.environment(env),
            "dir": cwd,
            "first_success": first_success,
            "require_ok": require_ok or None,
            "any_score": any_score or None,
            "keep_all": keep_all,
            "promote": promote,
            "ttl_ms": _encode.milliseconds(ttl_seconds),
        }
        if isinstance(candidates, (str, Candidate)):
            raise Kosa8Error("invalid_argument", "explore needs a list of candidates")
        if score_fn is not None and not callable(score_fn):
            raise Kosa8Error("invalid_argument", "score_fn must be a function")
        given = [c if isinstance(c, Candidate) else Candidate.shell("", c) for c in candidates]
        request = {**options, "candidates": [c._request for c in given], "score_callback": score_fn is not None}
        score = None if score_fn is None else lambda branch, data: score_fn(branch, _outcome(self._daemon, data))
        exploration = Exploration(self._daemon, Sandbox, [c._fn for c in given], score)
        result = exploration.run(self._route + "/explore", request)
        winner = result["winner"]
        parent = winner if result["promoted"] else None
        return ExploreResult(
            outcomes=[_outcome(self._daemon, branch, parent) for branch in result["branches"]],
            winner=Sandbox(self._daemon, winner, result["promoted"]) if winner else None,
            promoted=result["promoted"],
            fork_ms=result["fork_ms"],
            warnings=result["warnings"],
            checkpoint=result.get("checkpoint"),
        )

    def checkpoint(self, label: str | None = None, *, wait: bool = False) -> Checkpoint:
        """Records the sandbox as it is now. With wait, it returns only once that is on disk."""
        return build(Checkpoint, self._post("/checkpoints", {"label": label, "wait": wait}))

    def checkpoints(self) -> list[Checkpoint]:
        """Lists the checkpoints, oldest first."""
        return [build(Checkpoint, data) for data in self._daemon.call("GET", self._route + "/checkpoints")]

    def rewind(self, to: str | Checkpoint | None = None) -> Checkpoint:
        """Goes back to a checkpoint, which may be given by id or label, or else to the latest."""
        return build(Checkpoint, self._post("/rewind", {"to": to.id if isinstance(to, Checkpoint) else to}))

    def snapshot(self, name: str) -> Snapshot:
        """Stores the sandbox under a name. The snapshot outlives it."""
        return build(Snapshot, self._post("/snapshot", {"name": name}))

    def diff(self, *, include_ignored: bool = False) -> list[Change]:
        """Lists what has changed in /workspace since the sandbox was created or last synced."""
        return [
            build(Change, data) for data in self._daemon.call("POST", self._route + "/diff", {"all": include_ignored})
        ]

    def patch(self, *, include_ignored: bool = False, max_bytes: int = DEFAULT_MAX_BYTES) -> bytes:
        """Returns diff's changes as a patch that git apply takes."""
        return download(self._daemon, self._route + "/patch", {"all": include_ignored}, max_bytes)

    def compare(
        self,
        *,
        paths: Sequence[str] = (),
        from_sandbox: Sandbox | None = None,
        include_ignored: bool = False,
        patch: bool = False,
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> Comparison:
        """Counts the lines of diff's changes, or of the differences from another sandbox, and gives their digest.

        paths limits that as the arguments after git's -- do.
        """
        request = {
            "all": include_ignored,
            "paths": _encode.texts("paths", paths),
            "from": None if from_sandbox is None else from_sandbox.name,
        }
        return _changes.compare(self._daemon, self._route, request, patch, max_bytes)

    def apply(
        self,
        folder: str | os.PathLike[str],
        *,
        paths: Sequence[str] = (),
        include_ignored: bool = False,
        dry_run: bool = False,
        expect: str | None = None,
        merge: bool = False,
        markers: bool = False,
        branch: str | None = None,
        message: str | None = None,
    ) -> ApplyResult:
        """Writes diff's changes to a folder on this machine, all of them or none, and remembers that it has them.

        A file that changed there too is a conflict, unless merge can join the two; markers also writes lines that
        clash. expect is a Comparison's digest, which the changes must still have. With branch, no file is written:
        the sandbox's commits, and the rest under message, go on that new git branch.
        """
        flags = {"all": include_ignored, "dry-run": dry_run, "merge": merge, "markers": markers}
        values = {"expect": expect, "branch": branch, "message": message}
        args = [self.name, os.fspath(folder), *_encode.texts("paths", paths)]
        return _changes.apply(self._daemon, {**flags, **values}, args)

    def sync(self, folder: str | os.PathLike[str] | None = None, *, exclude: Sequence[str] = ()) -> SyncResult:
        """Brings in the changes and new commits of a folder, by default the one that was copied: all or none.

        exclude adds to the patterns of create, for this sync and every later one.
        """
        args = [self.name] if folder is None else [self.name, os.fspath(folder)]
        return _changes.sync(self._daemon, _encode.texts("exclude", exclude), args)

    def publish(self, guest: int, host: int = 0) -> Port:
        """Opens a port on the host's loopback address, by default any free one, that leads to a guest's port."""
        return build(Port, self._post("/ports", {"guest": guest, "host": host}))

    def _post(self, verb: str, body: Mapping[str, Any]) -> Any:
        result = self._daemon.call("POST", self._route + verb, body)
        if result.get("warning"):
            warnings.warn(result["warning"], RuntimeWarning, stacklevel=3)
        return result


class Candidate:
    """One approach to try. Make it with shell or call."""

    def __init__(self, _request: Mapping[str, Any], _fn: Callable[[Sandbox], object] | None) -> None:
        self._request = _encode.present(_request)
        self._fn = _fn

    @staticmethod
    def shell(
        label: str, command: str, *, env: Mapping[str, str] | None = None, timeout_s: float | None = None
    ) -> Candidate:
        """A command, run with sh -c. It is ok if it exits with 0."""
        variables, timeout = _encode.environment(env), _encode.milliseconds(timeout_s)
        return Candidate({"label": label, "command": command, "env": variables, "timeout_ms": timeout}, None)

    @staticmethod
    def call(label: str, fn: Callable[[Sandbox], object], *, timeout_s: float | None = None) -> Candidate:
        """A function, given the live branch on a thread of its own. It is ok if it returns, whatever the value."""
        if not callable(fn):
            raise Kosa8Error("invalid_argument", f"the candidate {label!r} needs a function")
        return Candidate({"label": label, "callback": True, "timeout_ms": _encode.milliseconds(timeout_s)}, fn)


@dataclass(frozen=True)
class Outcome:
    """How one branch did. Its text comes from the guest, and is not escaped."""

    index: int
    """The candidate's place, from 1."""
    name: str
    label: str
    variant: str
    """The command; empty for a function."""
    ok: bool
    """Whether the body completed and, if it was a command, exited with 0."""
    score: float
    exit_code: int | None
    timed_out: bool
    duration_ms: float
    stdout_tail: str
    stderr_tail: str
    files_changed: list[Change]
    """Up to 200 of the files changed since the fork, with those that git ignores last."""
    files_truncated: bool
    value: Any
    """What a function returned."""
    error: str | None
    """Why the body or the scorer failed, other than by an exit code."""
    sandbox: Sandbox | None = field(repr=False)
    """The branch, if it was kept."""
    lines_added: int | None = None
    """By the branch itself, in the copied folder. None if that cannot be told."""
    lines_removed: int | None = None
    cause: str | None = None
    """not_started, crashed, container_lost, host_disk_full, out_of_memory, scorer_failed or exec_failed."""
    warning: str | None = None
    """Why the branch may be worse than ok and score say."""
    traceback: str | None = None
    """Of a function or scorer that raised."""


@dataclass(frozen=True)
class ExploreResult:
    outcomes: list[Outcome]
    """Best first: by score, and then by speed."""
    winner: Sandbox | None
    """An independent sandbox, which the caller removes. None if no branch could win.

    After a promotion it is the parent, which the end of a with block on this handle leaves alone.
    """
    promoted: bool
    fork_ms: float
    warnings: list[str]
    checkpoint: str | None = None
    """The id of the checkpoint that undoes the promotion."""

    def table(self) -> str:
        """Renders the outcomes in the candidates' order, with the winner starred. It is safe for a terminal."""
        rows = [build(_table.Row, vars(o)) for o in sorted(self.outcomes, key=lambda o: o.index)]
        return _table.render(rows, self.winner.name if self.winner else None)


def list_sandboxes() -> list[SandboxInfo]:
    """Describes every sandbox, oldest first."""
    return [_info(data) for data in Daemon().call("GET", "/v1/sandboxes")]


def list_snapshots() -> list[Snapshot]:
    """Describes every snapshot, oldest first."""
    return [build(Snapshot, data) for data in Daemon().call("GET", "/v1/snapshots")]


def remove_snapshot(name: str) -> None:
    """Deletes a snapshot. Sandboxes that were restored from it are not affected."""
    Daemon().call("DELETE", _snapshot_route(name))


def _snapshot_route(name: str) -> str:
    return "/v1/snapshots/" + _encode.segment(name, "invalid_argument")


def _info(data: Mapping[str, Any]) -> SandboxInfo:
    return build(SandboxInfo, data, ports=[build(Port, port) for port in data["ports"]])


def _outcome(daemon: Daemon, data: Mapping[str, Any], parent: str | None = None) -> Outcome:
    return build(
        Outcome,
        data,
        score=float(data["score"]),
        files_changed=[build(Change, change) for change in data["files_changed"]],
        error=data["error"] or None,
        sandbox=Sandbox(daemon, data["name"], data["name"] == parent) if data["kept"] else None,
    )
