"""Real series through DCMTK and Orthanc. The viewer's journey retrieves its prior by C-MOVE."""

import io
import subprocess

import pydicom
import pytest
from sqlalchemy import select

from agent.db.models import Job
from agent.demo.synthetic_dicom import build_annotation_sr
from tests.support.dicom.files import encode_file, save_datasets
from tests.support.dicom.real_series import B_1, load_real_pair
from tests.support.dicom.series_variants import copy_datasets
from tests.support.dicom.structured_reports import get_sr_values
from tests.support.environment import find_program, wait_until
from tests.support.peers.dicomweb import MULTIPART, encode_multipart, make_dicomweb_settings
from tests.support.peers.orthanc import run_storescu
from tests.support.simulation.pixels import make_tiny_series
from tests.support.web_client import add_users, create_client


def fetch_valid_result(orthanc, modality, directory):
    query = {"Modality": modality, "SeriesDescription": "Perinode*"}
    (instance_id,) = wait_until(lambda: orthanc.find_instances(**query), 300)
    content = orthanc.request(f"/instances/{instance_id}/file")
    (path := directory / f"{modality}.dcm").write_bytes(content)
    validator = find_program("dciodvfy", "dicom3tools")
    assert "Error" not in subprocess.run([validator, path], capture_output=True, text=True).stderr
    return pydicom.dcmread(io.BytesIO(content))


def assert_growth_since(report, prior):
    assert get_sr_values(report, "Prior study") == [prior[0].StudyInstanceUID]
    # The annotated nodule comes before the detections.
    assert get_sr_values(report, "Change since prior")[0] == "growing"


def test_journey_from_a_readers_seg_to_committed_results(data, orthanc, live_node, tmp_path):
    live_node.configure(pacs={"commitment": True}).spawn()
    live_node.wait_until_listening()
    annotation = data / "marks" / "LIDC-IDRI-0001" / "SEG_4067990549.dcm"
    run_storescu(live_node.port, "PERINODE", annotation, data / "series" / "LIDC-IDRI-0001")
    report, seg = (fetch_valid_result(orthanc, modality, tmp_path) for modality in ("SR", "SEG"))
    delivery_states = select(Job.state).filter_by(kind="delivery")
    wait_until(lambda: set(live_node.query_rows(delivery_states)) == {"committed"})
    volumes = get_sr_values(report, "Volume")
    assert volumes[0] == pytest.approx(6709, rel=0.25)
    assert get_sr_values(report, "Triage class")[0] == "high_risk"
    assert seg.pixel_array.sum() * 0.703125**2 * 2.5 == pytest.approx(
        sum(volumes), abs=len(volumes)
    )


def test_journey_with_a_prior_by_c_get(data, orthanc, live_node, tmp_path):
    prior, images = load_real_pair(data)
    run_storescu(orthanc.port, "PACS", save_datasets(prior, tmp_path / "prior"))
    live_node.start(pacs_class=None, pacs={"retrieve": "get", "outputs": ["sr"]})
    directory = save_datasets([*images, build_annotation_sr(images, [B_1])], tmp_path / "current")
    run_storescu(live_node.port, "PERINODE", directory)
    assert_growth_since(fetch_valid_result(orthanc, "SR", tmp_path), prior)


def test_journey_over_dicomweb_alone(data, orthanc, live_node, tmp_path, cli):
    prior, images = load_real_pair(data)
    for image in prior:
        orthanc.request("/instances", encode_file(image))
    live_node.start(
        pacs_class=None, **make_dicomweb_settings(live_node, f"{orthanc.url}/dicom-web")
    )
    token = add_users(live_node.context)["admin"]
    response = create_client(live_node.context).post(
        "/api/v1/dicom-web/studies",
        content=encode_multipart(map(encode_file, [*images, build_annotation_sr(images, [B_1])])),
        headers={"Authorization": f"Bearer {token}", "Content-Type": MULTIPART},
    )
    assert response.status_code == 200
    report, _ = (fetch_valid_result(orthanc, modality, tmp_path) for modality in ("SR", "SEG"))
    assert_growth_since(report, prior)
    assert "ok      PACS retrieve" in cli("check", *live_node.config_option)


def test_orthanc_files_a_withdrawal_beside_the_wrong_result(orthanc, fast_node, tmp_path):
    fast_node.start(pacs={"outputs": ["sr"]}).analyze(images := make_tiny_series(10))
    fast_node.analyze(copy_datasets(images, PatientID="B"))
    wrong_report, _ = reports = fast_node.get_results(images)
    directory = save_datasets([*reports, *fast_node.get_results(images, "KO")], tmp_path / "sent")
    run_storescu(orthanc.port, "PACS", directory, propose="--propose-little")
    (note_id,) = orthanc.find_instances(Modality="KO", PatientID="PHANTOM-1")
    note = pydicom.dcmread(io.BytesIO(orthanc.request(f"/instances/{note_id}/file")))
    (reference,) = note.ContentSequence[1].ReferencedSOPSequence
    assert reference.ReferencedSOPInstanceUID == wrong_report.SOPInstanceUID
    assert len(orthanc.find_instances(PatientID="B")) == 1
