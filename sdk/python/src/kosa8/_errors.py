"""The one error type."""

from __future__ import annotations

import json
from typing import Literal

ErrorCode = Literal[
    "invalid_argument",
    "not_found",
    "already_exists",
    "wrong_state",
    "conflict",
    "unauthorized",
    "forbidden",
    "resource_exhausted",
    "corrupt",
    "incompatible",
    "unavailable",
    "guest_failed",
    "timeout",
    "canceled",
    "internal",
]


class Kosa8Error(Exception):
    """A failure of kosa8, with the code that every front end gives it. A command that fails is not one."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


def parse_error(body: bytes, otherwise: str) -> Kosa8Error:
    try:
        error = json.loads(body)["error"]
        return Kosa8Error(error["code"], error["message"])
    except (ValueError, KeyError, TypeError):
        return Kosa8Error("unavailable", otherwise)


def host_error(error: OSError) -> Kosa8Error:
    """Classifies a failure to read one of the caller's files."""
    if isinstance(error, FileNotFoundError):
        return Kosa8Error("not_found", str(error))
    return Kosa8Error("forbidden" if isinstance(error, PermissionError) else "invalid_argument", str(error))
