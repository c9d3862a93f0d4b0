"""What an explore tries."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Union

from . import _encode
from ._errors import Kosa8Error


class Candidate:
    """One approach to try. Make it with shell or call."""

    def __init__(self, _request: Mapping[str, Any], _fn: Callable[[Any], object] | None) -> None:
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
    def call(label: str, fn: Callable[[Any], object], *, timeout_s: float | None = None) -> Candidate:
        """A function, given the live Sandbox on a thread of its own. It is ok if it returns, whatever the value.

        The env and cwd of explore do not reach its calls of exec.
        """
        if not callable(fn):
            raise Kosa8Error("invalid_argument", f"the candidate {label!r} needs a function")
        return Candidate({"label": label, "callback": True, "timeout_ms": _encode.milliseconds(timeout_s)}, fn)


Approach = Union[str, Candidate, Callable[[Any], object]]


def listed(given: Approach | Sequence[Approach]) -> list[Candidate]:
    """Takes one or many. A bare function is labelled with its name."""
    if isinstance(given, (str, Candidate)) or callable(given):
        return [_candidate(given)]
    return [_candidate(each) for each in given]


def _candidate(given: Approach) -> Candidate:
    if isinstance(given, Candidate):
        return given
    if callable(given):
        name = getattr(given, "__name__", "")
        return Candidate.call(name[:60] if name.isidentifier() else "", given)
    return Candidate.shell("", given)
