"""Calls the daemon's HTTP API, with one connection for each call."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from . import _cancel, _encode
from ._endpoint import Endpoint
from ._errors import Kosa8Error, parse_error
from ._stream import Stream

T = TypeVar("T")
LOCAL_IMAGES = ("oci:", "oci-archive:", "docker-archive:")


class Daemon:
    """Its calls can be cancelled together. It is safe for concurrent use."""

    def __init__(self, endpoint: Endpoint | None = None) -> None:
        self.endpoint = endpoint or Endpoint(os.environ)
        self.calls = _cancel.Calls()

    def call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        data = b"" if body is None else _encode.request(body)
        headers = f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n"
        with self._open(method, path, headers, data) as (_, response):
            with self._io():
                answer = response.read()
            if response.status == 200:
                with contextlib.suppress(ValueError):
                    return json.loads(answer)
            raise _refusal(response, answer)

    @contextlib.contextmanager
    def stream(
        self, path: str, body: Mapping[str, Any], handlers: Mapping[bytes, Callable[[bytes], object]] | None = None
    ) -> Iterator[Stream]:
        """Starts a streamed call. Leaving the block early cancels it, and waits for the daemon to clean up."""
        request = _encode.request(body)
        with self._open("POST", path, "Connection: Upgrade\r\nUpgrade: kosa8-stream\r\n", b"") as (sock, response):
            if response.status != 101:
                with self._io():
                    raise _refusal(response, response.read())
            stream = Stream(sock, response.fp, handlers or {}, self._lost)
            try:
                stream.send(b"Q", request)
                yield stream
            finally:
                stream.stop()

    def with_image(self, ref: str | None, call: Callable[[str | None], T]) -> T:
        """Has the kosa8 command fetch what the daemon cannot: local files, and images that need Docker's logins."""
        if not (isinstance(ref, str) and ref.startswith(LOCAL_IMAGES)):
            try:
                return call(ref)
            except Kosa8Error as error:
                if error.code != "unauthorized" or not ref:
                    raise
        return call(self.endpoint.command("image", "pull", "--", ref)["digest"])

    @contextlib.contextmanager
    def _open(
        self, method: str, path: str, headers: str, body: bytes
    ) -> Iterator[tuple[socket.socket, http.client.HTTPResponse]]:
        if self.calls.canceled:
            raise self._lost(None)
        with self.endpoint.connect() as sock, http.client.HTTPResponse(sock) as response:

            def hang_up() -> None:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)  # below TLS, which another thread is using

            with self.calls.watch(hang_up), (_cancel.of_thread.get() or _cancel.Calls()).watch(hang_up):
                with self._io():
                    # A daemon that refuses a request may stop reading it, and its answer says why.
                    with contextlib.suppress(ConnectionError):
                        sock.sendall(
                            f"{method} {path} HTTP/1.1\r\n{self.endpoint.headers}{headers}\r\n".encode() + body
                        )
                    response.begin()
                yield sock, response

    @contextlib.contextmanager
    def _io(self) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException) as error:
            raise self._lost(error) from error

    def _lost(self, cause: Exception | None) -> Kosa8Error:
        if self.calls.canceled:
            return Kosa8Error("canceled", "explore no longer waits for this function")
        return Kosa8Error("unavailable", f"the connection to the daemon was lost: {cause or 'it hung up'}")


def _refusal(response: http.client.HTTPResponse, body: bytes) -> Kosa8Error:
    return parse_error(body, f"the answer, with HTTP status {response.status}, is not a kosa8 daemon's")
