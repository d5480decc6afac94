"""A user who operates a page with the mouse, or with the keyboard alone."""

import re

import pytest

MAX_TAB_COUNT = 120


class MouseUser:
    def __init__(self, page):
        self.page = page

    def find_control(self, role, name):
        return self.page.get_by_role(role, name=name, exact=True).first

    def find_field(self, label):
        return self.page.get_by_label(re.compile(f"^\\s*{label}")).first

    def press(self, name, role="button"):
        """Activate a control, and check that the next page fits the viewport's width."""
        self.activate(self.find_control(role, name))
        self.page.wait_for_load_state()
        width = self.page.viewport_size["width"]
        overflowing = f"""() => [...document.querySelectorAll("input, select, button, textarea")]
            .filter((control) => control.getBoundingClientRect().right > {width})
            .map((control) => control.outerHTML.slice(0, 80))"""
        assert self.page.evaluate(overflowing) == []
        assert self.page.evaluate("() => document.documentElement.scrollWidth") <= width

    def activate(self, control):
        control.click()

    def check(self, label):
        self.find_field(label).check()

    def fill(self, label, text):
        self.find_field(label).fill(text)

    def select(self, label, option):
        self.find_field(label).select_option(label=option)

    def fill_date(self, label, day):
        self.fill(label, str(day))

    def download(self, name, role="button"):
        with self.page.expect_download() as download:
            self.activate(self.find_control(role, name))
        return download.value.path().read_bytes()


class KeyboardUser(MouseUser):
    def move_focus(self, control):
        element = control.element_handle()
        for _ in range(MAX_TAB_COUNT):
            if element.evaluate("(element) => element == document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        pytest.fail(f"the tab key does not reach {control}")

    def activate(self, control):
        self.move_focus(control)
        control.press("Enter")

    def check(self, label):
        self.move_focus(self.find_field(label))
        self.page.keyboard.press("Space")

    def fill(self, label, text):
        self.move_focus(self.find_field(label))
        self.page.keyboard.type(text)

    select = fill

    def fill_date(self, label, day):
        self.fill(label, f"{day:%m%d%Y}")
