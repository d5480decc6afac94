"""The sd_notify protocol: readiness, the watchdog, and stopping."""

import contextlib
import os
import socket


def notify_systemd(message: str) -> None:
    """Send `message` to `NOTIFY_SOCKET` if that is set. Errors are ignored."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection,
            contextlib.suppress(OSError),
        ):
            connection.sendto(
                message.encode(), "\0" + address[1:] if address[0] == "@" else address
            )
