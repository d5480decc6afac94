"""TLS contexts for the DICOM, DICOMweb and HL7 connections."""

import socket
import ssl
from pathlib import Path
from typing import Any

from agent.config import TlsConfig
from cadcore.errors import InputError


class _DeferredHandshakeContext(ssl.SSLContext):
    """Defers the handshake to the connection's thread, so an idle client cannot block the listener."""

    def wrap_socket(self, sock: socket.socket, *_: Any, **__: Any) -> ssl.SSLSocket:
        return super().wrap_socket(sock, server_side=True, do_handshake_on_connect=False)


def create_mutual_tls_context(tls: TlsConfig, server: bool) -> ssl.SSLContext:
    """Return a server or client context that requires a certificate signed by `tls.authority`."""
    try:
        context = (
            _DeferredHandshakeContext(ssl.PROTOCOL_TLS_SERVER)
            if server
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        context.load_verify_locations(tls.authority)
        context.load_cert_chain(tls.certificate, tls.key)
    except OSError as error:
        raise InputError(
            f"the TLS certificate {tls.certificate}, key {tls.key} or authority {tls.authority} "
            f"cannot be loaded: {error}"
        ) from None
    context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_2
    return context


def create_client_tls_context(
    authority: Path | None, client_tls: TlsConfig | None
) -> ssl.SSLContext:
    """Return a context that trusts `authority`, or the system's CAs if that is None.

    It presents the certificate of `client_tls`, if given, to a server that requests one.
    """
    try:
        context = ssl.create_default_context(cafile=authority)
        if client_tls:
            context.load_cert_chain(client_tls.certificate, client_tls.key)
    except OSError as error:
        paths = [authority, client_tls.certificate, client_tls.key] if client_tls else [authority]
        raise InputError(
            f"the TLS certificate, key or authority cannot be loaded "
            f"({', '.join(str(path) for path in paths if path)}): {error}"
        ) from None
    return context
