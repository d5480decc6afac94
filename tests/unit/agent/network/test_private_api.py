"""Only `pynetdicom_patches.py` uses pynetdicom's private API."""

import ast

import pytest

from tests.support.environment import ROOT

PATCH_MODULE_PATH = ROOT / "agent/network/dimse/pynetdicom_patches.py"
PUBLIC_MODULES = {
    "pynetdicom",
    "pynetdicom.association",
    "pynetdicom.presentation",
    "pynetdicom.service_class",
    "pynetdicom.sop_class",
    "pynetdicom.status",
    "pynetdicom.transport",
}
# The service providers of an association, and the attributes of a state machine event.
INTERNAL_ATTRIBUTES = {"acse", "dimse", "dul", "fsm_event", "current_state"}


def is_private_name(name):
    return name.startswith("_") and not name.startswith("__")


def find_private_uses(source):
    """Return the line number of each use of pynetdicom's internals in `source`."""
    nodes = list(ast.walk(ast.parse(source)))
    line_numbers = set()
    imports_pynetdicom = False
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            modules = [node.module or ""]
        elif isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        else:
            continue
        for module in modules:
            if module.split(".")[0] == "pynetdicom":
                imports_pynetdicom = True
                has_private_name = any(is_private_name(alias.name) for alias in node.names)
                if module not in PUBLIC_MODULES or has_private_name:
                    line_numbers.add(node.lineno)
    for node in nodes:
        if not isinstance(node, ast.Attribute) or ast.unparse(node.value) == "self":
            continue
        is_private = imports_pynetdicom and (is_private_name(node.attr) or node.attr == "kill")
        if is_private or node.attr in INTERNAL_ATTRIBUTES:
            line_numbers.add(node.lineno)
    return sorted(line_numbers)


def test_private_api_is_used_only_by_patch_module():
    paths = [path for path in (ROOT / "agent").rglob("*.py") if find_private_uses(path.read_text())]
    assert paths == [PATCH_MODULE_PATH]


@pytest.mark.parametrize(
    "source",
    [
        "from pynetdicom import _config",
        "import pynetdicom.fsm",
        "from pynetdicom.dimse_messages import C_STORE_RQ",
        "import pynetdicom; pynetdicom._config.LOG_HANDLER_LEVEL",
        "from pynetdicom import AE; association._reactor_checkpoint.clear()",
        "event.assoc.dul.socket",
    ],
)
def test_private_api_search_finds_each_kind_of_use(source):
    assert find_private_uses(source) == [1]
