"""Runs `perinode` in the test's process."""

import json
import sys

from agent import cli


class CliRunner:
    """Calls the command line, and checks its exit status."""

    def __init__(self, capsys, monkeypatch):
        self._capsys, self._monkeypatch = capsys, monkeypatch

    def __call__(self, *arguments, fails=False):
        """Return the output. An exit status that disagrees with `fails` fails the test."""
        self._monkeypatch.setattr(sys, "argv", ["perinode", *map(str, arguments)])
        code = 0
        try:
            cli.main()
        except SystemExit as exit:
            code = exit.code
        output = "".join(self._capsys.readouterr()) + (code if isinstance(code, str) else "")
        assert bool(code) == fails, output
        return output

    def analyze(self, output_directory, *arguments):
        """Run `perinode analyze`, and return its `findings.json`."""
        self("analyze", *arguments, "--out", output_directory)
        return json.loads((output_directory / "findings.json").read_text())


def format_at_option(position):
    return "--at=" + ",".join(map(str, position))
