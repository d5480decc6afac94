"""The DICOMweb clients against servers that page, truncate or need credentials."""

import ssl

import pytest

from agent.demo.archive import LOOPBACK
from agent.network.interfaces import (
    Refused,
    RefusedError,
    Stored,
    TransferAbortedError,
    UnreachableError,
)
from agent.network.peers import build_archives, build_destinations
from tests.integration.network.helpers import write_dicom_payload
from tests.support.dicom.small_series import make_small_series
from tests.support.peers.dicomweb import (
    HttpResponse,
    WebArchive,
    make_dicomweb_settings,
    make_failure_response,
)
from tests.support.peers.tls import create_certificates

HTML_HEADERS = (("Content-Type", "text/html"),)


def start_archive(live_node, server_class, study_count=0, **settings):
    """Start a `server_class` with one study on each of the last days, and return its client."""
    for days_ago in range(study_count):
        live_node.pacs.add(make_small_series(days_ago=days_ago))
    live_node.configure(**make_dicomweb_settings(live_node, **settings)).start_pacs(server_class)
    return build_archives(live_node.context.config, lambda *_: None)[0]


def make_paging_server_class(page_size, supports_offset, sends_warning=False):
    class PagingArchive(WebArchive):
        def search(self, level, keys, offset, limit):
            response = super().search(level, keys, offset if supports_offset else 0, page_size)
            warnings = [("Warning", "299 pacs: There are more")] if sends_warning else []
            return response._replace(headers=(*response.headers, *warnings))

    return PagingArchive


@pytest.mark.parametrize(("page_size", "supports_offset"), [(2, True), (9, False)])
def test_qido_reads_every_page(live_node, page_size, supports_offset):
    archive = start_archive(live_node, make_paging_server_class(page_size, supports_offset), 5)
    assert len(archive.find_studies(patient_id="PHANTOM-1")) == 5


@pytest.mark.parametrize("sends_warning", [False, True])
def test_qido_rejects_truncated_page_if_server_ignores_offset(live_node, sends_warning):
    archive = start_archive(live_node, make_paging_server_class(2, False, sends_warning), 5)
    with pytest.raises(TransferAbortedError, match="ignores `offset`"):
        archive.find_studies(patient_id="PHANTOM-1")


@pytest.mark.parametrize(
    "corrupt_response",
    [
        lambda response: response._replace(status=206),
        lambda response: response._replace(is_truncated=True),
        lambda response: response._replace(body=response.body[:-500]),
        lambda response: response._replace(headers=HTML_HEADERS),
    ],
    ids=["partial content", "closed connection", "truncated multipart", "HTML"],
)
def test_wado_rejects_incomplete_series(live_node, corrupt_response):
    class CorruptingArchive(WebArchive):
        def handle_wado(self, datasets):
            return corrupt_response(super().handle_wado(datasets))

    archive = start_archive(live_node, CorruptingArchive, 1)
    (series,) = archive.find_series(archive.find_studies(patient_id="PHANTOM-1")[0].uid)
    with pytest.raises(TransferAbortedError):
        archive.retrieve(series)


def send_by_stow(live_node, make_response):
    """Send one object to a server that responds with `make_response(successful_response)`."""

    class ScriptedArchive(WebArchive):
        def handle_stow(self, dataset):
            return make_response(super().handle_stow(dataset))

    live_node.configure(**make_dicomweb_settings(live_node)).start_pacs(ScriptedArchive)
    (destination,) = build_destinations(live_node.context.config)
    (outcome,) = destination.send([write_dicom_payload(live_node.directory)])
    return outcome


@pytest.mark.parametrize(
    ("make_response", "expected"),
    [
        pytest.param(lambda success: success._replace(status=202), Stored, id="202 listed"),
        pytest.param(lambda _: make_failure_response(202, 0x0110), Refused, id="202 failed"),
        pytest.param(lambda _: HttpResponse(202), Refused, id="202 empty"),
        pytest.param(lambda _: make_failure_response(409, 0xC122), Refused, id="409 failed"),
        pytest.param(lambda _: make_failure_response(409, 0x0111), Stored, id="409 duplicate"),
        pytest.param(lambda _: HttpResponse(200, b"Sign in", HTML_HEADERS), Refused, id="200 HTML"),
    ],
)
def test_stow_counts_only_listed_object_as_stored(live_node, make_response, expected):
    assert type(send_by_stow(live_node, make_response)) is expected


@pytest.mark.parametrize(("status", "error"), [(503, UnreachableError), (401, RefusedError)])
def test_stow_raises_for_status_that_concerns_the_server(live_node, status, error):
    with pytest.raises(error, match=f"HTTP {status}"):
        send_by_stow(live_node, lambda _: HttpResponse(status))


def start_tls_archive(live_node, **settings):
    class TlsArchive(WebArchive):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    directory = live_node.directory
    create_certificates(directory)
    TlsArchive.tls.load_cert_chain(directory / "node.pem", directory / "node.key")
    (directory / "secret").write_text("ann:pa:ss\n")
    url = f"https://{LOOPBACK}:{live_node.pacs_port}/root"
    return start_archive(live_node, TlsArchive, url=url, **settings)


def test_dicomweb_client_sends_no_secret_to_unverified_server(live_node):
    archive = start_tls_archive(live_node, token_file="secret")
    with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
        archive.find_studies(patient_id="A")
    assert live_node.pacs.requests == []


@pytest.mark.parametrize(
    ("key", "expected"),
    [("token_file", "Bearer ann:pa:ss"), ("credentials_file", "Basic YW5uOnBhOnNz")],
)
def test_dicomweb_client_reads_secret_from_file(live_node, key, expected):
    archive = start_tls_archive(live_node, authority="ca.pem", **{key: "secret"})
    assert archive.find_studies(patient_id="A") == []
    assert [headers["Authorization"] for headers in live_node.pacs.requests] == [expected]
