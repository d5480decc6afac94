"""Every route requires its roles, and every form its CSRF token."""

import re

import pytest

from agent.db import accounts
from tests.support.web_client import (
    ROUTES,
    add_users,
    create_client,
    create_signed_in_client,
    post_form,
)

OFFICE_PATHS = ("/data", "/api/v1/facts", "/api/v1/exports", "/api/v1/imports")
# Signing out is last, because it ends the session.
PROTECTED_ROUTES = sorted(
    (route for route in ROUTES if route.path != "/sign-in"),
    key=lambda route: route.path == "/sign-out",
)


def get_allowed_roles(method, path):
    if path.startswith("/studies") and method == "POST":
        return {"radiologist"}
    if path.startswith(OFFICE_PATHS):
        return {"coordinator", "admin"}
    return {"admin"} if path.startswith(("/audit", "/admin")) else set(accounts.ROLES)


def is_refused(response):
    return response.status_code in (401, 403) or "sign-in?" in response.headers.get("location", "")


@pytest.mark.parametrize("role", [*accounts.ROLES, None])
def test_routes_admit_only_their_roles(node, role):
    site = node.configure().context
    authorization = {"Authorization": f"Bearer {add_users(site).get(role, 'x')}"}
    client = create_signed_in_client(site, role) if role else create_client(site)
    assert len(PROTECTED_ROUTES) > 25
    for route in PROTECTED_ROUTES:
        (method,), url = route.methods, re.sub(r"{\w+}", "1", route.path)
        if url.startswith("/api"):
            assert client.request(method, url).status_code == 401, url
            response = client.request(method, url, headers=authorization)
        elif method == "GET":
            response = client.get(url)
        else:
            assert is_refused(client.post(url, data={"csrf_token": "x##y"})), url
            response = post_form(client, url)
        is_allowed = role in get_allowed_roles(method, route.path)
        assert is_refused(response) != is_allowed, (method, url)
        assert response.status_code < 500, (method, url)


def test_anonymous_client_gets_static_files_but_no_api_documentation(node):
    client = create_client(node.configure().context)
    expected = {"/docs": 404, "/openapi.json": 404, "/static/style.css": 200}
    assert {url: client.get(url).status_code for url in expected} == expected


def test_form_without_csrf_token_is_refused(node):
    add_users(node.configure().context)
    client = create_signed_in_client(node.context, "admin")
    assert client.post("/search", data={"search": "x"}).status_code == 403
