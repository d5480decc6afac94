"""A destination over STOW-RS. Each object is sent in its own request, and so has its own status."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress

import httpx
from pydicom import Dataset

from agent.config import NodeConfig, PeerConfig
from agent.dicom.elements import get_text, get_value, iter_items
from agent.network.dicomweb.client import DICOM_JSON, open_client, read_json_datasets, send_request
from agent.network.interfaces import (
    FILE_MISSING,
    CommitmentCallback,
    Payload,
    Refused,
    RefusedError,
    SendCallback,
    Stored,
    TransferAbortedError,
    allow_send,
)

# DICOM's "duplicate instance", and the code that Azure has for it.
_DUPLICATE_FAILURE_REASONS = (0x0111, 0xB00E)


class StowDestination:
    """A `Destination` over STOW-RS."""

    def __init__(self, node: NodeConfig, peer: PeerConfig) -> None:
        self.name, self.outputs, self._node, self._peer = peer.ae_title, peer.outputs, node, peer

    def check(self) -> str:
        """Verify that the endpoint exists, by posting a request with no instance."""
        with (
            open_client(self._node, self._peer) as client,
            self._post_instances(client, []) as response,
        ):
            # Servers reject an empty request with various statuses, so only these are failures.
            if response.is_redirect or response.status_code in (404, 405):
                raise RefusedError(
                    f"{self.name} answered an empty store with HTTP {response.status_code}"
                )
        return "it answers STOW-RS; nothing was stored"

    def send(
        self, payloads: Sequence[Payload], may_send: SendCallback = allow_send
    ) -> Iterator[Stored | Refused]:
        """Post each payload, and yield its outcome."""
        with open_client(self._node, self._peer) as client:
            for payload in payloads:
                if payload.media_type != "application/dicom":
                    yield Refused(f"{self.name} does not accept {payload.media_type}")
                elif not payload.path.exists():
                    yield FILE_MISSING
                elif not may_send(payload):
                    return
                else:
                    with self._post_instances(client, [payload.path.read_bytes()]) as response:
                        outcome = self._parse_response(response, payload)
                    yield outcome

    def request_commitment(
        self, payloads: Sequence[Payload], on_commitment: CommitmentCallback
    ) -> None:
        """Not supported: `send` never yields an outcome with `awaits_commitment`."""
        raise AssertionError("STOW-RS has no storage commitment")

    def _post_instances(
        self, client: httpx.Client, files: Sequence[bytes]
    ) -> AbstractContextManager[httpx.Response]:
        boundary = secrets.token_hex(16)
        part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        body = (
            b"".join(part_header + file + b"\r\n" for file in files)
            + f"--{boundary}--\r\n".encode()
        )
        headers = {
            "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}',
            "Accept": DICOM_JSON,
        }
        return send_request(client, self.name, "POST", "studies", content=body, headers=headers)

    def _parse_response(self, response: httpx.Response, payload: Payload) -> Stored | Refused:
        status, body = response.status_code, Dataset()
        with suppress(TransferAbortedError):
            body = next(iter(read_json_datasets(response, self.name)), body)
        for failure in (
            *iter_items(body, "FailedSOPSequence"),
            *iter_items(body, "OtherFailuresSequence"),
        ):
            if (reason := get_value(failure, "FailureReason")) in _DUPLICATE_FAILURE_REASONS:
                return Stored()
            reason_text = f", for reason {reason:04X}" if isinstance(reason, int) else ""
            return Refused(f"{self.name} answered the store with HTTP {status}{reason_text}")
        stored_uids = [
            get_text(item, "ReferencedSOPInstanceUID")
            for item in iter_items(body, "ReferencedSOPSequence")
        ]
        # A proxy's login page also has status 200.
        is_html = "html" in response.headers.get("content-type", "")
        if (status in (200, 202) and payload.sop_uid in stored_uids) or (
            status == 200 and not (stored_uids or is_html)
        ):
            return Stored()
        return Refused(
            f"{self.name} answered the store with HTTP {status}, and did not list the object",
            may_be_stored=not response.is_client_error,
        )
