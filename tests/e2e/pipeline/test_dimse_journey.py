"""A study and its prior pass through a node over real associations, on each kind of deployment."""

import logging

import pytest

from tests.support.dicom.third_party_annotations import make_rejection_note
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.screening.pipeline_steps import get_latest_sr_values, make_small_lesion_prior

IDENTITY = {"PatientID": "SECRET-7", "PatientName": "Hidden^Name"}


@pytest.fixture(
    params=[
        "SQLite and C-MOVE",
        pytest.param("PostgreSQL and C-GET", marks=pytest.mark.xdist_group("postgres-dask")),
    ]
)
def deployment_settings(request):
    if request.param == "SQLite and C-MOVE":
        return {"pacs": {"retrieve": "move"}}
    return {
        "pacs": {"retrieve": "get"},
        "database_url": request.getfixturevalue("postgres").create_database(),
    }


def test_journey_study_is_compared_delivered_and_revised(live_node, deployment_settings, caplog):
    caplog.set_level(logging.DEBUG, "agent")
    node, images = live_node, make_ct_series(**IDENTITY)
    annotation = make_annotation_sr(images)
    node.pacs.add(prior := make_small_lesion_prior(**IDENTITY))
    # The annotation goes first, so that a stall of the sender cannot cause a result without it.
    node.start(**deployment_settings).send(annotation, *images)
    (nodule,) = node.wait_for_findings(images).nodules
    assert (nodule.source, nodule.change, nodule.lung_rads) == ("reader", "growing", "4B")
    counts = [len(node.get_results(images, modality)) for modality in ("SR", "SEG", "OT")]
    assert counts == [1, 1, 2]
    assert get_latest_sr_values(node, images, "Volume") == [pytest.approx(524, rel=0.2)]
    assert (node.get_study(prior).state, node.get_results(prior)) == ("prior", [])

    node.send(make_rejection_note(annotation))
    assert [nodule.source for nodule in node.wait_for_findings(images).nodules] == ["finder"]
    assert node.get_results(images)[-1].SeriesDescription.endswith("revision 2")

    assert "revision 1" in caplog.text
    assert "SECRET" not in caplog.text and "Hidden" not in caplog.text
