"""The same SDK for asyncio: each call is awaited, and candidates, scorers and listeners may be async.

A call runs the blocking one on a thread of its own. Cancelling its task does what Ctrl-C does to that: a command is
killed, and an explore's branches are removed.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from . import _cancel, _filesystem, _job, _results, _sandbox
from ._candidate import Candidate
from ._types import Named

if TYPE_CHECKING:
    from typing_extensions import Concatenate, ParamSpec

    P = ParamSpec("P")

__all__ = [
    "ExploreResult",
    "Filesystem",
    "Job",
    "Outcome",
    "Sandbox",
    "list_jobs",
    "list_sandboxes",
    "list_snapshots",
    "remove_snapshot",
]

T = TypeVar("T")


def _awaited(blocking: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(blocking)
    async def call(*args: Any, **options: Any) -> Any:
        loop, calls = asyncio.get_running_loop(), _cancel.Calls()
        args, options = _to_blocking(args, loop), {name: _to_blocking(v, loop) for name, v in options.items()}
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            _cancel.of_thread.set(calls)
            try:
                outcome.set_result(blocking(*args, **options))
            except BaseException as error:
                outcome.set_exception(error)

        # A pool would deadlock once explores had all its threads, and their functions wanted more.
        threading.Thread(target=contextvars.Context().run, args=(run,), daemon=True).start()
        done = asyncio.wrap_future(outcome)
        try:
            return _to_async(await asyncio.shield(done))
        except asyncio.CancelledError:
            calls.cancel()
            with contextlib.suppress(Exception):
                await done
            raise

    return call


def _method(blocking: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    return _awaited(blocking)


def _maker(_: type[T], blocking: Callable[P, object]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Is for a call whose result has a type of this module's."""
    return _awaited(blocking)  # type: ignore[arg-type]


class _Handle:
    def __init__(self, _blocking: Any) -> None:
        self._blocking = _blocking

    def __repr__(self) -> str:
        return repr(self._blocking)


class Filesystem(_Handle):
    """As kosa8.Filesystem."""

    write = _method(_filesystem.Filesystem.write)
    read = _method(_filesystem.Filesystem.read)
    read_bytes = _method(_filesystem.Filesystem.read_bytes)


class Outcome(_results.OutcomeOf["Sandbox"]):
    """As kosa8.Outcome."""


class ExploreResult(_results.ExploreResultOf["Sandbox", Outcome]):
    """As kosa8.ExploreResult."""


class Job(_Handle):
    """As kosa8.Job."""

    @property
    def id(self) -> str:
        return str(self._blocking.id)

    @staticmethod
    async def get(id: str) -> Job:
        return await _maker(Job, _sandbox.Job.get)(id)

    async def result(self) -> ExploreResult:
        return await _maker(ExploreResult, self._blocking.result)()

    info = _method(_sandbox.Job.info)
    wait = _method(_sandbox.Job.wait)
    exec_result = _method(_sandbox.Job.exec_result)
    logs = _method(_sandbox.Job.logs)
    patch = _method(_sandbox.Job.patch)
    cancel = _method(_sandbox.Job.cancel)
    keep = _method(_sandbox.Job.keep)
    remove = _method(_sandbox.Job.remove)


class Sandbox(_Handle, Named):
    """As kosa8.Sandbox. The end of an async with block removes it."""

    def __init__(self, _blocking: _sandbox.Sandbox) -> None:
        super().__init__(_blocking)
        self.name = _blocking.name
        self.filesystem = Filesystem(_blocking.filesystem)

    @staticmethod
    async def create(name: str | None = None, **options: Any) -> Sandbox:
        return await _maker(Sandbox, _sandbox.Sandbox.create)(name, **options)

    @staticmethod
    async def get(name: str) -> Sandbox:
        return await _maker(Sandbox, _sandbox.Sandbox.get)(name)

    @staticmethod
    async def restore(snapshot: str, name: str | None = None, **options: Any) -> Sandbox:
        return await _maker(Sandbox, _sandbox.Sandbox.restore)(snapshot, name, **options)

    async def __aenter__(self) -> Sandbox:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _awaited(self._blocking.__exit__)()

    async def fork(self, count: int = 1, **options: Any) -> list[Sandbox]:
        return await _maker(list[Sandbox], self._blocking.fork)(count, **options)

    async def explore(self, candidates: object, **options: Any) -> ExploreResult:
        return await _maker(ExploreResult, self._blocking.explore)(candidates, **options)

    async def start_explore(self, candidates: object, **options: Any) -> Job:
        return await _maker(Job, self._blocking.start_explore)(candidates, **options)

    info = _method(_sandbox.Sandbox.info)
    remove = _method(_sandbox.Sandbox.remove)
    stop = _method(_sandbox.Sandbox.stop)
    start = _method(_sandbox.Sandbox.start)
    exec = _method(_sandbox.Sandbox.exec)
    checkpoint = _method(_sandbox.Sandbox.checkpoint)
    checkpoints = _method(_sandbox.Sandbox.checkpoints)
    rewind = _method(_sandbox.Sandbox.rewind)
    snapshot = _method(_sandbox.Sandbox.snapshot)
    diff = _method(_sandbox.Sandbox.diff)
    patch = _method(_sandbox.Sandbox.patch)
    compare = _method(_sandbox.Sandbox.compare)
    apply = _method(_sandbox.Sandbox.apply)
    sync = _method(_sandbox.Sandbox.sync)
    publish = _method(_sandbox.Sandbox.publish)


list_jobs = _awaited(_job.list_jobs)
list_sandboxes = _awaited(_sandbox.list_sandboxes)
list_snapshots = _awaited(_sandbox.list_snapshots)
remove_snapshot = _awaited(_sandbox.remove_snapshot)


def _to_async(value: Any) -> Any:
    """Gives a result this module's handles."""
    if isinstance(value, _sandbox.Sandbox):
        return Sandbox(value)
    if isinstance(value, _sandbox.Job):
        return Job(value)
    if isinstance(value, _sandbox.Outcome):
        return Outcome(**{**vars(value), "sandbox": _to_async(value.sandbox)})
    if isinstance(value, _sandbox.ExploreResult):
        handles = {"winner": _to_async(value.winner), "outcomes": _to_async(value.outcomes)}
        return ExploreResult(**{**vars(value), **handles})
    return [_to_async(item) for item in value] if isinstance(value, list) else value


def _to_blocking(value: Any, loop: asyncio.AbstractEventLoop) -> Any:
    """Gives an argument the blocking handles, and has its functions run on the loop."""
    if isinstance(value, _Handle):
        return value._blocking
    if isinstance(value, Candidate) and value._fn is not None:
        return Candidate(value._request, _on_loop(value._fn, loop))
    if type(value) in (list, tuple):
        return type(value)(_to_blocking(item, loop) for item in value)
    return _on_loop(value, loop) if callable(value) else value


def _on_loop(fn: Callable[..., object], loop: asyncio.AbstractEventLoop) -> Callable[..., object]:
    async def run(args: list[Any]) -> object:
        result = fn(*_to_async(args))
        return await result if inspect.isawaitable(result) else result

    @functools.wraps(fn)
    def call(*args: Any) -> object:
        # A candidate or scorer ends with its branch's calls, and a listener with the call that it listens to.
        calls = args[0]._daemon.calls if isinstance(args[0], _sandbox.Sandbox) else _cancel.of_thread.get()
        task = asyncio.run_coroutine_threadsafe(run(list(args)), loop)
        with (calls or _cancel.Calls()).watch(task.cancel):
            return task.result()

    return call
