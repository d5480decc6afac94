"""A DICOMweb archive on loopback, which tests script by overriding a method."""

import email
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import pydicom

from agent.demo.archive import LOOPBACK, MemoryArchive
from tests.support.dicom.files import encode_file

MULTIPART = 'multipart/related; type="application/dicom"; boundary=edge-7f3a'
_LEVELS = {"studies": "STUDY", "series": "SERIES", "instances": "IMAGE"}


class HttpResponse(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = (("Content-Type", "application/dicom+json; charset=utf-8"),)
    # It closes the connection halfway through the body.
    is_truncated: bool = False


def encode_multipart(files):
    opening = b"--edge-7f3a\r\nContent-Type: application/dicom\r\n\r\n"
    return b"".join(opening + file + b"\r\n" for file in files) + b"--edge-7f3a--\r\n"


def make_failure_response(status, reason):
    item = {"00081197": {"vr": "US", "Value": [reason]}}
    return HttpResponse(status, json.dumps({"00081198": {"vr": "SQ", "Value": [item]}}).encode())


def make_dicomweb_settings(node, url=None, **settings):
    """Return the node's settings for a PACS without DIMSE, and a scanner that sends."""
    url = url or f"http://{LOOPBACK}:{node.pacs.port}/root"
    return {
        "pacs": {"host": "", "url": url, "roles": ["archive", "destination"], **settings},
        "peers": [{"ae_title": "CT", "host": LOOPBACK, "roles": ["sender"]}],
    }


class WebArchive(MemoryArchive):
    tls = None

    def __enter__(self):
        archive, self.requests, self.stores = self, [], []

        class DicomWebRequestHandler(BaseHTTPRequestHandler):
            def do_GET(self):
                archive.requests.append(self.headers)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if response := archive.handle_request(
                    self.command, urlsplit(self.path), self.headers, body
                ):
                    self.send_response(response.status)
                    for header in (*response.headers, ("Content-Length", len(response.body))):
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(
                        response.body[: len(response.body) // 2 if response.is_truncated else None]
                    )

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((LOOPBACK, self.port), DicomWebRequestHandler)
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def handle_request(self, method, url, headers, body):
        if method == "POST":
            heading = f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode()
            if not (parts := email.message_from_bytes(heading + body)).is_multipart():
                return HttpResponse(400)
            return self.handle_stow(
                pydicom.dcmread(io.BytesIO(parts.get_payload(0).get_payload(decode=True)))
            )
        path, query, keys = url.path.split("/")[2:], parse_qs(url.query), pydicom.Dataset()
        offset, limit = (int(query.pop(name, [0])[0]) for name in ("offset", "limit"))
        values = dict.fromkeys(query.pop("includefield", ()), "")
        values |= dict(zip(("StudyInstanceUID", "SeriesInstanceUID"), path[1::2], strict=False))
        for keyword, value in (
            values | {name: matches[0] for name, matches in query.items()}
        ).items():
            setattr(keys, keyword, value)
        if len(path) % 2:
            return self.search(_LEVELS[path[-1]], keys, offset, limit)
        return self.handle_wado(self.find_matches(keys))

    def search(self, level, keys, offset, limit):
        keys.QueryRetrieveLevel = level
        matches = [match for _, match in MemoryArchive.find(self, SimpleNamespace(identifier=keys))]
        page = [match.to_json_dict() for match in matches[offset : offset + limit]]
        return HttpResponse(200, json.dumps(page).encode()) if page else HttpResponse(204)

    def handle_wado(self, datasets):
        return HttpResponse(
            200, encode_multipart(map(encode_file, datasets)), (("Content-Type", MULTIPART),)
        )

    def handle_stow(self, dataset):
        self.add([dataset])
        self.stores.append(dataset.SOPInstanceUID)
        item = {"00081155": {"vr": "UI", "Value": [dataset.SOPInstanceUID]}}
        return HttpResponse(200, json.dumps({"00081199": {"vr": "SQ", "Value": [item]}}).encode())
