"""The differential header parser gives the header that pydicom reads."""

import copy
import io

import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from agent.dicom.encoding import bounded_reader
from agent.dicom.results.content import make_dataset
from tests.unit.agent.dicom.helpers import make_small_series

SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
TEXT = st.text("Aé^ 1", max_size=9)
CHANGES = {
    "PatientID": TEXT,
    "PatientName": TEXT,
    "StudyComments": TEXT,
    "InstanceNumber": st.integers(0, 9999),
    "SpecificCharacterSet": st.sampled_from(["ISO_IR 100", "ISO_IR 192"]),
    "SOPInstanceUID": st.sampled_from(["1.2", "1.2.3.4.5"]),
    "ProcedureCodeSequence": TEXT.map(lambda meaning: [make_dataset(CodeMeaning=meaning)]),
    "PatientSex": st.none(),
    "DataSetTrailingPadding": st.just(b"\0\0"),
}


@pytest.fixture(scope="module")
def image():
    (image,) = make_small_series(1)
    image.ProcedureCodeSequence = [make_dataset(CodeMeaning="é")]
    image["ProcedureCodeSequence"].is_undefined_length = True
    return image


def encode_variant(image, syntax, **changes):
    (image := copy.deepcopy(image)).update(changes)
    image.file_meta.TransferSyntaxUID = syntax
    image.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file


@given(st.fixed_dictionaries({}, optional=CHANGES), *[st.sampled_from(SYNTAXES)] * 2, st.data())
def test_header_cache_leaks_nothing_from_previous_slice(
    image, changes, first_syntax, second_syntax, data
):
    bounded_reader.read_to_pixels(encode_variant(image, first_syntax))
    changed_keywords = data.draw(st.lists(st.sampled_from([*changes, None]), max_size=2))
    file = encode_variant(
        image,
        second_syntax,
        **{keyword: changes[keyword] for keyword in changed_keywords if keyword},
    )
    dataset, pixels = bounded_reader.read_to_pixels(file)
    expected = pydicom.dcmread(io.BytesIO(file.getvalue()), stop_before_pixels=True)
    assert dataset.to_json_dict() == expected.to_json_dict()
    assert dataset.file_meta.TransferSyntaxUID == second_syntax
    assert file.getvalue()[pixels.offset :][: pixels.length] == image.PixelData


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_header_cache_skips_full_parse_of_next_slice(image, syntax, monkeypatch):
    bounded_reader.read_to_pixels(encode_variant(image, syntax))
    monkeypatch.delattr(bounded_reader, "dcmread")
    dataset, _ = bounded_reader.read_to_pixels(
        encode_variant(image, syntax, SOPInstanceUID="1.2", PatientID="7")
    )
    assert (dataset.SOPInstanceUID, dataset.PatientID) == ("1.2", "7")
