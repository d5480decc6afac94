"""Several senders, or a sender and a backup, at the same time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from agent.db.models import Instance
from agent.db.studies import load_findings
from tests.support.dicom.small_series import make_small_series
from tests.support.environment import wait_until
from tests.support.live_node import LiveNode
from tests.support.scenarios import analyze_annotated_study


@pytest.fixture(
    params=["SQLite", pytest.param("PostgreSQL", marks=pytest.mark.xdist_group("postgres-dask"))]
)
def live_node(request, live_node):
    if request.param == "PostgreSQL":
        database_url = request.getfixturevalue("postgres").create_database()
        live_node.base_settings["database_url"] = database_url
    return live_node


def start_without_analysis(node):
    """Start `node` so that it only indexes: no archive, no speculative analysis, a long debounce."""
    node.stop()
    node.start(pacs_class=None, pacs={"roles": ["sender"]}, analysis={"quiet_seconds": 600})
    node.context.transfers.get_states = dict
    return node


def get_stored_uids(node):
    """Wait until the inbox is empty, and return the UIDs of the instances whose files exist."""
    wait_until(lambda: not node.inbox.list_backlog())
    rows = node.query_rows(select(Instance))
    assert all((node.context.file_store.root / row.file).exists() for row in rows)
    return {row.uid for row in rows}


def test_node_loses_nothing_from_twenty_concurrent_senders(live_node):
    studies = [make_small_series(8, PatientID=f"P{index}") for index in range(20)]
    start_without_analysis(live_node)
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda images: live_node.send(*images), studies))
    expected = {image.SOPInstanceUID for images in studies for image in images}
    assert get_stored_uids(live_node) == expected


def test_backup_under_load_contains_every_acknowledged_instance(live_node, cli, tmp_path):
    analyzed_images = analyze_annotated_study(live_node.start(pacs={"outputs": ["sr"]}))
    expected_findings = live_node.wait_for_findings(analyzed_images).model_dump_json()
    start_without_analysis(live_node)
    acknowledged_uids = []

    def send_instances():
        for index in range(6):
            for image in make_small_series(8, PatientID=f"P{index}"):
                live_node.send(image)
                acknowledged_uids.append(image.SOPInstanceUID)

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send_instances)
        wait_until(lambda: len(acknowledged_uids) > 15)
        acknowledged_before_backup = set(acknowledged_uids)
        cli("backup", "--out", tmp_path / "backup.tar", *live_node.config_option)
        sending.result()
    live_node.stop()

    (tmp_path / "new").mkdir()
    with LiveNode(tmp_path / "new") as restored:
        cli("restore", tmp_path / "backup.tar", *restored.configure().config_option)
        assert acknowledged_before_backup <= get_stored_uids(start_without_analysis(restored))
        findings = load_findings(restored.get_study(analyzed_images))
    assert findings.model_dump_json() == expected_findings
