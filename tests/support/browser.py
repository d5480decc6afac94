"""Chromium, driven by Playwright."""

from contextlib import contextmanager

import pytest

from agent.config import WebConfig
from agent.demo.archive import LOOPBACK, find_free_port
from agent.web.server import run_web_server
from tests.support.environment import find_program
from tests.support.web_client import PASSWORD, add_users

VIEWPORT = {"width": 1400, "height": 900}


@contextmanager
def launch_chromium(*arguments):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
    options = {
        "executable_path": find_program("chromium", "Chromium"),
        "args": ["--disable-background-networking", "--disable-component-update", *arguments],
    }
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(**options)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def open_chromium_page(*arguments):
    with launch_chromium(*arguments) as browser:
        yield browser.new_page(viewport=VIEWPORT)


def sign_in(node, page, role, path="/", new_users=True):
    """Serve the node's pages until it stops, open `path`, and sign in by keyboard alone."""
    if new_users:
        add_users(node.context)
    node.running.enter_context(
        run_web_server(node.context, settings := WebConfig(port=find_free_port()))
    )
    page.goto(f"http://{LOOPBACK}:{settings.port}{path}")
    page.get_by_label("Name").focus()
    for text, key in ((role, "Tab"), (PASSWORD, "Enter")):
        page.keyboard.type(text)
        page.keyboard.press(key)
    page.get_by_role("button", name="Sign out").wait_for()
