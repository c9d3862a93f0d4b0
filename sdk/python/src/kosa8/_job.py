"""Jobs: explores and detached commands, which the daemon owns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from . import _encode
from ._daemon import Daemon
from ._errors import Kosa8Error
from ._output import DEFAULT_MAX_BYTES, Output, download
from ._types import ExecResult, JobBranch, JobInfo, build

Result = TypeVar("Result")


class JobOf(Generic[Result]):
    def __init__(self, _daemon: Daemon, _id: str) -> None:
        self._daemon = _daemon
        self._route = "/v1/jobs/" + _encode.segment(_id, "not_found")
        self.id = _id

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def info(self) -> JobInfo:
        """Says how far the job has come."""
        return describe(self._daemon.call("GET", self._route))

    def wait(self) -> JobInfo:
        """Returns once the job has ended. Interrupting it does nothing to the job."""
        return describe(self._daemon.call("POST", self._route + "/wait"))

    def result(self) -> Result:
        """Waits for an explore, and returns what explore would have. One that was canceled or lost has a warning."""
        job = self._daemon.call("POST", self._route + "/wait")
        if "result" not in job:
            raise _no_result(job, "explore")
        if job["state"] != "done":
            job["result"]["warnings"].append(_ending(job))
        return self._explored(job["result"])

    def exec_result(self) -> ExecResult:
        """Waits for a detached command, and returns what exec would have."""
        job = self._daemon.call("POST", self._route + "/wait")
        if "exit" not in job:
            raise _no_result(job, "command")
        stdout, stderr = Output(None), Output(None)
        self._read({}, stdout, stderr)
        output = {"stdout": stdout.finish(), "stderr": stderr.finish(), "truncated": stdout.truncated}
        return build(ExecResult, job["exit"], job=job["id"], **output)

    def logs(
        self, branch: str | int | None = None, *, follow: bool = False, on_output: Callable[[str], object] | None = None
    ) -> str:
        """Returns the last few MiB of both streams of a command, or of the branch with a name, label or index.

        With follow it goes on until that ends. on_output is given the output as it arrives.
        """
        both = Output(on_output)
        self._read({**_branch(branch), "follow": follow}, both, both)
        return both.finish()

    def patch(self, branch: str | int | None = None, *, max_bytes: int = DEFAULT_MAX_BYTES) -> bytes:
        """Returns a branch's changes as a patch that git apply takes. It outlasts the branch."""
        return download(self._daemon, self._route + "/patch", _branch(branch), max_bytes)

    def cancel(self, branch: str | int | None = None) -> JobInfo:
        """Kills the job, or one branch, and returns once the outcomes and patches are kept."""
        return describe(self._daemon.call("POST", self._route + "/cancel", _branch(branch)))

    def keep(self, branch: str | int) -> JobInfo:
        """Has a running explore keep a branch, whoever wins."""
        return describe(self._daemon.call("POST", self._route + "/keep", _branch(branch)))

    def remove(self) -> None:
        """Deletes what is kept of a job that has ended. The sandboxes that it kept stay."""
        self._daemon.call("DELETE", self._route)

    def _read(self, request: Mapping[str, Any], stdout: Output, stderr: Output) -> None:
        with self._daemon.stream(self._route + "/logs", request, {b"O": stdout.add, b"E": stderr.add}) as stream:
            stream.result()

    def _explored(self, result: Mapping[str, Any]) -> Result:
        raise NotImplementedError


def list_jobs() -> list[JobInfo]:
    """Describes every job, oldest first."""
    return [describe(data) for data in Daemon().call("GET", "/v1/jobs")]


def describe(data: Mapping[str, Any]) -> JobInfo:
    return build(JobInfo, data, branches=[build(JobBranch, branch) for branch in data.get("branches", [])])


def _branch(key: str | int | None) -> dict[str, Any]:
    if key == "":  # which the API would read as every branch
        raise Kosa8Error("invalid_argument", "the branch is empty")
    return {"branch": None if key is None else str(key)}


def _ending(job: Mapping[str, Any]) -> str:
    return ": ".join(filter(None, [f"job {job['id']} was {job['state']}", job.get("error")]))


def _no_result(job: Mapping[str, Any], kind: str) -> Kosa8Error:
    if job["kind"] != kind:
        return Kosa8Error("invalid_argument", "result is for an explore, and exec_result for a command")
    return Kosa8Error("canceled" if job["state"] == "canceled" else "unavailable", _ending(job))
