"""The data directory that release 0.1.0 wrote still works."""

import shutil

import pytest
from sqlalchemy import select

from agent.db.models import Study
from agent.db.studies import load_findings
from tests.support.screening.released_data import extract_archive
from tests.support.web_client import add_users, create_signed_in_client


@pytest.fixture(autouse=True)
def _migrated_data_directory(node):
    shutil.copytree(extract_archive("0001.tar.xz"), node.directory / "data")
    node.configure()


def get_current_nodule(node):
    with node.context.database.read() as session:
        study = session.scalars(select(Study).filter_by(origin="live")).one()
        (nodule,) = load_findings(study).nodules
    return nodule


def test_migrated_data_shows_events_and_images(node):
    add_users(node.context)
    client = create_signed_in_client(node.context, "coordinator")
    assert "Left a message" in client.get("/patients/1").text
    assert client.get("/studies/1/nodules/1/on/2").headers["content-type"] == "image/png"


def test_migrated_study_is_reanalyzed_with_the_same_nodule(node, cli):
    before = get_current_nodule(node)
    cli("retry", 1, *node.config_option)
    node.start(pacs={"roles": ["sender"]}).wait_until_idle()
    after = get_current_nodule(node)
    assert after.tracking_uid == before.tracking_uid
    for name in ("position_mm", "volume_mm3", "long_axis_mm", "short_axis_mm"):
        assert getattr(after.measurement, name) == getattr(before.measurement, name)
    assert (after.change, after.location.lobe_estimated) == (before.change, True)
