"""Finds the daemon, starts it if need be, and connects to it."""

from __future__ import annotations

import functools
import ipaddress
import json
import os
import socket
import ssl
import subprocess
import tempfile
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import IO, Any

from ._errors import Kosa8Error, parse_error

CONNECT_TIMEOUT = 30
LONGEST_SOCKET_PATH = 100


class Endpoint:
    """The daemon that the environment named when this was made."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        home = os.path.abspath(environ.get("KOSA8_HOME") or os.path.expanduser("~/.kosa8"))
        self._environ = {**environ, "KOSA8_HOME": home}
        self._host = environ.get("KOSA8_HOST", "")
        self._path = os.path.join(home, "daemon.sock")
        self._address: tuple[str, int] | None = None
        self._tls = False
        self.headers = "Host: localhost\r\n"
        if self._host.startswith("unix://"):
            self._path = self._host[len("unix://") :]
        elif self._host:
            self._use_tcp(environ.get("KOSA8_TOKEN", "").strip())

    def _use_tcp(self, token: str) -> None:
        try:
            url = urllib.parse.urlsplit(self._host if "://" in self._host else "//" + self._host)
            if url.scheme not in ("", "http", "https") or not url.hostname or url.username or url.path.strip("/"):
                raise ValueError
            self._tls = url.scheme == "https" or not (url.scheme or _is_loopback(url.hostname))
            self._address = (url.hostname, url.port or (443 if self._tls else 80))
        except ValueError:
            raise Kosa8Error(
                "invalid_argument", "KOSA8_HOST must be http://127.0.0.1:PORT, https://HOST:PORT or unix:///PATH"
            ) from None
        if not self._tls and not _is_loopback(url.hostname):
            raise Kosa8Error("invalid_argument", "KOSA8_HOST would send the token in the clear; use https://")
        if not token:
            raise Kosa8Error("unauthorized", "KOSA8_HOST needs the daemon's token in KOSA8_TOKEN")
        if not token.isprintable():
            raise Kosa8Error("invalid_argument", "KOSA8_TOKEN holds a control character")
        self.headers = f"Host: {url.netloc}\r\nAuthorization: Bearer {token}\r\n"

    def connect(self) -> socket.socket:
        try:
            try:
                return self._dial()
            except (FileNotFoundError, ConnectionRefusedError):
                if self._host:
                    raise
            self.command("daemon", "start")
            return self._dial()
        except OSError as error:
            where = self._host or self._path
            raise Kosa8Error("unavailable", f"cannot reach the daemon at {where}: {error}") from error

    def _dial(self) -> socket.socket:
        if self._address is None:
            return _dial_unix(self._path)
        sock = socket.create_connection(self._address, CONNECT_TIMEOUT)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                sock = self._tls_context.wrap_socket(sock, server_hostname=self._address[0])
            sock.settimeout(None)
        except BaseException:
            sock.close()
            raise
        return sock

    @functools.cached_property
    def _tls_context(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._environ.get("KOSA8_CA_CERT") or None)
        except OSError as error:
            raise Kosa8Error("invalid_argument", f"cannot read KOSA8_CA_CERT: {error}") from error

    def start(self, args: Sequence[str], stderr: IO[bytes] | int) -> subprocess.Popen[bytes]:
        """Starts the kosa8 command, for what only it can do."""
        program = self._environ.get("KOSA8_BIN") or "kosa8"
        try:
            return subprocess.Popen(
                [program, *args], env=self._environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr
            )
        except ValueError as error:
            raise Kosa8Error("invalid_argument", str(error)) from None
        except OSError as error:
            raise Kosa8Error(
                "unavailable", f"cannot run {program}: {error.strerror}; put kosa8 on PATH, or set KOSA8_BIN"
            ) from error

    def command(self, *args: str) -> Any:
        """Runs the kosa8 command, and returns its JSON."""
        with self.start(["--json", *args], subprocess.PIPE) as process:
            try:
                stdout, stderr = process.communicate()
            finally:
                process.terminate()  # unlike a kill, it lets an apply end in good order
        trouble = f"kosa8 {args[0]} failed: {stderr.decode(errors='replace').strip()[-2000:]}"
        if process.returncode != 0:
            raise parse_error(stdout, trouble)
        try:
            return json.loads(stdout)
        except ValueError:
            raise Kosa8Error("unavailable", trouble) from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _dial_unix(path: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(None)
        if len(os.fsencode(path)) <= LONGEST_SOCKET_PATH:
            sock.connect(path)
        else:
            with tempfile.TemporaryDirectory(prefix="kosa8-", dir="/tmp") as short:
                os.symlink(os.path.abspath(path), short + "/sock")
                sock.connect(short + "/sock")
    except BaseException:
        sock.close()
        raise
    return sock
