"""Signing in, and what ends a session."""

import io
import sys

import pytest

from agent.runtime import clock
from tests.support.web_client import (
    PASSWORD,
    add_users,
    create_client,
    create_signed_in_client,
    post_form,
)

PROXY_ADDRESS = "127.0.0.7"
SINGLE_SIGN_ON = {"proxy": PROXY_ADDRESS, "user_header": "X-User"}


@pytest.fixture
def site(node):
    add_users(node.configure().context)
    return node.context


@pytest.fixture
def passwordless_user(node, cli):
    node.configure()
    cli("user", "add", "Nurse", "--role", "coordinator", "--no-password", *node.config_option)


def test_sign_in_does_not_redirect_to_another_host(site):
    credentials = {"name": "coordinator", "password": PASSWORD}
    response = post_form(create_client(site), "/sign-in", **credentials, next="//elsewhere.example")
    assert response.headers["location"] == "/"


def test_sign_in_is_throttled_after_five_failures(site):
    client = create_client(site)
    for _ in range(5):
        assert post_form(client, "/sign-in", name="admin", password="wrong").status_code == 401
    assert post_form(client, "/sign-in", name="Admin", password=PASSWORD).status_code == 429


def test_sign_in_refuses_oversized_request(site):
    assert create_client(site).post("/sign-in", content=b"x" * 100_000).status_code == 413


def test_session_ends_after_idle_timeout(site):
    client = create_signed_in_client(site, "admin")
    timeout_seconds = 60 * client.app.state.settings.idle_minutes
    clock.sleep(timeout_seconds - 1)
    assert client.get("/").status_code == 200
    clock.sleep(timeout_seconds + 1)
    assert client.get("/").status_code == 303


def test_sign_out_invalidates_copies_of_the_cookie(site):
    client = create_signed_in_client(site, "admin")
    cookies = dict(client.cookies)
    assert client.get("/").status_code == 200
    post_form(client, "/sign-out")
    client.cookies = cookies
    assert client.get("/").status_code == 303


def test_password_change_ends_session(node, site, cli, monkeypatch):
    client = create_signed_in_client(site, "admin")
    monkeypatch.setattr(sys, "stdin", io.StringIO("another long password\n"))
    cli("user", "password", "admin", *node.config_option)
    assert client.get("/").status_code == 303


def test_password_change_refuses_short_password(node, site, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("short\n"))
    assert "12 to" in cli("user", "password", "admin", *node.config_option, fails=True)


def test_single_sign_on_admits_only_known_users(node, passwordless_user):
    client = create_client(node.context, PROXY_ADDRESS, **SINGLE_SIGN_ON)
    for name, expected_status in (("nurse", 200), ("unknown", 403), ("", 303)):
        assert client.get("/", headers={"X-User": name}).status_code == expected_status


def test_single_sign_on_is_trusted_only_from_the_proxy(node, passwordless_user):
    client = create_client(node.context, "127.0.0.8", **SINGLE_SIGN_ON)
    assert client.get("/", headers={"X-User": "nurse"}).status_code == 403


def test_sign_in_refuses_passwordless_user(node, passwordless_user):
    client = create_client(node.context, PROXY_ADDRESS, **SINGLE_SIGN_ON)
    assert post_form(client, "/sign-in", name="nurse", password="").status_code == 401
