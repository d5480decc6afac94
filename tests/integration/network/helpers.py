"""What the tests of the network clients and listeners share."""

from pydicom import FileMetaDataset, uid

from agent.dicom.results.content import make_dataset
from agent.dicom.sop_classes import RESULT_CLASSES
from agent.pipeline.payloads import write_dicom

PATIENT_SEGMENT = "PID|1||12345^^^^MR||Núñez^Ana||19600101|F"


def write_dicom_payload(directory, name="sr"):
    """Write a minimal object with the SOP class of the output `name`."""
    dataset = make_dataset(
        SOPClassUID=RESULT_CLASSES[name],
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return write_dicom(name, dataset, directory / "payloads")


def start_receiver(live_node, **settings):
    """Start a node whose PACS only sends, so that the node opens no association of its own."""
    return live_node.start(pacs_class=None, pacs={"roles": ["sender"]}, **settings)
