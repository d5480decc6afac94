"""Requests to the web application in the test's process."""

import re

from argon2 import PasswordHasher
from fastapi.testclient import TestClient

from agent.config import WebConfig
from agent.db import accounts
from agent.web import stow
from agent.web.api import routes
from agent.web.app import PAGE_MODULES, create_app

PASSWORD = "a long enough password"
# A hash names its own cost, so signing in against this one takes no time.
CHEAP_HASH = PasswordHasher(time_cost=1, memory_cost=8, parallelism=1).hash(PASSWORD)
ROUTES = [route for module in (*PAGE_MODULES, routes, stow) for route in module.router.routes]


def add_users(site):
    """Add one user for each role, named after it, and return their API tokens by role."""
    with site.database.write() as session:
        users = [accounts.add_user(session, role, role) for role in accounts.ROLES]
        for user in users:
            user.password_hash = CHEAP_HASH
        return {user.role: accounts.create_token(user) for user in users}


def create_client(site, address="127.0.0.1", **settings):
    app = create_app(site, WebConfig(**settings))
    return TestClient(app, "https://testserver", follow_redirects=False, client=(address, 1))


def get_csrf_token(client):
    return re.search(r'name="csrf_token" value="([^"]+)"', client.get("/sign-in").text)[1]


def post_form(client, path, **fields):
    return client.post(path, data={"csrf_token": get_csrf_token(client), **fields})


def create_signed_in_client(site, role, **settings):
    client = create_client(site, **settings)
    assert post_form(client, "/sign-in", name=role, password=PASSWORD).status_code == 303
    return client
