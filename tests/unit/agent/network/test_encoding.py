"""The node's own encoders agree with the decoders and encoders of the libraries."""

import io

from hypothesis import given
from hypothesis import strategies as st
from pydicom import dcmread, uid
from pynetdicom.dimse_messages import C_STORE_RSP
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import encode

from agent.network.dimse.pynetdicom_patches import encode_file_header, encode_success_command
from agent.network.hl7.message import encode_header, encode_segment, read_message
from agent.runtime import clock

UIDS = st.lists(st.integers(1, 999_999).map(str), min_size=2, max_size=8).map(".".join)
# `st.characters` would first spend seconds on building a table of Unicode categories.
NON_ASCII_CHARACTERS = (st.integers(0xA1, 0xD7FF) | st.integers(0xE000, 0x10FFFF)).map(chr)
HL7_CHARACTERS = st.sampled_from("|^~\\&\n.brEX0") | NON_ASCII_CHARACTERS


@given(UIDS, UIDS, st.integers(0, 65535))
def test_success_command_equals_pynetdicom_encoding(sop_class, sop_instance, message_id):
    response, message = C_STORE(), C_STORE_RSP()
    response.AffectedSOPClassUID, response.AffectedSOPInstanceUID = sop_class, sop_instance
    response.MessageIDBeingRespondedTo, response.Status = message_id, 0
    message.primitive_to_message(response)
    assert encode_success_command(response) == encode(message.command_set, True, True)


@given(UIDS, UIDS, st.text("AB_", min_size=1, max_size=16))
def test_file_header_is_decoded_by_pydicom(sop_class, sop_instance, sender):
    encoded = encode_file_header(
        sop_class, sop_instance, uid.ExplicitVRLittleEndian, "1.2.3", sender
    )
    meta = dcmread(io.BytesIO(encoded)).file_meta
    assert meta.MediaStorageSOPClassUID == sop_class
    assert meta.MediaStorageSOPInstanceUID == sop_instance
    assert meta.SendingApplicationEntityTitle == sender
    assert meta.FileMetaInformationGroupLength == len(encoded) - 144


@given(st.lists(HL7_CHARACTERS, max_size=30).map("".join))
def test_hl7_segment_keeps_any_text_in_one_field(text):
    encoded = encode_header(("ORU", "R01"), clock.get_datetime()) + encode_segment(
        "OBX", {5: f"<{text}>", 6: "next"}
    )
    _, observation = read_message(encoded.encode()).segments
    assert (observation.get_free_text(5), observation.get_text(6)) == (f"<{text}>", "next")
