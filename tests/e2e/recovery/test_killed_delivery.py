"""The node is killed while a DICOMweb peer and an HL7 peer have not acknowledged a result."""

import threading

from sqlalchemy import select

from agent.db.models import Job
from agent.demo.archive import LOOPBACK, find_free_port
from agent.operations.admin_commands import set_paused
from tests.integration.operations.helpers import make_prior_series
from tests.support.environment import wait_until
from tests.support.factories import make_annotation_sr, make_ct_series
from tests.support.peers.dicomweb import WebArchive, make_dicomweb_settings
from tests.support.peers.hl7 import Ris


def test_journey_kill_during_delivery_loses_and_duplicates_nothing(live_node):
    killed = threading.Event()

    class StallingArchive(WebArchive):
        def handle_stow(self, dataset):
            response = super().handle_stow(dataset)
            if killed.is_set():
                return response
            killed.wait(120)
            return None

    def set_deliveries_paused(is_paused):
        for name in ("PACS", "RIS"):
            set_paused(live_node.context, name, is_paused, "it")

    ris = live_node.resources.enter_context(Ris(lambda _: []))
    settings = {**make_dicomweb_settings(live_node), "hl7": ris.get_settings()}
    images = make_ct_series()
    live_node.pacs.add(make_prior_series())
    live_node.start(StallingArchive, **settings)
    set_deliveries_paused(True)
    live_node.send(*images, make_annotation_sr(images), calling="CT")
    live_node.wait_until_idle(delivered=False)
    live_node.stop()

    # With a scheduler that is down, the node starts no worker process.
    live_node.configure(**settings, analysis={"scheduler": f"tcp://{LOOPBACK}:{find_free_port()}"})
    process = live_node.spawn()
    live_node.wait_until_listening()
    set_deliveries_paused(False)
    wait_until(lambda: ris.received and live_node.pacs.stores)
    process.kill()
    process.wait()
    killed.set()

    findings = live_node.restart(**settings).wait_for_findings(images)
    assert [nodule.change for nodule in findings.nodules] == ["growing"]
    assert len(ris.received) == 2
    assert ris.received[0] == ris.received[1]
    assert len(live_node.get_results(images)) == len(live_node.get_results(images, "SEG")) == 1
    assert set(live_node.query_rows(select(Job.state).filter_by(kind="delivery"))) == {"sent"}
