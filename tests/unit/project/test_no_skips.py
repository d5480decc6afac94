"""`--no-skips`, on which CI relies."""

import pytest

from tests.support.plugins import no_skips

SKIPPING_MODULES = {
    "importorskip in the module": "pytest.importorskip('no_such_module')",
    "skip in a test": "def test_skipped(): pytest.skip('no peer')",
    "skip in a fixture": "@pytest.fixture\ndef peer(): pytest.skip()\ndef test_skipped(peer): pass",
    "skip marker": "@pytest.mark.skip\ndef test_skipped(): pass",
}


@pytest.mark.parametrize("kind", SKIPPING_MODULES)
def test_no_skips_option_fails_the_run(pytester, monkeypatch, kind):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_PLUGINS", raising=False)
    pytester.makepyfile(
        test_passing="def test_passing(): pass",
        test_skipping=f"import pytest\n{SKIPPING_MODULES[kind]}",
    )
    assert pytester.inline_run(plugins=[no_skips]).ret == pytest.ExitCode.OK
    assert pytester.inline_run("--no-skips", plugins=[no_skips]).ret != pytest.ExitCode.OK
