"""The Storage SCP: association negotiation, C-STORE and storage commitment reports."""

import errno
import io
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any
from weakref import WeakKeyDictionary

from pydicom import Dataset, uid
from pydicom.filereader import read_dataset
from pynetdicom import ALL_TRANSFER_SYNTAXES, build_context, evt, register_uid
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StorageCommitmentPushModel,
    Verification,
    uid_to_service_class,
)

from agent.config import Config, PeerConfig
from agent.dicom.elements import get_text
from agent.dicom.lenient_parsing import lenient_parsing
from agent.dicom.sop_classes import (
    ANNOTATION_CLASSES,
    CT_CLASSES,
    DECODABLE_SYNTAXES,
    LABEL_MAP_STORAGE,
)
from agent.network.dimse.access_control import (
    AllowlistServer,
    AssociationLimiter,
    is_address_allowed,
)
from agent.network.dimse.associations import IMPLEMENTATION_UID, create_application_entity
from agent.network.dimse.pynetdicom_patches import (
    configure_socket,
    encode_file_header,
    get_data_set_file,
    limit_message_size,
    log_invalid_pdu,
    patch_ae_title_decoding,
    reject_association,
    run_server,
    serve_store_immediately,
    suppressed_logging,
)
from agent.network.interfaces import AcceptCallback, CommitmentCallback, IncomingObject, SendingPeer
from agent.network.tls import create_mutual_tls_context
from cadcore.errors import InputError

log = logging.getLogger(__name__)

SUCCESS = 0x0000
NOT_AUTHORISED = 0x0124
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000

# The result, source and reason of a rejection, by PS3.8.
_UNKNOWN_CALLER = (1, 1, 3)
_LIMIT_EXCEEDED = (2, 3, 2)

_MAX_FILE_META_BYTES = 1 << 16

if uid_to_service_class(LABEL_MAP_STORAGE) is not StorageServiceClass:
    register_uid(LABEL_MAP_STORAGE, "LabelMapSegmentationStorage", StorageServiceClass)


class StorageScp:
    """The node's DICOM listener.

    `accept` stores each object, and `on_commitment` receives storage commitment reports.
    `on_progress` is called on each poll of the listener thread. `on_release` receives the instance
    count of each study when an association is released.
    """

    def __init__(
        self,
        config: Config,
        accept: AcceptCallback,
        on_commitment: CommitmentCallback,
        on_progress: Callable[[], None] = lambda: None,
        on_release: Callable[[Counter[str]], None] = lambda _: None,
    ) -> None:
        self._on_release = on_release
        self._instance_counts: WeakKeyDictionary[Association, Counter[str]] = WeakKeyDictionary()
        self._config = config
        self._accept = accept
        self._on_commitment = on_commitment
        self._on_progress = on_progress
        self._peers = {peer.ae_title: peer for peer in config.peers if peer.url is None}
        self._limiter = AssociationLimiter(config.node.max_associations)
        self._ae = create_application_entity(config.node.ae_title, config.node.idle_seconds)
        # pynetdicom's limit would also count connections that have not requested an association.
        self._ae.maximum_associations = sys.maxsize
        self._ae.require_called_aet = True
        self._ae.add_supported_context(Verification)

    @contextmanager
    def listen(self) -> Iterator[None]:
        """Serve on `node.host` and `node.port` until the context exits."""
        with suppressed_logging:
            self._server = self._create_server()
            try:
                with run_server(self._server):
                    yield
            finally:
                self._ae.shutdown()

    def _create_server(self) -> AllowlistServer:
        node = self._config.node
        handlers: Any = [
            (evt.EVT_CONN_OPEN, configure_socket),
            (evt.EVT_CONN_OPEN, patch_ae_title_decoding),
            (evt.EVT_FSM_TRANSITION, log_invalid_pdu),
            (evt.EVT_REQUESTED, self._handle_association_request),
            (evt.EVT_FSM_TRANSITION, limit_message_size, [self._config.data_dir]),
            (evt.EVT_FSM_TRANSITION, serve_store_immediately),
            (evt.EVT_C_STORE, self._handle_store),
            (
                evt.EVT_RELEASED,
                lambda event: self._on_release(self._instance_counts.pop(event.assoc, Counter())),
            ),
            (evt.EVT_N_EVENT_REPORT, self._handle_commitment_report),
        ]
        try:
            server = self._ae.make_server(
                (node.host, node.port),
                ssl_context=create_mutual_tls_context(node.tls, server=True) if node.tls else None,
                evt_handlers=handlers,
                server_class=AllowlistServer,
                addresses=[
                    name for peer in self._peers.values() for name in (peer.host, *peer.addresses)
                ],
                on_progress=self._on_progress,
            )
        except OSError as error:
            raise make_listen_error(error, node.host, node.port) from None
        assert isinstance(server, AllowlistServer)
        return server

    def _handle_association_request(self, event: evt.Event) -> None:
        request: Any = event.assoc.requestor.primitive
        address = event.assoc.requestor.address
        peer = self._peers.get(request.calling_ae_title.strip())
        if peer is None:
            cause, rejection = "is not a configured peer", _UNKNOWN_CALLER
        elif not is_address_allowed((peer.host, *peer.addresses), address):
            cause, rejection = "is not at its configured address", _UNKNOWN_CALLER
        elif not self._limiter.try_acquire(event.assoc, peer.ae_title):
            cause, rejection = "has reached its share of node.max_associations", _LIMIT_EXCEEDED
        else:
            if (called_ae_title := request.called_ae_title).strip() != self._config.node.ae_title:
                log.warning(
                    "Rejected %s: it called %r, not this node", peer.ae_title, called_ae_title
                )
            self._server.mark_associated(event.assoc)
            event.assoc.acceptor.supported_contexts = _build_supported_contexts(
                request.presentation_context_definition_list
            )
            return
        log.warning("Rejected %r from %s: it %s", request.calling_ae_title, address, cause)
        reject_association(event.assoc, rejection)

    def _get_peer(self, event: evt.Event) -> PeerConfig:
        return self._peers[event.assoc.requestor.ae_title.strip()]

    def _handle_store(self, event: evt.Event) -> int | Dataset:
        originator = event.request.MoveOriginatorApplicationEntityTitle or ""  # type: ignore[union-attr]
        is_requested = originator.strip() == self._config.node.ae_title
        instance_counts = self._instance_counts.setdefault(event.assoc, Counter())

        def accept_and_count(
            incoming: IncomingObject, sender: SendingPeer, was_requested: bool
        ) -> str:
            instance_counts[study_uid := self._accept(incoming, sender, was_requested)] += 1
            return study_uid

        return handle_c_store(event, self._get_peer(event), is_requested, accept_and_count)

    def _handle_commitment_report(self, event: evt.Event) -> tuple[int, None]:
        return handle_commitment_report(event, self._get_peer(event), self._on_commitment)


