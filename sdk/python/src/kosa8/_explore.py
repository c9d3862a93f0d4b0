"""The client's half of an explore: running functions when the daemon asks."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import socket
import threading
import traceback
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Generic, TypeVar

from . import _encode
from ._daemon import Daemon
from ._types import ExecResult

Branch = TypeVar("Branch")

LONGEST_ERROR = 4000


class Exploration(Generic[Branch]):
    """One explore. The calling thread owns the stream, and each function hands it a reply and rings its bell."""

    def __init__(
        self,
        daemon: Daemon,
        handle: Callable[[Daemon, str], Branch],
        functions: Sequence[Callable[[Branch], object] | None],
        score_fn: Callable[[Branch, Mapping[str, Any]], float] | None,
    ) -> None:
        self._daemon = daemon
        self._handle = handle
        self._functions = functions  # one for each candidate; None for a command
        self._score_fn = score_fn
        self._values: dict[int, object] = {}  # by index; they never leave this process, so they can be anything
        self._running: dict[object, Daemon] = {}  # by callback id
        self._replies: collections.deque[dict[str, Any]] = collections.deque()
        self._lock = threading.Lock()  # guards _ringer
        self._ringer: socket.socket | None = None

    def run(self, route: str, request: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the daemon's result, with what each function returned."""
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
            for daemon in self._running.values():
                daemon.calls.cancel()
        return {**result, "branches": [self._with_value(branch) for branch in result["branches"]]}

    def _with_value(self, outcome: Mapping[str, Any]) -> dict[str, Any]:
        return {**outcome, "value": self._values.get(outcome["index"]) if outcome["ok"] else None}

    def _start(self, payload: bytes) -> None:
        callback = json.loads(payload)
        daemon = self._running[callback["id"]] = Daemon(self._daemon.endpoint)
        branch = self._handle(daemon, callback["branch"])
        # A daemon thread, so that a function which never returns cannot keep the program from ending.
        threading.Thread(target=self._answer, args=(callback, branch), name=callback["branch"], daemon=True).start()

    def _abandon(self, payload: bytes) -> None:
        """A thread cannot be stopped, but it can be kept from changing the branch any further."""
        daemon = self._running.pop(json.loads(payload)["id"], None)
        if daemon is not None:
            daemon.calls.cancel()

    def _answer(self, callback: Mapping[str, Any], branch: Branch) -> None:
        reply = {"id": callback["id"]}
        try:
            if callback["kind"] == "score":
                reply["score"] = self._score(branch, self._with_value(callback["outcome"]))
            else:
                fn = self._functions[callback["index"] - 1]
                assert fn is not None
                value = self._values[callback["index"]] = _not_coroutine(fn(branch))
                if isinstance(value, ExecResult) and not value.ok:
                    reply["exit_code"] = value.exit_code
        except BaseException as error:  # sys.exit too spoils only its own branch
            reply["error"] = _describe(error)
            reply["traceback"] = _well_formed(traceback.format_exc()[-LONGEST_ERROR:])
        with self._lock:
            if self._ringer is not None:
                self._replies.append(reply)
                with contextlib.suppress(OSError):  # the explore is ending
                    self._ringer.send(b"!")

    def _score(self, branch: Branch, outcome: Mapping[str, Any]) -> float:
        assert self._score_fn is not None
        score = float(_not_coroutine(self._score_fn(branch, outcome)))
        if not math.isfinite(score):
            raise ValueError(f"{score} is not a finite number")
        return score


def _not_coroutine(value: Any) -> Any:
    """An async function returns without having run, which must not pass for success."""
    if isinstance(value, Coroutine):
        value.close()
        raise TypeError("explore does not await; use kosa8.aio, or wrap the async function in asyncio.run")
    return value


def _describe(error: BaseException) -> str:
    """Never fails, even for an error whose __str__ does, since the daemon waits for the reply."""
    text = "".join(traceback.format_exception_only(type(error), error)).strip()
    return _well_formed(text[:LONGEST_ERROR])


def _well_formed(text: str) -> str:
    return text.encode(errors="replace").decode()
