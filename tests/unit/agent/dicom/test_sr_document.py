"""The attributes of an SR document that differ from highdicom's defaults."""

from datetime import UTC, datetime

import pytest
from pydicom import uid

from agent.dicom.directory_reader import read_headers
from agent.dicom.results.cad_sr import build_cad_sr
from agent.dicom.results.source_images import ResultContext
from agent.dicom.results.sr import build_sr
from cadcore.findings import Findings, Signature
from tests.support.dicom.files import save_datasets
from tests.unit.agent.dicom.helpers import make_small_series


@pytest.fixture
def context(tmp_path):
    """The signed findings of a refused scan."""
    (header,) = read_headers([save_datasets(make_small_series(1), tmp_path)])
    findings = Findings(
        study_uid=header.series.study_uid,
        acquired=None,
        purpose="screening",
        refusal="a slice is missing",
        signature=Signature(by="radiologist", at=datetime(2026, 3, 1, tzinfo=UTC)),
    )
    return ResultContext(findings, header.series)


def test_report_without_nodules_names_patient_and_no_evidence(context):
    report = build_sr(context, None)
    assert report.PatientID == context.series.patient.id
    assert "CurrentRequestedProcedureEvidenceSequence" not in report


def test_report_is_verified_at_time_of_signature(context):
    (observer,) = build_sr(context, None).VerifyingObserverSequence
    assert observer.VerificationDateTime == "20260301000000+0000"


def test_cad_report_has_its_own_sop_class(context):
    report = build_cad_sr(context)
    assert report.SOPClassUID == report.file_meta.MediaStorageSOPClassUID == uid.ChestCADSRStorage