class PermissionRefusedError(InputError):
    """The sender's roles do not allow it to store this object."""


def make_listen_error(error: OSError, host: str, port: int) -> InputError:
    """Convert the `error` of binding to `host` and `port` into a message for the operator."""
    cause = "the port is already in use" if error.errno == errno.EADDRINUSE else error.strerror
    return InputError(f"cannot listen on {host}:{port}: {cause}")


def handle_c_store(
    event: evt.Event, peer: PeerConfig, is_requested: bool, accept: AcceptCallback
) -> int | Dataset:
    """Pass the object to `accept`, and return the status. Success means that it is on disk."""
    request: Any = event.request
    try:
        data_set = get_data_set_file(request)
        meta = encode_file_header(
            request.AffectedSOPClassUID,
            request.AffectedSOPInstanceUID,
            event.context.transfer_syntax,
            IMPLEMENTATION_UID,
            peer.ae_title,
        )
        accept(IncomingObject(meta, data_set), peer, is_requested)
    except PermissionRefusedError as error:
        status, cause = NOT_AUTHORISED, str(error)
    except InputError as error:
        status, cause = CANNOT_UNDERSTAND, str(error)
    except OSError as error:
        status, cause = OUT_OF_RESOURCES, error.strerror or str(error)
    else:
        return SUCCESS
    log.warning("Refused an object from %s with status %04X: %s", peer.ae_title, status, cause)
    response = Dataset()
    response.Status, response.ErrorComment = status, cause[:64]
    return response


def read_file_meta(source: IO[bytes]) -> Dataset:
    """Read the File Meta Information of `source`, and leave it positioned at the data set."""
    source.seek(0)
    file = io.BytesIO(source.read(_MAX_FILE_META_BYTES))
    if file.read(132)[128:] != b"DICM":
        raise InputError("not a DICOM file")
    try:
        meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    except Exception:  # pydicom raises many exception types for a corrupt file.
        raise InputError("the file's header is damaged") from None
    source.seek(file.tell())
    return meta


@lenient_parsing
def to_incoming_object(sender: str, file: IO[bytes]) -> IncomingObject:
    """Give `file` the header that C-STORE would, which identifies `sender` after a crash."""
    meta = read_file_meta(file)
    sop_class, sop_uid, syntax = [
        get_text(meta, name)[:64]
        for name in ("MediaStorageSOPClassUID", "MediaStorageSOPInstanceUID", "TransferSyntaxUID")
    ]
    if sop_class in (*CT_CLASSES, *ANNOTATION_CLASSES) and syntax not in DECODABLE_SYNTAXES:
        raise InputError(
            f"its transfer syntax, {uid.UID(syntax).name or 'unnamed'}, cannot be decoded"
        )
    return IncomingObject(
        encode_file_header(sop_class, sop_uid, syntax, IMPLEMENTATION_UID, sender), file
    )


def handle_commitment_report(
    event: evt.Event, peer: PeerConfig, on_commitment: CommitmentCallback
) -> tuple[int, None]:
    """Pass the UIDs in a storage commitment N-EVENT-REPORT to `on_commitment`."""
    report = event.event_information
    committed_uids, failed_uids = (
        [str(item.ReferencedSOPInstanceUID) for item in report.get(sequence, ())]
        for sequence in ("ReferencedSOPSequence", "FailedSOPSequence")
    )
    on_commitment(peer.ae_title, committed_uids, failed_uids)
    return SUCCESS, None


def _build_supported_contexts(proposed: Iterable[PresentationContext]) -> list[PresentationContext]:
    """Return the supported contexts among `proposed`. Copying all SOP classes would take 100 ms."""
    contexts = []
    for sop_class in {context.abstract_syntax for context in proposed if context.abstract_syntax}:
        if sop_class in CT_CLASSES or sop_class in ANNOTATION_CLASSES:
            contexts.append(build_context(sop_class, list(DECODABLE_SYNTAXES)))
        elif sop_class == StorageCommitmentPushModel:
            contexts.append(build_context(sop_class))
            contexts[-1].scu_role = contexts[-1].scp_role = True
        elif sop_class == Verification or uid_to_service_class(sop_class) is StorageServiceClass:
            contexts.append(
                build_context(sop_class, [uid.ExplicitVRLittleEndian, *ALL_TRANSFER_SYNTAXES])
            )
    return contexts or [build_context(Verification)]
