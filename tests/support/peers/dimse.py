"""DIMSE requests to a node on loopback."""

import struct
import zlib

from pydicom import uid
from pynetdicom import AE, build_context
from pynetdicom.dsutils import encode
from pynetdicom.sop_class import Verification

from agent.demo.archive import LOOPBACK
from agent.dicom.results.content import make_dataset
from tests.support.environment import wait_until


def send_echo(port, calling="PACS", called="PERINODE", **options):
    """Return whether a C-ECHO succeeds."""
    contexts = [build_context(Verification)]
    association = AE(calling).associate(LOOPBACK, port, contexts, called, **options)
    if not association.is_established:
        return False
    status = association.send_c_echo().get("Status")
    association.release()
    return status == 0


def make_deflate_bomb(gigabytes=4):
    """Return a deflated data set of that size. A block that ends in a full flush can be repeated."""
    compressor = zlib.compressobj(9, wbits=-15)

    def compress_block(content):
        return compressor.compress(content) + compressor.flush(zlib.Z_FULL_FLUSH)

    header = compress_block(struct.pack("<HH2sHL", 0x7FE0, 0x10, b"OB", 0, 0xFFFFFF00))
    return header + compress_block(bytes(1 << 20)) * (gigabytes << 10)


def store_raw(port, syntax, chunks):
    """Send unvalidated `chunks` by C-STORE. Return the status, or None if the node disconnected."""
    contexts = [build_context(uid.CTImageStorage, syntax)]
    association = AE("PACS").associate(LOOPBACK, port, contexts, "PERINODE")
    command = make_dataset(
        AffectedSOPClassUID=uid.CTImageStorage,
        CommandField=1,
        MessageID=1,
        Priority=0,
        CommandDataSetType=1,
        AffectedSOPInstanceUID="1.2",
    )
    assert association.is_established
    association._reactor_checkpoint.clear()
    wait_until(lambda: association._is_paused)

    def send_pdu(flags, data):
        header = struct.pack(">BBLLBB", 4, 0, len(data) + 6, len(data) + 2, 1, flags)
        association.dul.socket.socket.sendall(header + data)

    try:
        send_pdu(3, encode(command, True, True))
        for chunk in chunks:
            send_pdu(0, chunk)
        send_pdu(2, b"")
        return association.dimse.get_msg(block=True)[1].Status
    except (OSError, AttributeError):
        return None
    finally:
        association._reactor_checkpoint.set()
        association.abort()
