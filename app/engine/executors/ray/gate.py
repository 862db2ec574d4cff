"""A port that lets one caller in, the first who knows a secret, and then closes."""

import contextlib
import hmac
import socket

SECRET_BYTES = 32
_SECONDS_TO_SPEAK = 5


def listen(address: str) -> socket.socket:
    """On a free port of this address alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family)


def admit(listener: socket.socket, secret: bytes) -> socket.socket:
    """Reads the secret and no further, so what follows is left for the worker."""
    with listener:
        while True:
            caller, _ = listener.accept()
            with contextlib.suppress(OSError):
                if hmac.compare_digest(_read_secret(caller), secret):
                    caller.settimeout(None)
                    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return caller
            caller.close()


def _read_secret(caller: socket.socket) -> bytes:
    caller.settimeout(_SECONDS_TO_SPEAK)
    said = b""
    while len(said) < SECRET_BYTES and (more := caller.recv(SECRET_BYTES - len(said))):
        said += more
    return said
