"""Servers on loopback that hold the state of a `MemoryPeer` and follow its fault switches."""

import threading
from types import SimpleNamespace

from pynetdicom import AE, build_context, build_role, evt
from pynetdicom.sop_class import StorageCommitmentPushModel, StorageCommitmentPushModelInstance

from agent.demo.archive import LOOPBACK, MemoryArchive
from agent.dicom.results.content import make_dataset
from agent.dicom.sop_classes import RESULT_CLASSES
from tests.support.dicom.files import encode_file
from tests.support.peers.dicomweb import (
    HttpResponse,
    WebArchive,
    encode_multipart,
    make_failure_response,
)
from tests.support.peers.hl7 import Ris, get_fields, make_ack

OUT_OF_RESOURCES = 0xA700
PAYLOAD_NAMES = {RESULT_CLASSES[name]: name for name in ("sr", "seg", "gsps")}


def is_query_refused(peer, level):
    return peer.refuses_queries or (level == "IMAGE" and not peer.counts_instances)


def remove_unsupported_keys(peer, query):
    if peer.ignores_patient_id and "PatientID" in query:
        query.PatientID = ""
    if not peer.counts_instances:
        query.pop("NumberOfSeriesRelatedInstances", None)
    return query


def choose_store_response(peer, name, sop_uid=None):
    """Record the request, and return "abort", "refuse" or "accept"."""
    peer.store_requests.append(name)
    stored_count = len(peer.objects) + len(peer.hl7_messages)
    if peer.store_limit is not None and stored_count >= peer.store_limit:
        return "abort"
    return "refuse" if peer.refused_payloads & {name, sop_uid} else "accept"


class ScriptedDimseServer(MemoryArchive):
    """It reports storage commitment on a new association."""

    def __init__(self, peer, node_port, port):
        super().__init__(node_port, port)
        self.peer, self.objects = peer, peer.objects
        self._ae.add_supported_context(StorageCommitmentPushModel)

    def get_handlers(self):
        return [*super().get_handlers(), (evt.EVT_N_ACTION, self._handle_commitment_request)]

    def find(self, event):
        query = remove_unsupported_keys(self.peer, event.identifier)
        if is_query_refused(self.peer, query.QueryRetrieveLevel):
            yield OUT_OF_RESOURCES, None
            return
        for response in super().find(SimpleNamespace(identifier=query)):
            yield response
            if self.peer.aborts_queries:
                event.assoc.abort()
                return

    def get(self, event):
        responses = super().get(event)
        yield next(responses)
        for sent_count, response in enumerate(responses):
            if sent_count == self.peer.retrieve_limit:
                event.assoc.abort()
                return
            yield response

    def store(self, event):
        name = PAYLOAD_NAMES.get(event.request.AffectedSOPClassUID)
        decision = choose_store_response(self.peer, name, event.request.AffectedSOPInstanceUID)
        if decision == "abort":
            return event.assoc.abort()
        return OUT_OF_RESOURCES if decision == "refuse" else super().store(event)

    def _handle_commitment_request(self, event):
        request = event.action_information
        items = {item.ReferencedSOPInstanceUID: item for item in request.ReferencedSOPSequence}
        committed_uids, failed_uids = self.peer.commit(list(items))
        report = make_dataset(TransactionUID=request.TransactionUID)
        report.ReferencedSOPSequence = [items[uid] for uid in committed_uids]
        report.FailedSOPSequence = [items[uid] for uid in failed_uids]
        threading.Thread(target=self._send_commitment_report, args=[report]).start()
        return 0, None

    def _send_commitment_report(self, report):
        association = AE(self.ae_title).associate(
            LOOPBACK,
            self.node_port,
            [build_context(StorageCommitmentPushModel)],
            "PERINODE",
            ext_neg=[build_role(StorageCommitmentPushModel, scp_role=True)],
        )
        association.send_n_event_report(
            report, 1, StorageCommitmentPushModel, StorageCommitmentPushModelInstance
        )
        association.release()


class ScriptedDicomwebServer(WebArchive):
    def __init__(self, peer, node_port, port):
        super().__init__(node_port, port)
        self.peer, self.objects = peer, peer.objects

    def search(self, level, keys, offset, limit):
        if is_query_refused(self.peer, level):
            return HttpResponse(400)
        response = super().search(level, remove_unsupported_keys(self.peer, keys), offset, limit)
        return response._replace(is_truncated=self.peer.aborts_queries)

    def handle_wado(self, datasets):
        response, limit = super().handle_wado(datasets), self.peer.retrieve_limit
        if limit is None or limit >= len(datasets):
            return response
        # The body ends inside the first instance beyond the limit.
        return response._replace(
            body=encode_multipart(map(encode_file, datasets[: limit + 1]))[:-500]
        )

    def handle_stow(self, dataset):
        name = PAYLOAD_NAMES.get(dataset.SOPClassUID)
        decision = choose_store_response(self.peer, name, dataset.SOPInstanceUID)
        if decision == "abort":
            return None
        return (
            make_failure_response(409, OUT_OF_RESOURCES)
            if decision == "refuse"
            else super().handle_stow(dataset)
        )


def create_scripted_mllp_server(peer, port):
    """Return a RIS that takes the control ID of a message for the name of its payload."""

    def acknowledge_message(text):
        server.script.append(acknowledge_message)
        decision = choose_store_response(peer, get_fields(text, "MSH")[0][10])
        if decision == "abort":
            # The server closes the connection.
            raise ConnectionAbortedError
        if decision == "refuse":
            return [make_ack(text, "AE")]
        peer.hl7_messages.append(text)
        return [make_ack(text)]

    server = Ris(acknowledge_message)
    server.port = port
    return server
