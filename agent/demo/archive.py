"""A small archive in memory, on loopback: store, query and retrieve."""

import fnmatch
import socket
from collections.abc import Iterable, Iterator
from typing import Any, Self

from pydicom import Dataset
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt, sop_class

from agent.dicom.sop_classes import ANNOTATION_CLASSES, CT_CLASSES, RESULT_CLASSES
from agent.network.dimse.associations import create_application_entity
from agent.network.dimse.pynetdicom_patches import OUTGOING_HANDLERS, configure_socket

LOOPBACK = "127.0.0.1"
_PENDING = 0xFF00
_LEVELS = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}


def find_free_port() -> int:
    """Return a loopback TCP port that is unused now."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def send_datasets(
    datasets: Iterable[Dataset], port: int, calling: str = "PACS", called: str = "PERINODE"
) -> list[int]:
    """C-STORE `datasets` to a loopback `port` over one association, and return each status."""
    datasets = list(datasets)
    association = create_application_entity(calling, 30).associate(
        LOOPBACK, port, _build_contexts(datasets), called, evt_handlers=list(OUTGOING_HANDLERS)
    )
    if not association.is_established:
        raise ConnectionError(f"{called} did not accept the association")
    try:
        return [association.send_c_store(dataset).Status for dataset in datasets]
    finally:
        association.release()


def _build_contexts(datasets: Iterable[Dataset]) -> list[Any]:
    return [
        build_context(*syntaxes)
        for syntaxes in {
            (dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets
        }
    ]


class MemoryArchive:
    """A Storage and Query/Retrieve SCP. Every C-MOVE goes to `node_port`."""

    ae_title = "PACS"

    def __init__(self, node_port: int, port: int = 0) -> None:
        self.port, self.node_port = port or find_free_port(), node_port
        self.objects: dict[str, Dataset] = {}
        self._ae: AE = create_application_entity(self.ae_title, 30)
        self._ae.maximum_associations = 32
        sop_classes = {*CT_CLASSES, *ANNOTATION_CLASSES, *RESULT_CLASSES.values()}
        for context in AllStoragePresentationContexts:
            if context.abstract_syntax in sop_classes:
                self._ae.add_supported_context(
                    context.abstract_syntax, scu_role=True, scp_role=True
                )
        for service in ("Find", "Move", "Get"):
            self._ae.add_supported_context(
                getattr(sop_class, f"StudyRootQueryRetrieveInformationModel{service}")
            )
        self._ae.add_supported_context(sop_class.Verification)  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        self._ae.start_server((LOOPBACK, self.port), block=False, evt_handlers=self.get_handlers())
        return self

    def __exit__(self, *_: object) -> None:
        self._ae.shutdown()

    def get_handlers(self) -> list[Any]:
        """Return the pynetdicom event handlers."""
        return [
            (evt.EVT_CONN_OPEN, configure_socket),
            (evt.EVT_C_STORE, self.store),
            (evt.EVT_C_FIND, self.find),
            (evt.EVT_C_MOVE, self.move),
            (evt.EVT_C_GET, self.get),
        ]

    def add(self, datasets: Iterable[Dataset]) -> None:
        """Store `datasets` directly, with no association."""
        self.objects.update({dataset.SOPInstanceUID: dataset for dataset in datasets})

    def store(self, event: evt.Event) -> int:
        """Handle a C-STORE request."""
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        self.add([dataset])
        return 0

    def find_matches(self, query: Dataset) -> list[Dataset]:
        """Return the instances that match the UIDs, Patient ID and Study Date of `query`."""
        keys = {
            element.keyword: str(element.value)
            for element in query
            if element.value and element.keyword in (*_LEVELS.values(), "PatientID", "StudyDate")
        }

        def matches(value: str, keyword: str) -> bool:
            if keyword == "StudyDate":
                return keys[keyword][:8] <= value <= keys[keyword][-8:]
            return fnmatch.fnmatchcase(value, keys[keyword])

        return [
            dataset
            for dataset in list(self.objects.values())
            if all(matches(str(dataset.get(keyword, "")), keyword) for keyword in keys)
        ]

    def find(self, event: evt.Event) -> Iterator[tuple[int, Dataset]]:
        """Handle a C-FIND request."""
        query, groups = event.identifier, {}  # type: ignore[var-annotated]
        for dataset in self.find_matches(query):
            groups.setdefault(dataset.get(_LEVELS[query.QueryRetrieveLevel]), []).append(dataset)
        for group in groups.values():
            computed = {
                "QueryRetrieveLevel": query.QueryRetrieveLevel,
                "ModalitiesInStudy": sorted({dataset.Modality for dataset in group}),
                "NumberOfSeriesRelatedInstances": len(group),
            }
            response = Dataset()
            for element in query:
                setattr(
                    response,
                    element.keyword,
                    computed.get(element.keyword, group[0].get(element.keyword)),
                )
            response.SpecificCharacterSet = "ISO_IR 192"
            yield _PENDING, response

    def move(self, event: evt.Event) -> Iterator[Any]:
        """Handle a C-MOVE request."""
        options = {
            "contexts": _build_contexts(self.find_matches(event.identifier)),
            "evt_handlers": list(OUTGOING_HANDLERS),
        }
        yield LOOPBACK, self.node_port, options
        yield from self.get(event)

    def get(self, event: evt.Event) -> Iterator[Any]:
        """Handle a C-GET request."""
        datasets = self.find_matches(event.identifier)
        yield len(datasets)
        yield from ((_PENDING, dataset) for dataset in datasets)
