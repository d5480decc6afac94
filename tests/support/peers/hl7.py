"""A reporting system and a registration system on loopback, written without the product's HL7 code."""

import socket
import socketserver
import threading
from contextlib import suppress
from itertools import count

from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message

from agent.demo.archive import LOOPBACK, find_free_port

_CONTROL_IDS = count(1)


def validate_message(text):
    """Validate `text` with hl7apy, an independent implementation, and return it."""
    assert parse_message(text, VALIDATION_LEVEL.STRICT, force_validation=True).validate()
    return text


def get_fields(text, name):
    """Return the fields of each segment called `name`, indexed by field number."""
    lines = [line.split("|") for line in text.split("\r") if line.startswith(name)]
    # MSH-1 is the field separator itself, so the fields of MSH are shifted by one.
    prefix = [name] if name == "MSH" else []
    return [[*prefix, *line, *[""] * 40] for line in lines]


def read_frames(connection):
    buffer = b""
    while chunk := connection.recv(65536):
        *frames, buffer = (buffer + chunk).split(b"\x1c\r")
        yield from (frame.removeprefix(b"\x0b").decode() for frame in frames)


def make_ack(text, code="AA", control_id=None, cause="", end="\r"):
    acknowledgement = f"MSA|{code}|{control_id or get_fields(text, 'MSH')[0][10]}|{cause}"
    return f"\x0bMSH|^~\\&|RIS||||20270101||ACK|1|P|2.5.1{end}{acknowledgement}{end}\x1c\r".encode(
        "latin-1"
    )


class Ris:
    """Each entry of `script` answers one message, with the pieces to send. After them it accepts."""

    def __init__(self, *script, tls=None):
        self.port, self.script, self.received, self._tls = find_free_port(), list(script), [], tls

    def get_settings(self, **overrides):
        return {"destinations": [{"name": "RIS", "host": LOOPBACK, "port": self.port, **overrides}]}

    def __enter__(self):
        ris = self

        class MllpRequestHandler(socketserver.BaseRequestHandler):
            def handle(self):
                self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with suppress(OSError):
                    connection = (
                        ris._tls.wrap_socket(self.request, True) if ris._tls else self.request
                    )
                    for text in read_frames(connection):
                        ris.received.append(text)
                        for piece in ris.script.pop(0)(text) if ris.script else [make_ack(text)]:
                            connection.sendall(piece)

        self._server = socketserver.ThreadingTCPServer((LOOPBACK, self.port), MllpRequestHandler)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def make_segment(name, **fields):
    """`f3="x"` sets field 3."""
    numbered = {int(key[1:]): value for key, value in fields.items()}
    return "|".join(
        [
            name,
            *(str(numbered.get(field_number, "")) for field_number in range(1, max(numbered) + 1)),
        ]
    )


def make_message(kind, *segments, character_set=""):
    header = f"MSH|^~\\&|EHR|GENERAL|||20270101||{kind}|{next(_CONTROL_IDS)}|P|2.5.1||||||{character_set}"
    return "\r".join([header, *segments]) + "\r"


def send_messages(port, *messages, validate=True):
    """Send all `messages` at once on one connection, and return the acknowledgements."""
    encoded = [message.encode() if isinstance(message, str) else message for message in messages]
    with socket.create_connection((LOOPBACK, port), 30) as connection:
        connection.sendall(b"".join(b"\x0b" + message + b"\x1c\r" for message in encoded))
        return [
            validate_message(text) if validate else text
            for _, text in zip(messages, read_frames(connection), strict=False)
        ]


def get_ack_codes(acknowledgements):
    return [get_fields(text, "MSA")[0][1] for text in acknowledgements]
