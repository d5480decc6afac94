"""The Storage SCU and Storage Commitment SCU."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from pydicom import Dataset, uid
from pynetdicom import build_context, evt
from pynetdicom.association import Association
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StorageCommitmentPushModel,
    StorageCommitmentPushModelInstance,
    Verification,
)
from pynetdicom.status import code_to_category

from agent.config import NodeConfig, PeerConfig
from agent.dicom.sop_classes import RESULT_CLASSES
from agent.network.dimse.associations import open_association
from agent.network.dimse.storage_scp import handle_commitment_report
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

SENT_SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
_COMMITMENT_REPORT_TIMEOUT_SECONDS = 1
# The node never reuses a UID, so this status means that the peer has the same object.
_DUPLICATE_INSTANCE_STATUS = 0x0111


class DimseDestination:
    """A `Destination` over C-STORE."""

    def __init__(self, node: NodeConfig, peer: PeerConfig) -> None:
        self.name, self.outputs, self._node, self._peer = peer.ae_title, peer.outputs, node, peer

    def check(self) -> str:
        """Verify that the peer accepts the SOP class of each configured output."""
        required_classes = {RESULT_CLASSES[output] for output in self.outputs}
        note_class = RESULT_CLASSES["rejection_note"]
        with self._open_store_association(sorted({*required_classes, note_class})) as association:
            accepted = _get_accepted_classes(association)
        refused = sorted(uid.UID(sop_class).name for sop_class in required_classes - accepted)
        if refused:
            raise RefusedError(f"{self.name} does not accept {', '.join(refused)}")
        caveat = (
            "" if note_class in accepted else ", but not the note that withdraws a wrong result"
        )
        return f"all {len(required_classes)} are accepted{caveat}"

    def send(
        self, payloads: Sequence[Payload], may_send: SendCallback = allow_send
    ) -> Iterator[Stored | Refused]:
        """Send `payloads` on one association, and yield the outcome of each."""
        with self._open_store_association(
            filter(None, (payload.sop_class for payload in payloads))
        ) as association:
            accepted = _get_accepted_classes(association)
            for payload in payloads:
                if payload.sop_class not in accepted:
                    type_name = (
                        uid.UID(payload.sop_class).name if payload.sop_class else payload.media_type
                    )
                    yield Refused(f"{self.name} does not accept {type_name}")
                elif not payload.path.exists():
                    yield FILE_MISSING
                elif not may_send(payload):
                    return
                elif (status := association.send_c_store(payload.path).get("Status")) is None:
                    raise TransferAbortedError(f"{self.name} did not answer the store")
                elif status == _DUPLICATE_INSTANCE_STATUS or code_to_category(status) in (
                    "Success",
                    "Warning",
                ):
                    yield Stored(awaits_commitment=self._peer.commitment)
                else:
                    yield Refused(f"{self.name} answered the store with status {status:04X}")

    def request_commitment(
        self, payloads: Sequence[Payload], on_commitment: CommitmentCallback
    ) -> None:
        """Send an N-ACTION. The report arrives on this association, or on one that the peer opens."""
        request, report_received = Dataset(), threading.Event()
        request.TransactionUID, request.ReferencedSOPSequence = uid.generate_uid(None), []
        for payload in payloads:
            item = Dataset()
            item.ReferencedSOPClassUID = payload.sop_class
            item.ReferencedSOPInstanceUID = payload.sop_uid
            request.ReferencedSOPSequence.append(item)
        handlers = [
            (
                evt.EVT_N_EVENT_REPORT,
                lambda event: handle_commitment_report(event, self._peer, on_commitment),
            ),
            (
                evt.EVT_DIMSE_SENT,
                lambda event: (
                    report_received.set() if "EVENT" in type(event.message).__name__ else None
                ),
            ),
        ]
        contexts = [build_context(StorageCommitmentPushModel)]
        with open_association(self._node, self._peer, contexts, handlers=handlers) as association:
            status, _ = association.send_n_action(
                request, 1, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
            )
            if status.get("Status") != 0:
                raise RefusedError(f"{self.name} did not accept the request for storage commitment")
            report_received.wait(_COMMITMENT_REPORT_TIMEOUT_SECONDS)

    def _open_store_association(
        self, classes: Iterable[str]
    ) -> AbstractContextManager[Association]:
        """Also propose Verification, so that a peer that rejects all `classes` still associates."""
        sop_classes = dict.fromkeys([Verification, *classes])
        # One context for each syntax: given both in one, a peer may choose implicit VR, and
        # converting a long SR takes a second.
        contexts = [
            build_context(sop_class, syntax)
            for sop_class in sop_classes
            for syntax in SENT_SYNTAXES
        ]
        return open_association(self._node, self._peer, contexts)


def _get_accepted_classes(association: Association) -> set[str]:
    return {str(context.abstract_syntax) for context in association.accepted_contexts}
