"""The pages of the manual, and the examples in them."""

import re
import shlex

from tests.support.environment import ROOT

PAGES = {page.name: page for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}


def read_page(name):
    return PAGES[name].read_text(encoding="utf-8")


def extract_examples(page_name, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page_name), re.S)


def extract_commands(page_name):
    """Return the arguments of each `perinode` command in the page's shell examples."""
    lines = "".join(extract_examples(page_name)).replace("\\\n", " ").splitlines()
    commands = (shlex.split(line, comments=True) for line in lines)
    return [words[1:] for words in commands if words and words[0].endswith("perinode")]
