"""Sandboxes and snapshots, and the types that hold sandboxes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from . import _changes, _encode, _pack
from ._candidate import Approach, listed
from ._daemon import Daemon
from ._errors import Kosa8Error
from ._explore import Exploration
from ._filesystem import Filesystem
from ._job import JobOf
from ._output import DEFAULT_MAX_BYTES, Output, download
from ._results import ExploreResultOf, OutcomeOf
from ._types import (
    ApplyResult,
    Change,
    Checkpoint,
    Comparison,
    ExecResult,
    Named,
    Port,
    SandboxInfo,
    Snapshot,
    SyncResult,
    build,
)


class Sandbox(Named):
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
        cpu_baseline: str | None = None,
        memory_bytes: int | None = None,
        disk_bytes: int | None = None,
        env: Mapping[str, str] | None = None,
        copy: str | os.PathLike[str] | None = None,
        exclude: Sequence[str] = (),
        egress: Literal["any", "deny"] | None = None,
        egress_allow: Sequence[str] | None = None,
        host_ports: Sequence[int] | None = None,
        ports: Sequence[int | Port] = (),
        secrets: Sequence[str] = (),
        docker: bool = False,
        ttl_seconds: float | None = None,
    ) -> Sandbox:
        """Creates a running sandbox, by default of the built-in image. The folder copy becomes /workspace.

        exclude has patterns, as in .gitignore, for what stays out of the copy and of every sync. ports are the guest's
        to publish, and secrets the names of those that it may use. docker starts the image's dockerd.
        """
        patterns = _encode.texts("exclude", exclude)
        daemon = Daemon()
        folder = None if copy is None else os.fspath(copy)
        if folder is not None:
            _pack.check_folder(folder)
        request: dict[str, Any] = {
            "name": name,
            "cpus": cpus,
            "cpu_baseline": cpu_baseline,
            "memory_bytes": memory_bytes,
            "disk_bytes": disk_bytes,
            "env": _encode.environment(env),
            "copy": None if folder is None else [{"origin": _pack.origin(folder)}],
            "exclude": patterns or None,
            "egress": egress,
            "egress_allow": egress_allow,
            "host_ports": host_ports,
            "ports": [vars(p) if isinstance(p, Port) else {"guest": p} for p in _encode.items("ports", ports)] or None,
            "secrets": _encode.texts("secrets", secrets) or None,
            "docker": docker or None,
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
    def restore(
        snapshot: str, name: str | None = None, *, secrets: Sequence[str] = (), ttl_seconds: float | None = None
    ) -> Sandbox:
        """Makes a running sandbox from a snapshot."""
        daemon = Daemon()
        granted = _encode.texts("secrets", secrets) or None
        request = {"name": name, "secrets": granted, "ttl_ms": _encode.milliseconds(ttl_seconds)}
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

    def stop(self) -> None:
        """Ends the sandbox's processes and frees its memory. Its disk and checkpoints stay."""
        self._post("/stop", {})

    def start(self) -> None:
        """Runs a stopped or failed sandbox again from its disk, or resumes a paused one."""
        self._post("/start", {})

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
        With detach, exec returns once the command has started, and Job.get(result.job) has the rest.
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
        candidates: Approach | Sequence[Approach],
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

        A candidate is a command, a function or a Candidate. env and cwd are for commands and score_command: they
        do not reach a function's own calls of exec.

        score_fn is called, on a thread of its own, for each branch that ran. Without a scorer, ok scores 1 and
        the rest 0. A candidate or scorer that raises spoils only its own branch. If explore is interrupted,
        every branch is removed.

        With require_ok, only a branch that is ok and has no cause can win. any_score implies that, and lets a
        score of 0 or less win too.
        """
        options = _explore_options(
            score_command=score_command,
            max_concurrency=max_concurrency,
            timeout_seconds=timeout_seconds,
            env=env,
            cwd=cwd,
            first_success=first_success,
            require_ok=require_ok,
            any_score=any_score,
            keep_all=keep_all,
            promote=promote,
            ttl_seconds=ttl_seconds,
        )
        if score_fn is not None and not callable(score_fn):
            raise Kosa8Error("invalid_argument", "score_fn must be a function")
        given = listed(candidates)
        request = {**options, "candidates": [c._request for c in given], "score_callback": score_fn is not None}
        score = None if score_fn is None else lambda branch, data: score_fn(branch, _outcome(self._daemon, data))
        exploration = Exploration(self._daemon, Sandbox, [c._fn for c in given], score)
        return _explored(self._daemon, exploration.run(self._route + "/explore", request))

    def start_explore(self, candidates: Approach | Sequence[Approach], **options: Any) -> Job:
        """As explore, but returns once the branches are forked. It takes no function, so no score_fn."""
        request = {**_explore_options(**options), "candidates": [c._request for c in listed(candidates)]}
        return Job(self._daemon, self._post("/jobs", request)["id"])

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


class Outcome(OutcomeOf[Sandbox]):
    """How one branch did. Its text comes from the guest, and is not escaped."""


class ExploreResult(ExploreResultOf[Sandbox, Outcome]):
    """What an explore found."""


class Job(JobOf[ExploreResult]):
    """An explore or a detached command. It outlives this program, and a stop and start of the daemon."""

    @staticmethod
    def get(id: str) -> Job:
        """Finds a job by its id, or by the start of that."""
        daemon = Daemon()
        return Job(daemon, Job(daemon, id).info().id)

    def _explored(self, result: Mapping[str, Any]) -> ExploreResult:
        return _explored(self._daemon, result)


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


def _explore_options(
    *,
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
) -> dict[str, Any]:
    return {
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


def _explored(daemon: Daemon, result: Mapping[str, Any]) -> ExploreResult:
    winner = result["winner"]
    parent = winner if result["promoted"] else None
    return build(
        ExploreResult,
        result,
        outcomes=[_outcome(daemon, branch, parent) for branch in result["branches"]],
        winner=Sandbox(daemon, winner, result["promoted"]) if winner else None,
    )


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
