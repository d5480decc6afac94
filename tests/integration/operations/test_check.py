"""`perinode check` against real peers."""

from tests.support.dicom.small_series import make_small_series
from tests.support.peers.dicomweb import WebArchive, make_dicomweb_settings
from tests.support.peers.hl7 import Ris


def test_check_tests_each_dimse_service_and_stores_no_study(live_node, cli):
    live_node.pacs.add(make_small_series(10))
    live_node.configure().start_pacs()
    output = cli("check", *live_node.config_option)
    for name in ("echo", "query", "retrieve: one series", "classes"):
        assert f"ok      PACS {name}" in output
    assert list(live_node.context.file_store.studies.iterdir()) == []


def test_check_suggests_remedy_for_unreachable_peer(live_node, cli):
    output = cli("check", *live_node.configure().config_option, fails=True)
    assert "Register PERINODE at the peer" in output


def test_check_tests_dicomweb_and_hl7_peers_of_running_node(live_node, cli):
    live_node.pacs.add(make_small_series(10))
    with Ris() as ris:
        live_node.start(WebArchive, **make_dicomweb_settings(live_node), hl7=ris.get_settings())
        output = cli("check", *live_node.config_option)
    for name in ("PACS query", "PACS retrieve: one series", "PACS delivery", "RIS delivery"):
        assert f"ok      {name}" in output
    assert "FAILED" not in output
