"""The audit trail's filters."""

import pytest

from tests.support.environment import format_days_ago
from tests.support.screening.patient_page import PatientPageClient
from tests.support.screening.records import add_patient, make_study_record
from tests.support.web_client import create_signed_in_client, post_form


@pytest.fixture
def user(node):
    user = PatientPageClient(node.configure())
    for name in "abc":
        add_patient(node.context, make_study_record(120, "4A"), name=name)
    return user


def list_actions(user, /, **filters):
    url = post_form(user.client, "/audit", **filters).headers["location"]
    assert user.client.get(url).status_code == 200
    lines = user.client.get(url.replace("?", ".csv?")).text.splitlines()[1:]
    return [line.split(",")[2] for line in lines if "audit trail" not in line]


def test_audit_trail_of_patient_has_searches_exports_and_merged_records(node, cli, user):
    user.submit_form("facts/events", 2, event="contacted")
    user.client.get(post_form(user.client, "/search", search="a").headers["location"])
    user.client.get("/api/v1/exports/patients.csv")
    cli("merge", "b", "a", "--despite-differences", *node.config_option)
    expected = ["recorded events", "searched", "exported patients", "merged"]
    assert list_actions(user, patient="a") == expected
    assert list_actions(user, patient="c") == ["exported patients"]


def test_audit_trail_of_user_has_sessions_and_refusals(node, user):
    coordinator = create_signed_in_client(node.context, "coordinator")
    assert coordinator.get("/audit").status_code == 403
    post_form(coordinator, "/sign-out")
    assert list_actions(user, user="coordinator") == ["signed in", "was refused", "signed out"]


def test_audit_trail_filters_by_action_and_date(node, cli, user):
    cli("merge", "b", "a", "--despite-differences", *node.config_option)
    assert list_actions(user, action="merged", since=format_days_ago(0)) == ["merged"]
    assert list_actions(user, until=format_days_ago(1)) == []
