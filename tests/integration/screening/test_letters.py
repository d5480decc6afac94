"""Letters to patients, from a site's templates."""

import io

import pytest
from pypdf import PdfReader

from agent.screening.exports.letters import compose_letters
from tests.support.environment import format_days_ago
from tests.support.screening.actions import extract_pdf_text
from tests.support.screening.patient_page import PatientPageClient
from tests.support.screening.records import add_patient, make_study_record
from tests.support.web_client import post_form

NAME_WITH_MARKUP = "Łukasz <b>{{ 7*7 }} Ωμέγα"
OVERDUE_LETTERS = {"letter": "overdue", "patient": [1, 2], "commit": True, "key": "k"}


@pytest.fixture
def template_directory(cli, tmp_path):
    cli("letter-templates", "--out", directory := tmp_path / "templates")
    (directory / "closing.txt").write_text("Goodbye from {{ programme }}")
    return directory


@pytest.fixture
def user(node, template_directory):
    """Two patients are overdue. Only the first has a final category."""
    node.configure(programme={"letters": str(template_directory), "name": "Our clinic"})
    add_patient(node.context, make_study_record(120, "4A", final="4A"), name=NAME_WITH_MARKUP)
    add_patient(node.context, make_study_record(120, "4A"), name="محمد עברי")
    return PatientPageClient(node)


def test_result_letter_requires_final_category(user):
    preview = post_form(user.client, "/letters", letter="result").text
    assert "1 letter can be written" in preview and "no final category" in preview
    response = post_form(user.client, "/letters", letter="result", patient=2, commit=True)
    assert response.status_code == 400


def test_letters_follow_site_template_and_keep_names_literal(user):
    pdf = post_form(user.client, "/letters", **OVERDUE_LETTERS).content
    assert len(PdfReader(io.BytesIO(pdf)).pages) == 2
    text = extract_pdf_text(pdf)
    assert f"Dear {NAME_WITH_MARKUP}," in text and "Goodbye from Our clinic" in text


def test_repeated_letter_request_logs_one_contact_attempt(user):
    for _ in range(2):
        pdf = post_form(user.client, "/letters", **OVERDUE_LETTERS).content
        assert len(PdfReader(io.BytesIO(pdf)).pages) == 2
    for patient in map(user.get_patient, (1, 2)):
        assert (patient["attempts"], patient["last_contact"]) == (1, format_days_ago(0))


def test_letter_template_cannot_reach_python_attributes(user, template_directory):
    (template_directory / "overdue.txt").write_text("{{ name.__class__.__mro__ }}")
    assert "overdue.txt cannot be used" in post_form(user.client, "/letters", letter="overdue").text


def test_letter_puts_east_asian_family_name_first(node):
    add_patient(node.configure().context, make_study_record(120, "4A"), name="王^小明")
    (letter,) = compose_letters(node.context, "overdue", [1]).composed
    assert "王 小明" in str(letter)
