"""Creates application entities and opens outgoing associations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pynetdicom import AE, build_context
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from agent import PRODUCT, get_version
from agent.config import NodeConfig, PeerConfig
from agent.network.dimse.pynetdicom_patches import OUTGOING_HANDLERS, PDU_BYTES, suppressed_logging
from agent.network.interfaces import RefusedError, TransferAbortedError, UnreachableError
from agent.network.tls import create_mutual_tls_context

IMPLEMENTATION_UID = "2.25.181529404185742367420397116035519283642"


def create_application_entity(ae_title: str, timeout_seconds: float) -> AE:
    """Return an AE with this product's identity, and its ACSE, DIMSE and network timeouts set."""
    ae = AE(ae_title)
    ae.implementation_class_uid = IMPLEMENTATION_UID
    ae.implementation_version_name = f"{PRODUCT}_{get_version()}"[:16]
    ae.maximum_pdu_size = PDU_BYTES
    ae.acse_timeout = ae.dimse_timeout = ae.network_timeout = timeout_seconds
    ae.connection_timeout = min(timeout_seconds, 5)
    return ae


def send_c_echo(node: NodeConfig, peer: PeerConfig) -> None:
    """Send a C-ECHO to `peer`, and raise `PeerError` unless it succeeds."""
    with open_association(node, peer, [build_context(Verification)]) as association:
        if association.send_c_echo().get("Status") != 0:
            raise RefusedError(f"{peer.ae_title} did not answer the C-ECHO with success")


@contextmanager
def open_association(
    node: NodeConfig, peer: PeerConfig, contexts: Sequence[PresentationContext], **options: Any
) -> Iterator[Association]:
    """Yield an established association with `peer`, and release it on exit.

    `options` go to `AE.associate`, except `handlers`, which lists additional event handlers.
    """
    with suppressed_logging:
        association = _request_association(node, peer, contexts, **options)
        try:
            yield association
        except RuntimeError:
            if association.is_established:
                raise
            raise TransferAbortedError(f"{_format_peer(peer)} aborted the association") from None
        finally:
            association.release()


def _format_peer(peer: PeerConfig) -> str:
    return f"{peer.ae_title} at {peer.host}:{peer.port}"


def _request_association(
    node: NodeConfig, peer: PeerConfig, contexts: Sequence[PresentationContext], **options: Any
) -> Association:
    tls_arguments = (
        (create_mutual_tls_context(node.tls, server=False), peer.host)
        if peer.tls and node.tls
        else None
    )
    handlers = [*OUTGOING_HANDLERS, *options.pop("handlers", ())]
    peer_label = _format_peer(peer)
    try:
        association = create_application_entity(node.ae_title, peer.timeout_seconds).associate(
            peer.host,
            peer.port,
            list(contexts),
            peer.ae_title,
            PDU_BYTES,
            tls_args=tls_arguments,
            evt_handlers=handlers,
            **options,
        )
    except OSError as error:
        raise UnreachableError(f"{peer_label} cannot be reached: {error.strerror}") from None
    if association.is_rejected:
        reason = getattr(association.acceptor.primitive, "reason_str", "no reason given")
        raise UnreachableError(f"{peer_label} rejected the association: {reason}")
    if not association.is_established:
        all_contexts_rejected = association.rejected_contexts and not association.accepted_contexts
        raise UnreachableError(
            f"{peer_label} {'accepted no presentation context' if all_contexts_rejected else 'does not answer'}"
        )
    return association
