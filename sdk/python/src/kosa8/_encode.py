"""Turns arguments into the daemon's JSON. The daemon checks their values."""

from __future__ import annotations

import json
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from ._errors import ErrorCode, Kosa8Error

T = TypeVar("T")


def request(body: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(present(body), allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise Kosa8Error("invalid_argument", f"an argument has the wrong type or value: {error}") from None


def present(body: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what is unset, which a daemon that predates the field would refuse."""
    return {key: value for key, value in body.items() if value is not None}


def segment(name: str, if_blank: ErrorCode) -> str:
    """Escapes a name for a URL. One that is only dots and slashes would mean something else there, however escaped."""
    if not isinstance(name, str):
        raise Kosa8Error("invalid_argument", f"a name must be a str, not {type(name).__name__}")
    if not name.strip("./"):
        raise Kosa8Error(if_blank, f"nothing can be named {name!r}")
    return urllib.parse.quote(name, safe="", errors="replace")


def milliseconds(seconds: float | None) -> float | None:
    if seconds is None:
        return None
    if not isinstance(seconds, (int, float)):
        raise Kosa8Error("invalid_argument", f"{seconds!r} is not a number of seconds")
    return seconds * 1000


def environment(env: Mapping[str, str] | None) -> list[str] | None:
    if env is None:
        return None
    if not isinstance(env, Mapping):
        raise Kosa8Error("invalid_argument", "env must map names to values")
    for key, value in env.items():
        if not isinstance(key, str) or "=" in key or not isinstance(value, str):
            raise Kosa8Error("invalid_argument", f"the variable {key!r} needs a name without = and a str as its value")
    return [f"{key}={value}" for key, value in env.items()]


def items(name: str, given: Sequence[T]) -> Sequence[T]:
    if not isinstance(given, (list, tuple)):
        raise Kosa8Error("invalid_argument", f"{name} must be a list")
    return given


def texts(name: str, given: Sequence[str]) -> list[str]:
    """Refuses one str, which would pass for a list of its letters."""
    if not isinstance(given, (list, tuple)) or not all(isinstance(item, str) for item in given):
        raise Kosa8Error("invalid_argument", f"{name} must be a list of str")
    return list(given)


def contents(data: str | bytes) -> bytes:
    if isinstance(data, (bytes, bytearray, memoryview)):
        return bytes(data)
    if not isinstance(data, str):
        raise Kosa8Error("invalid_argument", f"the data must be str or bytes, not {type(data).__name__}")
    try:
        return data.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise Kosa8Error("invalid_argument", f"the text cannot be written as UTF-8: {error}") from None
