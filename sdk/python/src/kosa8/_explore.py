"""Candidates, outcomes, and the client's half of an explore: running functions when the daemon asks."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import socket
import threading
import traceback
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import _encode, _table
from ._daemon import Daemon
from ._errors import Kosa8Error
from ._types import Change, build

if TYPE_CHECKING:
    from ._sandbox import Sandbox

LONGEST_ERROR = 4000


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


@dataclass(frozen=True)
class ExploreResult:
    outcomes: list[Outcome]
    """Best first: by score, and then by speed."""
    winner: Sandbox | None
    """An independent sandbox, which the caller removes. None if no branch scored above 0."""
    promoted: bool
    fork_ms: float
    warnings: list[str]

    def table(self) -> str:
        """Renders the outcomes in the candidates' order, with the winner starred. It is safe for a terminal."""
        return _table.render(self.outcomes, self.winner.name if self.winner else None)


class Exploration:
    """One explore. The calling thread owns the stream, and each function hands it a reply and rings its bell."""

    def __init__(
        self,
        daemon: Daemon,
        handle: Callable[[Daemon, str], Sandbox],
        candidates: Sequence[str | Candidate],
        score_fn: Callable[[Sandbox, Outcome], float] | None,
    ) -> None:
        if isinstance(candidates, (str, Candidate)):
            raise Kosa8Error("invalid_argument", "explore needs a list of candidates")
        if score_fn is not None and not callable(score_fn):
            raise Kosa8Error("invalid_argument", "score_fn must be a function")
        self._daemon = daemon
        self._handle = handle
        self._candidates = [c if isinstance(c, Candidate) else Candidate.shell("", c) for c in candidates]
        self._score_fn = score_fn
        self._values: dict[int, object] = {}  # by index; they never leave this process, so they can be anything
        self._running: dict[object, Daemon] = {}  # by callback id
        self._replies: collections.deque[dict[str, Any]] = collections.deque()
        self._lock = threading.Lock()  # guards _ringer
        self._ringer: socket.socket | None = None

    def run(self, route: str, options: Mapping[str, Any]) -> ExploreResult:
        candidates = [c._request for c in self._candidates]
        request = {**options, "candidates": candidates, "score_callback": self._score_fn is not None}
        bell, ringer = socket.socketpair()
        self._ringer = ringer
        try:
            with self._daemon.stream(route, request, {b"C": self._start, b"N": self._abandon}) as stream:

                def send_replies() -> None:
                    for _ in bell.recv(4096):
                        reply = self._replies.popleft()
                        self._running.pop(reply["id"], None)
                        stream.send(b"Y", _encode.request(reply))

                result = stream.result_while_serving(bell, send_replies)
        finally:
            bell.close()
            with self._lock:
                self._ringer = None
            ringer.close()
            for calls in self._running.values():
                calls.cancel()
        return ExploreResult(
            outcomes=[self._outcome(branch) for branch in result["branches"]],
            winner=self._handle(self._daemon, result["winner"]) if result["winner"] else None,
            promoted=result["promoted"],
            fork_ms=result["fork_ms"],
            warnings=result["warnings"],
        )

    def _outcome(self, data: Mapping[str, Any]) -> Outcome:
        return build(
            Outcome,
            data,
            score=float(data["score"]),
            files_changed=[build(Change, change) for change in data["files_changed"]],
            value=self._values.get(data["index"]) if data["ok"] else None,
            error=data["error"] or None,
            sandbox=self._handle(self._daemon, data["name"]) if data["kept"] else None,
        )

    def _start(self, payload: bytes) -> None:
        callback = json.loads(payload)
        calls = self._running[callback["id"]] = Daemon(self._daemon.endpoint)
        branch = self._handle(calls, callback["branch"])
        # A daemon thread, so that a function which never returns cannot keep the program from ending.
        threading.Thread(target=self._answer, args=(callback, branch), name=branch.name, daemon=True).start()

    def _abandon(self, payload: bytes) -> None:
        """A thread cannot be stopped, but it can be kept from changing the branch any further."""
        calls = self._running.pop(json.loads(payload)["id"], None)
        if calls is not None:
            calls.cancel()

    def _answer(self, callback: Mapping[str, Any], branch: Sandbox) -> None:
        reply = {"id": callback["id"]}
        try:
            if callback["kind"] == "score":
                reply["score"] = self._score(branch, self._outcome(callback["outcome"]))
            else:
                fn = self._candidates[callback["index"] - 1]._fn
                assert fn is not None
                self._values[callback["index"]] = _not_coroutine(fn(branch))
        except BaseException as error:  # sys.exit too spoils only its own branch
            reply["error"] = _describe(error)
        with self._lock:
            if self._ringer is not None:
                self._replies.append(reply)
                with contextlib.suppress(OSError):  # the explore is ending
                    self._ringer.send(b"!")

    def _score(self, branch: Sandbox, outcome: Outcome) -> float:
        assert self._score_fn is not None
        score = float(_not_coroutine(self._score_fn(branch, outcome)))
        if not math.isfinite(score):
            raise ValueError(f"{score} is not a finite number")
        return score


def _not_coroutine(value: Any) -> Any:
    """An async function returns without having run, which must not pass for success."""
    if isinstance(value, Coroutine):
        value.close()
        raise TypeError("explore does not await; wrap the async function in asyncio.run")
    return value


def _describe(error: BaseException) -> str:
    """Never fails, even for an error whose __str__ does, since the daemon waits for the reply."""
    text = "".join(traceback.format_exception_only(type(error), error)).strip()
    return text[:LONGEST_ERROR].encode(errors="replace").decode()
