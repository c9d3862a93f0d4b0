"""A daemon that follows a script, for what the real one cannot be made to do on cue."""

import json
import os
import socket
import struct
import tempfile
import threading
import unittest
from pathlib import Path
from unittest import mock

from kosa8 import Kosa8Error

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"


class Peer:
    def __init__(self, sock):
        self.sock = sock
        self.reader = sock.makefile("rb")
        self.head = b"".join(iter(self.reader.readline, b"\r\n")).decode()
        self.request = None
        if "Upgrade: kosa8-stream" in self.head:
            sock.sendall(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
            self.request = json.loads(self.receive()[1])

    def receive(self):
        kind, length = struct.unpack(">cI", self.reader.read(5))
        return kind.decode(), self.reader.read(length)

    def send(self, kind, payload):
        data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.sock.sendall(struct.pack(">cI", kind.encode(), len(data)) + data)


class Case(unittest.TestCase):
    def new_home(self, **env):
        """Its path is too long for a socket's address."""
        folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.addCleanup(folder.cleanup)
        os.symlink(".", os.path.join(folder.name, "h" * 110))
        self.setenv(**{"KOSA8_HOME": os.path.join(folder.name, "h" * 110), "KOSA8_HOST": "", **env})
        return folder.name

    def new_folder(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return folder.name

    def setenv(self, **env):
        patch = mock.patch.dict(os.environ, env)
        patch.start()
        self.addCleanup(patch.stop)

    def fake(self, script):
        """Runs script on each streamed call. Any other call finds a sandbox."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self.new_home(KOSA8_BIN="false") + "/daemon.sock")
        listener.listen()
        failures = []

        def serve(sock):
            try:
                peer = Peer(sock)
                with sock, peer.reader:
                    if peer.request is not None:
                        return script(peer)
                    info = dict.fromkeys(["name", "state", "parent", "image", "created"], "web")
                    body = json.dumps({**info, "cpus": 1, "memory_bytes": 1, "disk_bytes": 1, "ports": []})
                    sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + body.encode())
            except Exception as error:
                failures.append(error)

        def accept():
            with listener:
                while (sock := listener.accept()[0]).recv(1, socket.MSG_PEEK):
                    threading.Thread(target=serve, args=(sock,), daemon=True).start()
                sock.close()

        def stop():
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(listener.getsockname())
            self.assertEqual(failures, [])

        threading.Thread(target=accept, daemon=True).start()
        self.addCleanup(stop)

    def fails(self, code, call, *args, **options):
        with self.assertRaises(Kosa8Error) as caught:
            call(*args, **options)
        self.assertEqual(caught.exception.code, code, caught.exception.message)
        return caught.exception
