"""The HTTP client for DICOMweb: credentials, TLS, and the mapping of statuses to errors."""

import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from pydicom import Dataset

from agent import PRODUCT, get_version
from agent.config import NodeConfig, PeerConfig, TlsConfig
from agent.dicom.lenient_parsing import lenient_parsing
from agent.network.interfaces import (
    GatewayError,
    RefusedError,
    TransferAbortedError,
    UnreachableError,
)
from agent.network.tls import create_client_tls_context
from cadcore.errors import InputError

DICOM_JSON = "application/dicom+json"
_MAX_JSON_BYTES = 64 * 1024**2
_UNAVAILABLE_STATUSES = (408, 429, 502, 503, 504)


@contextmanager
def open_client(node: NodeConfig, peer: PeerConfig) -> Iterator[httpx.Client]:
    """Yield a client for `peer`. Secrets are read on each call, so a new token needs no restart."""
    assert peer.url is not None
    try:
        tls_context = _get_tls_context(peer.authority, node.tls if peer.tls else None)
        token, credentials = (
            file and file.read_text().strip() for file in (peer.token_file, peer.credentials_file)
        )
    except (OSError, InputError, UnicodeError) as error:
        raise UnreachableError(
            f"`token_file`, `credentials_file` or a TLS file of {peer.ae_title} cannot be read ({type(error).__name__})"
        ) from None
    if token and not (token.isascii() and token.isprintable()):
        raise UnreachableError(
            f"`token_file` of {peer.ae_title} must contain only the token, in printable ASCII"
        )
    with httpx.Client(
        base_url=peer.url,
        auth=credentials.partition(":")[::2] if credentials else None,
        headers={
            "User-Agent": f"{PRODUCT}/{get_version()}",
            # An uncompressed response cannot expand beyond the size limits.
            "Accept-Encoding": "identity",
            **({"Authorization": f"Bearer {token}"} if token else {}),
        },
        verify=tls_context,
        timeout=peer.timeout_seconds,
        trust_env=False,
    ) as client:
        yield client


@cache
def _get_tls_context(authority: Path | None, client_tls: TlsConfig | None) -> ssl.SSLContext:
    """Return a cached context, since loading the system's CAs takes longer than a query."""
    return create_client_tls_context(authority, client_tls)


@contextmanager
def send_request(
    client: httpx.Client, peer_name: str, method: str, path: str, **options: Any
) -> Iterator[httpx.Response]:
    """Yield the streamed response, or raise `PeerError`.

    No error message contains the URL, since a query includes a Patient ID.
    """
    try:
        with client.stream(method, path, **options) as response:
            if response.status_code in _UNAVAILABLE_STATUSES:
                is_gateway_error = response.status_code in (502, 504)
                error_type = GatewayError if is_gateway_error else UnreachableError
                raise error_type(f"{peer_name} is busy or down (HTTP {response.status_code})")
            if response.status_code in (401, 403):
                raise RefusedError(
                    f"{peer_name} does not accept the node's credentials (HTTP {response.status_code})"
                )
            yield response
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise UnreachableError(
            f"{peer_name} cannot be reached: {error or 'it does not answer'}"
        ) from None
    except httpx.HTTPError as error:
        raise TransferAbortedError(
            f"{peer_name} closed the connection, or did not answer in time ({type(error).__name__})"
        ) from None


def read_json_datasets(response: httpx.Response, peer_name: str) -> list[Dataset]:
    """Parse a DICOM JSON `response`, up to the size limit. `peer_name` is for error messages."""
    content = bytearray()
    for chunk in response.iter_raw():
        content += chunk
        if len(content) > _MAX_JSON_BYTES:
            raise TransferAbortedError(
                f"{peer_name} sent a response of over {_MAX_JSON_BYTES >> 20} MiB"
            )
    try:
        parsed = json.loads(content or b"[]")
        with lenient_parsing:
            return [
                Dataset.from_json(item, lambda *_: None)
                for item in (parsed if isinstance(parsed, list) else [parsed])
            ]
    except Exception:  # pydicom raises many exception types for malformed JSON.
        raise TransferAbortedError(f"{peer_name} did not answer in DICOM JSON") from None
