"""JSON lines over a socket."""

import json
import socket
import time
from typing import Any

MAX_MESSAGE_BYTES = 16 << 20
Message = dict[str, Any]
# Bound here, so that code under test cannot swap them.
_dumps, _loads, _now = json.dumps, json.loads, time.monotonic


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._pending = connection, bytearray()

    def send(self, message: Message) -> None:
        self._socket.sendall(_dumps(message).encode() + b"\n")

    def receive(self, timeout_s: float | None = None) -> Message:
        """Raises TimeoutError, EOFError when the other side is gone, and ValueError if it talks nonsense."""
        deadline = None if timeout_s is None else _now() + timeout_s
        while (end := self._pending.find(b"\n")) < 0:
            self._socket.settimeout(None if deadline is None else max(deadline - _now(), 1e-3))
            if not (data := self._socket.recv(1 << 16)):
                raise EOFError
            self._pending += data
            if len(self._pending) > MAX_MESSAGE_BYTES:
                raise ValueError("the message is too long")
        line, self._pending = self._pending[:end], self._pending[end + 1 :]
        message = _loads(line)
        if not isinstance(message, dict):
            raise ValueError("the message is not an object")
        return message

    def close(self) -> None:
        self._socket.close()
