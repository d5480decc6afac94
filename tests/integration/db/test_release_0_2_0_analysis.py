"""A node analyzes and delivers from the data directory that release 0.2.0 wrote."""

from sqlalchemy import select

from agent.db.models import EventRecord, Job, NoduleRow, Study
from agent.db.studies import load_findings
from agent.demo.phantom import Lesion
from tests.support.factories import (
    UPPER,
    convert_to_ct_series,
    make_phantom,
    make_volume,
)
from tests.support.screening.released_data import (
    WRITE_TIME,
)
from tests.support.web_client import create_signed_in_client, post_form

NO_PURGE = {"storage": {"keep_days": 100_000}}
SENDER_ONLY = {"pacs": {"roles": ["sender"]}}
WITH_DESTINATION = {"pacs": {"roles": ["sender", "destination"]}}


def get_findings(node, study_id):
    with node.context.database.read() as session:
        return load_findings(session.get(Study, study_id))


def test_migrated_decision_can_be_undone(node, migrated):
    node.start(**SENDER_ONLY, **NO_PURGE)
    event_id = max(node.query_rows(select(EventRecord.id).filter_by(kind="decision")))
    post_form(create_signed_in_client(node.context, "radiologist"), f"/studies/2/undo/{event_id}")
    node.wait_until_idle(delivered=False)
    changes = [(nodule.number, nodule.change) for nodule in get_findings(node, 2).nodules]
    assert changes == [(1, "growing"), (2, "new")]


def test_migrated_merge_can_be_undone(node, cli, migrated):
    node.start(**SENDER_ONLY, **NO_PURGE)
    cli("unmerge", "PHANTOM-6", *node.config_option)
    node.wait_until_idle(delivered=False)
    (tracking_uid,) = node.query_rows(select(NoduleRow.tracking_uid).filter_by(patient_id=6))
    (nodule,) = get_findings(node, 7).nodules
    assert (nodule.tracking_uid, nodule.number, nodule.change) == (tracking_uid, 1, "baseline")


def test_migrated_outbox_delivers_only_the_pending_result(node, cli, migrated):
    deliveries = select(Job.id).filter_by(kind="delivery")
    delivery_ids = node.query_rows(deliveries)
    node.start(**WITH_DESTINATION, **NO_PURGE)
    cli("resume", "PACS", *node.config_option)
    node.wait_until_idle()
    assert node.query_rows(deliveries) == delivery_ids
    assert {dataset.PatientID for dataset in node.pacs.objects.values()} == {"PHANTOM-7"}


def test_migrated_studies_are_reprocessed_with_the_same_nodules(node, cli, recorded, migrated):
    node.start(**WITH_DESTINATION, **NO_PURGE)
    cli("reprocess", "--all", *node.config_option)
    node.wait_until_idle(delivered=False)
    for study in node.query_rows(select(Study)):
        findings = get_findings(node, study.id)
        expected = recorded["api"][f"/api/v1/studies/{study.uid}"]
        assert findings.refusal or findings.emphysema
        assert findings.lung_rads == expected["lung_rads"]
        assert findings.final_lung_rads == expected["final_lung_rads"]
        assert [
            (nodule.tracking_uid, nodule.number, nodule.change, nodule.measurement.volume_mm3)
            for nodule in findings.nodules
        ] == [
            (nodule["tracking_uid"], nodule["number"], nodule["change"], nodule["volume_mm3"])
            for nodule in expected["nodules"]
        ]


def test_migrated_purged_prior_is_compared(node, recorded, migrated):
    images = convert_to_ct_series(
        make_volume(make_phantom([Lesion(UPPER, 21)])),
        WRITE_TIME.date(),
        PatientID="PHANTOM-2",
        PatientName="Synthetic^Phantom 2",
        PatientBirthDate="19520115",
    )
    prior = recorded["api"]["/api/v1/patients/2"]["studies"][0]["findings"]["nodules"][0]
    node.start(**SENDER_ONLY).send(*images)
    (nodule,) = node.wait_for_findings(images, delivered=False).nodules
    assert (nodule.tracking_uid, nodule.change) == (prior["tracking_uid"], "growing")
    assert nodule.history[0].measurement.volume_mm3 == prior["volume_mm3"]
