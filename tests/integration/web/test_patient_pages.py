"""The pages about a patient: escaping, pixel data, auditing and errors."""

import pytest

from tests.support.scenarios import analyze_annotated_study
from tests.support.web_client import add_users, create_signed_in_client, post_form

MARKUP = "<script>alert(1)</script>"


def analyze_study_with_markup(node):
    attributes = {"PatientName": MARKUP, "PatientID": MARKUP, "StudyDescription": f"chest {MARKUP}"}
    return analyze_annotated_study(node, **attributes)


def sign_in_admin(node):
    add_users(node.context)
    return create_signed_in_client(node.context, "admin")


def test_pages_escape_markup_in_names_and_notes(node):
    node.start_from_snapshot(analyze_study_with_markup)
    client = sign_in_admin(node)
    post_form(client, "/patients/1/facts/events", event="contacted", note=MARKUP)
    search_url = post_form(client, "/search", search=MARKUP).headers["location"]
    for response in (
        *map(client.get, ("/?view=later", "/patients/1", "/studies/1", search_url)),
        post_form(client, "/patients/1/facts/events", event=MARKUP),
    ):
        assert "&lt;script&gt;" in response.text and MARKUP not in response.text
        assert "default-src 'self'" in response.headers["content-security-policy"]


def test_axial_plane_has_the_size_of_a_slice(node, analyzed_study):
    response = sign_in_admin(node).get("/studies/1/planes/axial/30")
    assert len(response.content) == len(analyzed_study[0].PixelData)


def test_patient_page_view_is_audited(node, analyzed_study):
    client = sign_in_admin(node)
    client.get("/patients/1")
    assert "viewed patient" in client.get("/audit").text


@pytest.mark.parametrize(
    "url",
    ["/patients/99", "/studies/99", "/patients/99999999999999999999", "/?view=x", "/?page=0"],
)
def test_invalid_url_gets_error_page(node, url):
    add_users(node.configure().context)
    response = create_signed_in_client(node.context, "radiologist").get(url)
    assert response.status_code in (404, 422) and "That did not work" in response.text
